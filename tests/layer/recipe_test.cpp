// Every option of the layer, alone and as models combine them.
#include "recipe_check.h"
#include "support/option_names.h"

namespace test {
namespace {

constexpr ExpertStyle kStatic{
    .scaling = Scaling::tensor, .static_input = true, .static_down_input = true};
constexpr ExpertStyle kUngatedRelu2{.activation = {kRelu2}, .gated = false};
constexpr ExpertStyle kClamped{.activation = {.limit = 4}};
constexpr BankRecipe kPlain{};
constexpr BankRecipe kWide{.blocks = 2};
constexpr BankRecipe kOtherFormat{.other_format = true};
constexpr Recipe kTopSigmoid{.score = kSigmoid, .renormalize = kRaw, .ties = MOEKERN_TIES_HIGHER};
constexpr Recipe kReplicated{.replicas = 3, .load = true};

const std::vector<LayerRecipe> kModels{
    {"gpt-oss",
     2,
     kRouter | kRouterBias,
     {},
     {{{.activation = kGptOss, .bias = kBf16}, Layout::interleaved}}},
    {"Llama-4",
     1,
     kRouter | kInputWeighting,
     kTopSigmoid,
     {{kStatic, Layout::up_first}},
     BankRecipe{kStatic}},
    {"Kolibri and Muse Spark's routing",
     2,
     kRouter,
     {.score = kSigmoid,
      .bias_deviation = 0.5,
      .renormalize_epsilon = 0.01F,
      .rank_by = kByLogit,
      .logit_scale = 0.7F}},
    {"Laguna", 2, kRouter, {.score = kSigmoid, .bias_deviation = 0.1, .logit_softcap = 1.5F}},
    {"Qwen3-Next", 3, kSharedGate, {}, {kPlain}, kPlain},
    {"DeepSeek-V3 with replicas",
     2,
     kExpertMap | kMaskedScores,
     {.score = kSigmoid,
      .bias_deviation = 0.1,
      .groups = 2,
      .top_groups = 1,
      .scale = 2.5F,
      .replicas = 3,
      .load = true},
     {kPlain},
     kPlain},
    {"DeepSeek-V4",
     2,
     kRouter | kF32Router,
     {.score = MOEKERN_SCORE_SQRT_SOFTPLUS, .scale = 1.5F, .vocabulary = 50, .index_dtype = kI64},
     {{kClamped}},
     kOtherFormat},
    {"ERNIE-4.5-VL",
     2,
     kTypes | kPadded,
     {.bias_deviation = 0.02, .renormalize = MOEKERN_RENORMALIZE_FLOORED},
     {kWide, kPlain},
     kWide},
    {"Nemotron-H",
     2,
     kRouter | kOddRouterInput,
     {.score = kSigmoid, .bias_deviation = 0.1},
     {{kUngatedRelu2, Layout::separate}},
     BankRecipe{kUngatedRelu2, Layout::separate, 2}},
    {"LongCat", 3, kIdentityExperts, {.bias_deviation = 0.01, .renormalize = kRaw, .scale = 6}},
    {"fp8 input by ids", 2, kFp8Input | kByIds | kExpertMap | kPadded, {.index_dtype = kI64}},
};

// Paths that no model above takes, and tables whose values could lead a kernel astray.
const std::vector<LayerRecipe> kEdges{
    {"top-1 with biases and a map",
     1,
     kExpertMap | kPadded,
     {.renormalize = kRaw},
     {{{.bias = kF32}, Layout::interleaved}}},
    {"top-1, weighted, no shared expert", 1, kInputWeighting, kTopSigmoid, {{{.bias = kBf16}}}},
    {"three banks",
     2,
     kTypes | kRouter | kMaskedScores,
     {.load = true, .wild_indices = true},
     {kPlain, {{.bias = kF32}, Layout::up_first, 2}, {kUngatedRelu2}},
     kPlain},
    {"text alone, in the first bank",
     2,
     kTypes | kNoTypesGiven,
     {},
     {kPlain, {{}, Layout::up_first, 2}}},
    {"text alone, in the second bank",
     2,
     kTypes | kNoTypesGiven | kTypesReversed,
     {},
     {kPlain, {{.bias = kF32}, Layout::up_first, 2}},
     kPlain},
    {"identity experts, top-1", 1, kIdentityExperts | kByIds},
    {"replicas out of range",
     2,
     kMaskedScores,
     {.replicas = 3, .load = true, .index_dtype = kI64, .wild_indices = true}},
    {"a token table out of range",
     2,
     kMaskedScores,
     {.vocabulary = 50, .load = true, .wild_indices = true}},
};

const std::vector<LayerRecipe> kExpertOptions{
    {"GELU tanh, as in Gemma-4",
     2,
     kRouter | kRouterInput,
     {.expert_scales = true},
     {{{.activation = {kGeluTanh}}}}},
    {"GELU", 2, 0, {}, {{{.activation = {kGelu, 5, 0, 0.5F}}, Layout::up_first}}},
    {"ReLU", 2, 0, {}, {{{.activation = {kRelu}}, Layout::separate}}},
    {"SiLU, then a cap", 2, 0, {}, {{{.activation = {kCappedSilu, 1.5F}}}}},
    {"ReLU2", 2, kPadded, {}, {{{.activation = {kRelu2, 4}}, Layout::interleaved}}},
    {"SiTU", 2, 0, {}, {{{.activation = kSitu}}}, BankRecipe{{.activation = {.up_softcap = 1}}}},
    {"ungated SiLU", 2, 0, {}, {{{.activation = {.limit = 5, .alpha = 0.5F}, .gated = false}}}},
    {"ungated GELU tanh",
     1,
     0,
     {},
     {{{.activation = {kGeluTanh}, .gated = false, .bias = kF32}, Layout::separate, 3}}},
    {"ungated GELU, weighted", 2, kInputWeighting, {}, {{{.activation = {kGelu}, .gated = false}}}},
    {"ungated ReLU",
     2,
     kByIds,
     {},
     {{{.activation = {kRelu},
        .gated = false,
        .scaling = Scaling::tensor,
        .static_down_input = true},
       Layout::separate,
       2}}},
    {"f32 biases, weighted",
     2,
     kInputWeighting | kByIds | kPadded,
     {.index_dtype = kU32},
     {{{.bias = kF32}, Layout::up_first}}},
};

// These differ from plain layers only with fp8 weights.
const std::vector<LayerRecipe> kScaleOptions{
    {"a scale per tensor", 2, 0, {}, {{{.scaling = Scaling::tensor}, Layout::interleaved, 2}}},
    {"scales of three kinds", 2, kPadded, {}, {{{.scaling = Scaling::mixed}, Layout::separate, 2}}},
    {"a static input scale", 2, 0, {}, {{{.static_input = true}}}},
    {"a static scale for down", 2, 0, {}, {{{.static_down_input = true}, Layout::gate_first, 2}}},
    {"fp8 input and a shared expert", 2, kFp8Input | kRouter | kRouterInput, {}, {kPlain}, kPlain},
    {"fp8 input at static scales",
     1,
     kFp8Input | kInputWeighting,
     kTopSigmoid,
     {{kStatic}},
     BankRecipe{kStatic}},
    {"static scales for the shared expert alone", 2, 0, {}, {kPlain}, BankRecipe{kStatic}},
    {"static scales for two banks of three",
     2,
     kSharedGate,
     {},
     {{kStatic}, kPlain, {kStatic}},
     kPlain},
};

const std::vector<LayerRecipe> kMixtureOptions{
    {"a wider shared expert",
     2,
     kSharedGate | kRouter | kPadded,
     {},
     {kPlain},
     BankRecipe{.layout = Layout::interleaved, .blocks = 3}},
    {"a narrower shared expert", 2, kByIds, {}, {kWide}, kPlain},
    {"a shared expert of another activation",
     2,
     0,
     {},
     {{kClamped}},
     BankRecipe{{.activation = {kGelu}, .bias = kBf16}, Layout::interleaved}},
    {"an ungated shared expert", 2, kSharedGate, {}, {kPlain}, BankRecipe{kUngatedRelu2}},
    {"a gated shared expert of another format",
     1,
     kSharedGate | kExpertMap,
     {.renormalize = kRaw},
     {kPlain},
     kOtherFormat},
    {"two formats, no types", 3, kByIds, {}, {kOtherFormat, kWide}},
    {"two formats, top-1", 1, kTypes, {.renormalize = kRaw}, {kWide, kOtherFormat}},
    {"types in one bank", 2, kTypes | kMaskedScores, {.index_dtype = kU32, .wild_indices = true}},
    {"identity experts behind a map",
     2,
     kIdentityExperts | kExpertMap | kSharedGate | kPadded,
     {},
     {kPlain, kPlain},
     kPlain},
    {"replicas, top-1", 1, kRouter, {.renormalize = kRaw, .replicas = 2, .load = true}},
    {"sparsemixer",
     2,
     kRouter,
     {.score = MOEKERN_SCORE_SPARSEMIXER, .renormalize = kRaw, .sparsemixer_epsilon = 0.2F}},
    {"given scores and keys",
     2,
     kMaskedScores,
     {.score = MOEKERN_SCORE_GIVEN,
      .groups = 2,
      .top_groups = 1,
      .renormalize = kRaw,
      .keys = true}},
};

// Whatever a call has for each token must move on with the chunk, and the choice of replica too.
const std::vector<LayerRecipe> kChunked{
    {"types and replicas",
     2,
     kTypes | kMaskedScores | kExpertMap | kPadded,
     kReplicated,
     {kPlain, kWide}},
    {"a router and a token table",
     2,
     kRouter | kRouterInput | kSharedGate | kIdentityExperts,
     {.vocabulary = 50, .replicas = 2},
     {kPlain},
     kPlain},
    {"keys and fp8 input",
     1,
     kFp8Input | kInputWeighting,
     {.score = MOEKERN_SCORE_GIVEN, .renormalize = kRaw, .keys = true, .replicas = 2},
     {kPlain},
     kPlain},
};

// With these, a GPU's one launch has all the routes that it can take, and the shared ones besides.
const std::vector<LayerRecipe> kManyRoutes{
    {"top-4", 4, kSharedGate | kRouter, kReplicated, {kPlain}, kWide},
    {"top-10", 10, kIdentityExperts, {}, {kPlain}, kPlain},
    {"top-32", 32, kInputWeighting | kExpertMap, {.scale = 16}, {{{.bias = kBf16}}}, kPlain},
};

// On a GPU the windows pass through every tile height, paired blocks and both sorts.
constexpr size_t kRoutes = 1200;
constexpr Plan kRagged{"ragged widths",
                       [](size_t top_k, bool cuda) {
                         return Geometry{cuda ? kRoutes / top_k : 64, 1, 144, 128, 80};
                       },
                       1.25};
constexpr Plan kWholeTiles{"whole tiles",
                           [](size_t top_k, bool) {
                             return Geometry{kRoutes / top_k, 1, 256, 128, 128};
                           },
                           2.5};

constexpr Plan kLong{"long rows", [](size_t, bool) { return Geometry{24, 2, 640, 128, 384}; }, 2};
constexpr Plan kMostExperts{"144 experts",
                            [](size_t, bool) {
                              return Geometry{16, 18, 128, 128, 0};
                            },
                            2};
constexpr Plan kTwoChunks{"two chunks",
                          [](size_t, bool cuda) {
                            return Geometry{(cuda ? size_t{20480} : 2048) + 150, 1, 32, 16, 32};
                          },
                          40};

// A GPU's largest chunk has more tiles of the shared expert than the sort has threads for them.
constexpr Plan kLargestChunk{"the largest chunk",
                             [](size_t, bool) {
                               return Geometry{20480, 1, 32, 16, 32};
                             },
                             40};

// A CPU has one path for all of these.
std::vector<Plan> plans_for(const Device &device) {
  return device.is_cuda() ? std::vector{kSparse, kRagged} : std::vector{kRagged};
}

TEST_ON_EVERY_BACKEND(models, "the layer runs each model's recipe", "[recipe][memcheck]") {
  check_recipes(device, kModels, {kSparse, kRagged}, device.formats());
}

TEST_CASE("cuda: the layer runs each model's recipe on larger experts", "[cuda][recipe]") {
  const Device &device = device_or_skip(Backend::cuda);
  check_recipes(device, kModels, {kWholeTiles, kLong}, device.formats());
}

TEST_CASE("cuda-portable: the layer runs each model's recipe on larger experts",
          "[cuda-portable][recipe]") {
  const Device &device = device_or_skip(Backend::cuda_portable);
  check_recipes(device, kModels, {kWholeTiles, kLong}, device.formats());
}

TEST_ON_EVERY_BACKEND(edges, "the layer runs top-1 recipes and wild tables", "[recipe][memcheck]") {
  check_recipes(device, kEdges, plans_for(device), device.formats());
}

TEST_ON_EVERY_BACKEND(experts, "the layer runs every kind of expert", "[recipe]") {
  check_recipes(device, kExpertOptions, plans_for(device), device.formats());
}

TEST_ON_EVERY_BACKEND(scales, "the layer takes every kind of scale", "[recipe]") {
  check_recipes(device, kScaleOptions, plans_for(device), {kE4m3});
}

TEST_ON_EVERY_BACKEND(mixtures, "the layer mixes banks, shared experts and routing", "[recipe]") {
  check_recipes(device, kMixtureOptions, plans_for(device), device.formats());
}

TEST_ON_EVERY_BACKEND(many_routes, "recipes hold with many routes a token", "[recipe][memcheck]") {
  check_recipes(device, kManyRoutes, {kMostExperts}, device.formats());
}

TEST_ON_EVERY_BACKEND(chunks, "recipes hold past one chunk of tokens", "[recipe]") {
  check_recipes(device, kChunked, {kTwoChunks}, device.formats());
  if (device.is_cuda()) {
    check_recipes(device, {kChunked[1]}, {kLargestChunk}, {kBf16});
  }
}

} // namespace
} // namespace test
