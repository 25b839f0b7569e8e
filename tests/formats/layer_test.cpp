// The layer with each format of weights, alone and mixed.
#include "codings.h"
#include "layer/recipe_check.h"
#include "support/option_names.h"
#include "support/oracle.h"

#include <cmath>
#include <deque>
#include <tuple>

namespace test {
namespace {

// Experts get about 150 routes on a GPU, and the windows pass through the lower tiles.
constexpr Plan kTall{
    "tall tiles",
    [](size_t top_k, bool cuda) {
      return Geometry{cuda ? 1200 / top_k : 24, top_k > 4 ? size_t{2} : 1, 144, 128, 80};
    },
    2};

// Rows of whole steps, and for top-2 so many experts that up to 8 tokens have kernels of their own.
constexpr Plan kDecode{"72 experts", [](size_t, bool) { return Geometry{16, 9, 256, 128, 0}; }, 2};

// 45 steps for gate and up, or 23 and a half for down.
constexpr Plan kLongInput{"H 2880", [](size_t, bool) { return Geometry{16, 2, 2880, 16, 32}; }, 2};
constexpr Plan kLongWidth{"I 1504", [](size_t, bool) { return Geometry{16, 2, 80, 32, 1472}; }, 2};

// 33 scale blocks, one more than a warp has lanes.
constexpr Plan kLongerInput{"H 4224",
                            [](size_t, bool) {
                              return Geometry{16, 1, 4224, 16, 16};
                            },
                            2};

constexpr Plan kTiny{"few weights", [](size_t, bool) { return Geometry{20, 2, 80, 32, 16}; }, 2};

constexpr ExpertStyle with(ExpertStyle style, Activation activation, int bias = MOEKERN_DTYPE_NONE,
                           bool gated = true) {
  style.activation = activation;
  style.bias = bias;
  style.gated = gated;
  return style;
}

constexpr ExpertStyle ungated(const ExpertStyle &style) {
  return with(style, {kRelu2}, MOEKERN_DTYPE_NONE, false);
}

constexpr ExpertStyle with_static_scales(ExpertStyle style) {
  style.static_input = style.static_down_input = true;
  return style;
}

constexpr ExpertStyle kNvfp4 = nvfp4(GlobalScales::any);
constexpr ExpertStyle kInt4Style = int4(kInt4, kBf16, 32, kSymmetric);
constexpr ExpertStyle kPerChannel = fp8(kByTokens, Scaling::channels);
constexpr Recipe kCounted{.load = true};
constexpr Recipe kTopSigmoid{.score = kSigmoid, .renormalize = kRaw, .load = true};

void check(const Device &device, const LayerRecipe &recipe, const Plan &plan, int half) {
  check_recipes(device, {recipe}, {plan}, {half});
}

// Each style as a layer's one bank, with a few options in turn, and in each dtype with some plan.
void check_styles(const Device &device, const Styles &styles, const std::vector<Plan> &gpu_plans) {
  const std::vector<Plan> plans = device.is_cuda() ? gpu_plans : std::vector{kTall};
  const std::vector<std::pair<size_t, unsigned>> options{
      {2, 0}, {1, kPadded}, {4, kByIds}, {2, kByIds | kPadded}, {8, 0}};
  for (size_t index = 0; index < styles.size(); ++index) {
    for (size_t place = 0; place < plans.size(); ++place) {
      const auto [top_k, features] = options[(index + 2 * place) % options.size()];
      check(device,
            {styles[index].name,
             top_k,
             features,
             kCounted,
             {{styles[index].style, layout_in_turn(index + place)}}},
            plans[place], (index + place) % 2 == 0 ? kBf16 : kF16);
    }
  }
}

// A CPU has one path for all sizes.
void check_options(const Device &device, const std::vector<LayerRecipe> &recipes,
                   const std::vector<Plan> &gpu_plans) {
  const std::vector<Plan> plans = device.is_cuda() ? gpu_plans : std::vector{kTall};
  for (size_t index = 0; index < recipes.size(); ++index) {
    for (size_t place = 0; place < plans.size(); ++place) {
      check(device, recipes[index], plans[place], (index + place) % 2 == 0 ? kBf16 : kF16);
    }
  }
}

TEST_ON_EVERY_BACKEND(f16, "the layer runs in f16", "[recipe][formats]") {
  const std::vector<LayerRecipe> recipes{
      {"plain", 2, 0, kCounted},
      {"top-1", 1, kPadded | kExpertMap, kTopSigmoid},
      {"a router and biases",
       2,
       kRouter | kRouterBias,
       {},
       {{with({}, kGptOss, kF16), Layout::interleaved}}},
      {"a shared gate", 3, kSharedGate | kRouter | kF32Router, {}, {{}}, BankRecipe{}},
      {"identity experts", 3, kIdentityExperts | kByIds | kPadded},
      {"ungated and weighted", 2, kInputWeighting | kRouter | kOddRouterInput, {}, {{ungated({})}}},
      {"fp8 and a shared gate",
       2,
       kSharedGate | kIdentityExperts | kRouter,
       {},
       {{fp8(kByGroups)}},
       BankRecipe{}},
  };
  check_recipes(device, recipes,
                device.is_cuda() ? std::vector{kTall, kSparse} : std::vector{kTall}, {kF16});
}

TEST_ON_EVERY_BACKEND(fp4, "the layer runs MXFP4 and NVFP4", "[recipe][formats]") {
  check_styles(device, kFp4Styles, {kTall, kDecode, kLongInput, kLongWidth});
}

TEST_ON_EVERY_BACKEND(integers, "the layer runs int4 in each layout", "[recipe][formats]") {
  check_styles(device, kInt4Styles, {kTall, kLongInput, kDecode});
}

TEST_ON_EVERY_BACKEND(cut_groups, "the layer runs int4 whose groups are cut", "[recipe][formats]") {
  check_styles(device, kCutInt4Styles, {kTall, kLongWidth, kDecode});
}

TEST_ON_EVERY_BACKEND(widened, "the layer runs fp8 with half activations", "[recipe][formats]") {
  check_styles(device, kWidenedFp8Styles, {kTall, kDecode, kLongInput});
  check(device, {"widened fp8", 2, 0, kCounted, {{fp8(kUnquantized)}}}, kLongerInput, kBf16);
}

TEST_ON_EVERY_BACKEND(quantized, "the layer runs each scaling of fp8", "[recipe][formats]") {
  check_styles(device, kQuantizedFp8Styles, {kTall, kSparse, kDecode});
}

TEST_ON_EVERY_BACKEND(lossless, "the layer runs lossless weights", "[recipe][formats][lossless]") {
  const std::vector<LayerRecipe> recipes{
      {"alone", 2, 0, kCounted, {{kLosslessStyle}}},
      {"a router and biases",
       4,
       kRouter | kPadded,
       {},
       {{with(kLosslessStyle, kGptOss, kBf16), Layout::interleaved}}},
      {"ungated, top-1 and weighted", 1, kInputWeighting, {}, {{ungated(kLosslessStyle)}}},
      {"a shared gate",
       2,
       kSharedGate | kByIds,
       {},
       {{kLosslessStyle}},
       BankRecipe{kLosslessStyle}},
      {"beside other formats",
       3,
       0,
       {},
       {{with_down(kLosslessStyle, {})},
        {with_down(mxfp4(), kLosslessStyle)},
        {with_down(fp8(kByGroups), kLosslessStyle)}},
       BankRecipe{with_down({}, kLosslessStyle)}},
  };
  check_recipes(device, recipes,
                device.is_cuda() ? std::vector{kTall, kDecode} : std::vector{kTall}, {kBf16});
  check_recipes(device, {recipes.front()}, {kLongInput, kLongWidth}, {kBf16});
}

constexpr Plan kWholeBlocks{"whole blocks",
                            [](size_t, bool) {
                              return Geometry{44, 1, 256, 256, 0};
                            },
                            2};

TEST_ON_EVERY_BACKEND(blocks, "the layer runs int8, MXFP8 and GGUF weights",
                      "[recipe][formats][blocks]") {
  constexpr ExpertStyle kQ4K = gguf(MOEKERN_ENCODING_GGUF_Q4_K);
  constexpr ExpertStyle kQ6K = gguf(MOEKERN_ENCODING_GGUF_Q6_K);
  constexpr ExpertStyle kQ80 = gguf(MOEKERN_ENCODING_GGUF_Q8_0);
  const std::vector<LayerRecipe> recipes{
      {"Q4_K_M",
       2,
       kRouter | kSharedGate,
       kCounted,
       {{with_down(kQ4K, kQ6K), Layout::separate}},
       BankRecipe{kQ80}},
      {"Q4_K_M with 8-bit inputs",
       2,
       kPadded,
       {},
       {{with_down(with_eight_bit_inputs(kQ4K), with_eight_bit_inputs(kQ6K))}},
       BankRecipe{with_eight_bit_inputs(kQ80)}},
      {"gpt-oss as GGUF has it",
       4,
       kByIds,
       {},
       {{with(gguf(MOEKERN_ENCODING_GGUF_MXFP4), kGptOss, kF32), Layout::interleaved}}},
      {"ungated int8, weighted",
       1,
       kInputWeighting,
       kTopSigmoid,
       {{ungated(int8(kI8, kF32, kWhole))}}},
      {"beside other formats",
       3,
       kExpertMap,
       {},
       {{with_down(kMxfp8Styles[0].style, kQ80)},
        {with_down(fp8(kByGroups), kQ4K)},
        {with_down(kQ6K, mxfp4())}},
       BankRecipe{}},
      {"mxfp8", 2, 0, {}, {{kMxfp8Styles[0].style}}},
      {"beside plain weights",
       2,
       kRouter,
       {},
       {{with_down(kQ4K, {})}, {with_down({}, kQ6K)}},
       BankRecipe{}},
      {"a shared expert alone", 8, 0, {}, {{}}, BankRecipe{kQ80}},
      {"packed Q4_K_M",
       2,
       kRouter | kSharedGate,
       kCounted,
       {{with_down(packed(kQ4K), packed(kQ6K))}},
       BankRecipe{packed(kQ80)}},
      {"packed, beside blocks and plain weights",
       2,
       kPadded,
       {},
       {{with_down(packed(kQ4K), kQ6K)}},
       BankRecipe{}},
  };
  for (size_t index = 0; index < recipes.size(); ++index) {
    check(device, recipes[index], kWholeBlocks, index == 2 || index == 3 ? kF16 : kBf16);
  }
}

// The windows pass from a GPU's decode kernel to its GEMM. Rows are several stages long, and those
// of short blocks end inside a step.
void check_block_types(const Device &device, const Styles &styles) {
  constexpr Plan kLongBlocks{"blocks of 256",
                             [](size_t, bool) {
                               return Geometry{160, 2, 1280, 256, 0};
                             },
                             2};
  constexpr Plan kShortBlocks{"blocks of 32",
                              [](size_t, bool) {
                                return Geometry{160, 2, 1184, 96, 0};
                              },
                              2};
  for (size_t index = 0; index < (device.is_cuda() ? styles.size() : 1); ++index) {
    const auto &[name, style] = styles[index];
    const GgufType *type = gguf_type(style.coding.encoding);
    for (const int half : {kBf16, kF16}) {
      check(device, {name, 2, half == kF16 ? kPadded : 0U, {}, {{style, layout_in_turn(index)}}},
            type != nullptr && type->cols == 256 ? kLongBlocks : kShortBlocks, half);
    }
  }
}

TEST_ON_EVERY_BACKEND(block_types, "the layer runs each type of blocks",
                      "[recipe][formats][blocks]") {
  check_block_types(device, kIntegerBlockStyles);
  check_block_types(device, kMxfp8Styles);
}

TEST_ON_EVERY_BACKEND(packed_types, "the layer runs each type of packed blocks",
                      "[recipe][formats][blocks][packed-blocks]") {
  check_block_types(device, kPackedBlockStyles);
}

TEST_CASE("the tables of cases have every encoding that the library knows", "[host][formats]") {
  int encoding = 0;
  for (;; ++encoding) {
    auto matrix = sized<moekern_matrix>();
    matrix.encoding = encoding;
    size_t bytes = 0;
    if (refused(attempt(moekern_pack_size, shared_device(Backend::cpu).handle, &matrix, &bytes),
                MOEKERN_STATUS_INVALID_ARGUMENT, "must be one of MOEKERN_ENCODING_")) {
      break;
    }
    CAPTURE(encoding);
    const auto has_it = [&](const Styles *styles) {
      return std::ranges::any_of(*styles, [&](const NamedStyle &named) {
        return named.style.coding.encoding == encoding;
      });
    };
    const Styles lossless{{"lossless", kLosslessStyle}};
    REQUIRE(std::ranges::any_of(std::array{&kLayoutStyles, &kFp4Styles, &kInt4Styles, &lossless,
                                           &kMxfp8Styles, &kIntegerBlockStyles},
                                has_it));
  }
  CHECK(encoding > MOEKERN_ENCODING_GGUF_MXFP4);
}

TEST_ON_EVERY_BACKEND(own_down, "down may have another format than gate and up",
                      "[recipe][formats]") {
  std::deque<std::string> names;
  Styles styles;
  for (const NamedStyle &first : kLayoutStyles) {
    for (const NamedStyle &down : kLayoutStyles) {
      // Whether a scaled down's input is quantised follows from up.
      if (first.style.coding.encoding != down.style.coding.encoding &&
          down.style.coding.quantization == kByGroups) {
        styles.push_back({names.emplace_back(text(first.name, ", then ", down.name)).c_str(),
                          with_down(first.style, down.style)});
      }
    }
  }
  check_styles(device, styles, {kTall, kDecode});
  // Hopper needs all its launches for the first.
  const std::vector<LayerRecipe> recipes{
      {"in every bank",
       3,
       kSharedGate | kByIds,
       {},
       {{with_down({}, kAwqStyle)}, {with_down(fp8(kByTokens), {})}, {with_down(mxfp4(), {})}},
       BankRecipe{with_down(fp8(kByGroups), kNvfp4)}},
      {"a static input, weighted",
       2,
       kInputWeighting | kFp8Input,
       {},
       {{with_static_scales(with_down(fp8(kByGroups), mxfp4()))}}},
      {"top-1, with biases", 1, 0, {}, {{with(with_down(fp8(kByGroups), {}), kGptOss, kF32)}}},
  };
  check_options(device, recipes, {kTall, kDecode});
}

TEST_ON_EVERY_BACKEND(fp8_options, "each scaling of fp8 takes the layer's options",
                      "[recipe][formats]") {
  const std::vector<LayerRecipe> recipes{
      {"input by tokens",
       2,
       kFp8Input | kTokenScales | kPadded,
       {},
       {{kPerChannel}},
       BankRecipe{kPerChannel}},
      {"input by tokens, block scales",
       1,
       kFp8Input | kTokenScales,
       kTopSigmoid,
       {{fp8(kByGroups)}}},
      {"input by groups, a cut block",
       2,
       kFp8Input | kByIds,
       {},
       {{cut(fp8(kByPowers, Scaling::blocks, kE8m0), 32)}}},
      {"input by groups, scales per channel",
       3,
       kFp8Input,
       {},
       {{kPerChannel, Layout::interleaved}}},
      {"scales per channel, biases, weighted",
       2,
       kInputWeighting,
       kCounted,
       {{with(kPerChannel, kGptOss, kF32), Layout::interleaved}}},
      {"scales per channel, static",
       1,
       kInputWeighting,
       kTopSigmoid,
       {{with_static_scales(kPerChannel)}},
       BankRecipe{with_static_scales(kPerChannel)}},
      {"ungated, with biases and a cut block",
       2,
       0,
       {},
       {{with(cut(fp8(kByGroups), 80), {kGelu}, kBf16, false), Layout::separate}}},
      {"a shared expert cut elsewhere",
       2,
       kSharedGate,
       {},
       {{cut(fp8(kByGroups), 64)}},
       BankRecipe{cut(fp8(kByGroups), 96)}},
      {"a shared expert quantised otherwise",
       2,
       0,
       {},
       {{kPerChannel}},
       BankRecipe{fp8(kByPowers)}},
      {"three ways of quantising",
       3,
       kByIds,
       {},
       {{fp8(kByPowers)}, {kPerChannel}, {fp8(kByGroups)}}},
  };
  check_options(device, recipes, {kTall, kSparse});
}

const std::vector<LayerRecipe> kDequantizedOptions{
    {"gpt-oss",
     4,
     kRouter | kRouterBias,
     kCounted,
     {{with(mxfp4(kU8), kGptOss, kBf16), Layout::interleaved}}},
    {"nvfp4, biases, weighted",
     2,
     kInputWeighting | kByIds | kPadded,
     {},
     {{with(kNvfp4, kGptOss, kF32), Layout::up_first}}},
    {"nvfp4, top-1, a shared expert",
     1,
     kInputWeighting | kRouter,
     kTopSigmoid,
     {{kNvfp4}},
     BankRecipe{kNvfp4}},
    {"ungated nvfp4",
     6,
     kExpertMap,
     kCounted,
     {{ungated(kNvfp4), Layout::separate}},
     BankRecipe{ungated(kNvfp4), Layout::separate, 2}},
    {"awq, top-10, a shared gate", 10, kSharedGate, kCounted, {{kAwqStyle}}, BankRecipe{kAwqStyle}},
    {"int4 and identity experts", 5, kIdentityExperts | kByIds | kExpertMap, {}, {{kInt4Style}}},
    {"ungated int4 with replicas",
     3,
     kMaskedScores | kIdentityExperts,
     {.replicas = 3, .load = true},
     {{with(kInt4Style, {kGelu}, kF16, false)}}},
    {"widened fp8 per channel, biases, weighted",
     7,
     kInputWeighting,
     kCounted,
     {{with(fp8(kUnquantized, Scaling::channels, kBf16), kGptOss, kBf16), Layout::interleaved}}},
    {"widened fp8, scales of three kinds",
     2,
     kPadded,
     {},
     {{fp8(kUnquantized, Scaling::mixed), Layout::separate, 2}}},
    {"ungated widened fp8, cut, with biases",
     9,
     kByIds,
     {},
     {{with(cut(fp8(kUnquantized), 48), {kRelu}, kF32, false)}}},
};

TEST_ON_EVERY_BACKEND(options, "dequantised weights take the layer's options",
                      "[recipe][formats]") {
  check_options(device, kDequantizedOptions, {kTall, kDecode});
}

const std::vector<LayerRecipe> kMixed{
    {"three kinds of bank",
     3,
     kByIds,
     {},
     {{mxfp4()}, {}, {fp8(kByGroups), Layout::up_first, 2}},
     BankRecipe{kAwqStyle}},
    {"three kinds of bank, by type",
     1,
     kTypes | kPadded,
     kTopSigmoid,
     {{kPerChannel}, {kNvfp4}, {}}},
    {"four dequantised formats",
     4,
     kSharedGate | kExpertMap,
     kCounted,
     {{kInt4Style, Layout::separate, 2}, {fp8(kUnquantized)}, {kNvfp4}},
     BankRecipe{mxfp4()}},
    {"two kinds of int4", 2, kIdentityExperts, {}, {{kAwqStyle}, {kInt4Style}}},
    {"mxfp4 and a shared expert in fp8",
     6,
     kRouter,
     kCounted,
     {{with(mxfp4(), {.limit = 4})}},
     BankRecipe{fp8(kByPowers, Scaling::blocks, kE8m0)}},
    {"int4 and a plain shared expert",
     8,
     kSharedGate,
     kCounted,
     {{kInt4Style}},
     BankRecipe{.blocks = 2}},
    {"plain and a shared expert in nvfp4", 2, kPadded, kCounted, {{}}, BankRecipe{kNvfp4}},
    {"fp8 and a widened shared expert",
     2,
     0,
     kCounted,
     {{fp8(kByGroups)}},
     BankRecipe{fp8(kUnquantized)}},
};

TEST_ON_EVERY_BACKEND(mixed, "the layer mixes formats", "[recipe][formats]") {
  check_options(device, kMixed, {kTall, kDecode});
}

TEST_ON_EVERY_BACKEND(expanded, "the layer runs four-bit weights with e4m3 activations",
                      "[recipe][formats][four-bit-e4m3]") {
  check_styles(device, kExpandedLayoutStyles, {kTall, kDecode, kLongInput, kLongWidth});
  check_styles(device, kOtherExpandedStyles, {kTall, kLongInput, kDecode});
}

constexpr ExpertStyle kMxfp4ForE4m3 = for_e4m3(mxfp4());
constexpr ExpertStyle kAwqForE4m3 = for_e4m3(kAwqStyle);
constexpr ExpertStyle kInt4ForE4m3 = for_e4m3(kInt4Style);

const std::vector<LayerRecipe> kExpandedOptions{
    {"gpt-oss for e4m3",
     4,
     kRouter | kRouterBias,
     kCounted,
     {{with(kMxfp4ForE4m3, kGptOss, kBf16), Layout::interleaved}}},
    {"awq, biases, weighted",
     2,
     kInputWeighting | kByIds | kPadded,
     {},
     {{with(kAwqForE4m3, kGptOss, kF32)}}},
    {"mxfp4, static scales", 2, 0, kCounted, {{with_static_scales(kMxfp4ForE4m3)}}},
    {"int4, static scales, top-1, a shared expert",
     1,
     kInputWeighting,
     kTopSigmoid,
     {{with_static_scales(kInt4ForE4m3)}},
     BankRecipe{with_static_scales(kAwqForE4m3)}},
    {"mxfp4, top-1", 1, kExpertMap, kTopSigmoid, {{kMxfp4ForE4m3}}},
    {"e4m3 input by groups", 3, kFp8Input, {}, {{kMxfp4ForE4m3}}, BankRecipe{fp8(kByGroups)}},
    {"e4m3 input by tokens", 2, kFp8Input | kTokenScales | kPadded, {}, {{kAwqForE4m3}}},
    {"ungated, identity experts",
     5,
     kIdentityExperts | kByIds,
     {},
     {{ungated(kMxfp4ForE4m3), Layout::separate}}},
};

TEST_ON_EVERY_BACKEND(expanded_options, "weights for e4m3 take the layer's options",
                      "[recipe][formats][four-bit-e4m3]") {
  check_options(device, kExpandedOptions, {kTall, kDecode});
}

TEST_ON_EVERY_BACKEND(expanded_beside, "weights for e4m3 run beside banks of other formats",
                      "[recipe][formats][four-bit-e4m3]") {
  const std::vector<LayerRecipe> recipes{
      {"a shared expert in fp8",
       6,
       kRouter,
       kCounted,
       {{with(for_e4m3(mxfp4(), kByPowers), {.limit = 4})}},
       BankRecipe{fp8(kByPowers, Scaling::blocks, kE8m0)}},
      {"a plain shared expert",
       8,
       kSharedGate,
       kCounted,
       {{kInt4ForE4m3}},
       BankRecipe{.blocks = 2}},
      {"a shared expert for half activations", 2, 0, {}, {{kAwqForE4m3}}, BankRecipe{kAwqStyle}},
      {"plain, and a shared expert for e4m3", 2, kPadded, {}, {{}}, BankRecipe{kMxfp4ForE4m3}},
      {"fp8, and a shared expert for e4m3", 2, 0, {}, {{fp8(kByGroups)}}, BankRecipe{kAwqForE4m3}},
      {"three banks for e4m3", 3, kByIds, {}, {{kMxfp4ForE4m3}, {kAwqForE4m3}, {kInt4ForE4m3}}},
      {"every mainloop",
       3,
       kSharedGate | kByIds,
       {},
       {{kMxfp4ForE4m3}, {}, {fp8(kByGroups)}},
       BankRecipe{kAwqStyle}},
  };
  check_options(device, recipes, {kTall, kDecode});
}

TEST_ON_EVERY_BACKEND(expanded_down, "weights for e4m3 pair with another format in one bank",
                      "[recipe][formats][four-bit-e4m3]") {
  const ExpertStyle after_fp8 = with_down(fp8(kByGroups), kAwqForE4m3);
  const ExpertStyle before_fp8 = with_down(kMxfp4ForE4m3, fp8(kByGroups));
  check_styles(device,
               {{"mxfp4, then int4", with_down(kMxfp4ForE4m3, kInt4ForE4m3)},
                {"mxfp4, then fp8", before_fp8},
                {"fp8, then awq", after_fp8},
                {"awq, then plain", with_down(kAwqForE4m3, {})},
                {"mxfp4, then mxfp4 for half activations", with_down(kMxfp4ForE4m3, mxfp4())}},
               {kTall, kDecode});
  check_options(device,
                {{"every order of mainloops",
                  3,
                  kByIds,
                  {},
                  {{after_fp8}, {before_fp8}, {with_down({}, kAwqStyle)}},
                  BankRecipe{with_down(mxfp4(), {})}}},
                {kTall, kDecode});
}

TEST_ON_EVERY_BACKEND(expanded_bounds, "the layer stays within weights that are packed for e4m3",
                      "[recipe][formats][memcheck][four-bit-e4m3]") {
  check(device, kExpandedOptions.front(), kTiny, kBf16);
  check(device, {"awq", 2, kByIds, {}, {{kAwqForE4m3}}}, kTiny, kF16);
  check(device, {"int4", 1, 0, kCounted, {{kInt4ForE4m3}}}, kTiny, kBf16);
}

TEST_ON_EVERY_BACKEND(expanded_replays, "a graph replays weights that are packed for e4m3",
                      "[recipe][formats][streams][four-bit-e4m3]") {
  for (const size_t tokens : device.is_cuda() ? Indices{1, 7, 200} : Indices{3}) {
    CAPTURE(tokens);
    check_replays(device, kExpandedOptions.front(), {tokens, 6, 128, 64, 0}, kBf16);
  }
}

// On Hopper, the dequantising decode kernel runs these counts of tokens (with e4m3, up to 4), and
// the grouped GEMM the whole batch. An expert with more than 8 routes is visited again.
TEST_ON_EVERY_BACKEND(few, "dequantised weights take any ids for a few tokens, on any SMs",
                      "[layer][formats]") {
  constexpr Geometry kSizes{17, 1, 144, 128, 0};
  const std::vector<std::tuple<Load, size_t, Indices>> loads{
      {Load::none, 4, {1, 3, 16}}, {Load::wild, 4, {1, 3, 16}}, {Load::same, 2, {9, 16}},
      {Load::single, 32, {1, 5}},  {Load::single, 8, {3}},      {Load::single, 10, {16}}};
  const std::vector<LayerRecipe> recipes{
      {"mxfp4", 2, kByIds, {}, {{mxfp4()}}},
      {"widened fp8", 2, kByIds, {}, {{fp8(kUnquantized)}}},
      {"an ungated shared expert", 2, kByIds, {}, {{mxfp4()}}, BankRecipe{ungated(mxfp4())}},
      {"ungated routed experts", 2, kByIds, {}, {{ungated(kAwqStyle)}}, BankRecipe{kAwqStyle}},
      {"a widened shared expert",
       2,
       kByIds | kSharedGate,
       {},
       {{kNvfp4}},
       BankRecipe{fp8(kUnquantized)}}};
  std::deque<Device> contexts;
  moekern_context_options limited = device.options;
  for (const int sms : device.is_cuda() ? std::vector{0, 1, 2} : std::vector{0}) {
    limited.max_sms = sms;
    contexts.emplace_back(limited);
  }
  for (size_t index = 0; index < recipes.size(); ++index) {
    Random random(recipes[index].name);
    Mixture mixture(random, recipes[index], kSizes, index % 2 == 0 ? kBf16 : kF16);
    mixture.suit(device);
    const PlacedMixture placed(device, mixture);
    for (const auto &[load, top_k, counts] : loads) {
      CAPTURE(mixture.recipe.name, load, top_k);
      const Batch batch = batch_with_ids(
          random, {kSizes.tokens, mixture.experts, top_k, mixture.hidden}, mixture.format, load);
      const Table whole = Layer(device, placed.options).run(batch);
      CHECK(mixture.obeyed_by(batch, whole));
      for (const Device &context : contexts) {
        const Layer layer(context, placed.options);
        for (const size_t count : counts) {
          CHECK(same_bits(text(count, " tokens, max_sms ", context.options.max_sms),
                          layer.run(batch.select(range(0, count))), whole.select(range(0, count))));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(bounds, "the layer stays within the tensors of each format",
                      "[recipe][formats][memcheck]") {
  const std::vector<LayerRecipe> recipes{
      kDequantizedOptions.front(),
      kMixed.front(),
      {"nvfp4", 2, kByIds, {}, {{kNvfp4}}},
      {"awq", 1, 0, kCounted, {{kAwqStyle}}},
      {"widened fp8, cut", 3, 0, {}, {{cut(fp8(kUnquantized), 112)}}},
      {"fp8 by tokens, cut", 2, 0, {}, {{cut(fp8(kByTokens), 112)}}}};
  for (size_t index = 0; index < recipes.size(); ++index) {
    check(device, recipes[index], kTiny, index % 2 == 0 ? kBf16 : kF16);
  }
}

TEST_ON_EVERY_BACKEND(replays, "a graph replays each format", "[recipe][formats][streams]") {
  const std::vector<LayerRecipe> recipes{
      kDequantizedOptions[0],
      kDequantizedOptions[4],
      kMixed[1],
      {"fp8 by tokens, cut", 2, 0, kCounted, {{cut(fp8(kByTokens), 64)}}}};
  for (const LayerRecipe &recipe : recipes) {
    for (const size_t tokens : device.is_cuda() ? Indices{1, 7, 200} : Indices{3}) {
      DYNAMIC_SECTION(recipe.name << ", " << tokens << " tokens") {
        check_replays(device, recipe, {tokens, 6, 128, 64, 0}, tokens == 7 ? kF16 : kBf16);
      }
    }
  }
}

// One bank, called by ids.
struct SimpleLayer {
  SimpleLayer(const Device &device, const Experts &experts)
      : bank(device, experts), layer(device, {bank, nullptr}) {}

  Bank bank;
  Layer layer;
};

// The oracle takes the weights as exact, so the error includes their rounding.
TEST_ON_EVERY_BACKEND(shards, "eight shards sum to the whole, within its bound",
                      "[layer][formats][faults]") {
  constexpr size_t kRanks = 8;
  const Shape shape{24, 2, 2, 256, 1536};
  const Styles styles{{"fp8", fp8(kByGroups)},
                      {"fp8 by tokens, scales per channel", kPerChannel},
                      {"widened fp8", fp8(kUnquantized)},
                      {"mxfp4", mxfp4()},
                      {"nvfp4", kNvfp4},
                      {"awq", kAwqStyle},
                      {"int4", kInt4Style}};
  for (const auto &[name, style] : styles) {
    DYNAMIC_SECTION(name) {
      Random random(name);
      Experts whole(random, shape, kBf16, style);
      const Batch batch = batch_with_ids(random, shape, kBf16, Load::same);
      const size_t width = shape.width / kRanks;
      Values sum(shape.tokens * shape.hidden);
      for (size_t first = 0; first < shape.width; first += width) {
        Experts shard = whole;
        shard.gate = whole.gate.shard(first, width, 0, shape.hidden);
        shard.up = whole.up.shard(first, width, 0, shape.hidden);
        shard.down = whole.down.shard(0, shape.hidden, first, width);
        oracle::accumulate(sum, 1, SimpleLayer(device, shard).layer.run(batch).values());
      }
      const Table unsharded = SimpleLayer(device, whole).layer.run(batch);
      for (Weights *matrix : {&whole.gate, &whole.up, &whole.down}) {
        matrix->forget_rounding();
      }
      CHECK(obeys_layer(whole, batch, unsharded));
      CHECK(obeys_layer(whole, batch, Table(kF32, shape.tokens, shape.hidden, sum)));
    }
  }
}

TEST_ON_EVERY_BACKEND(repeats, "int4 gives the same bits in every run",
                      "[layer][formats][faults]") {
  Random random("repeats");
  const Shape shape{40, 8, 2, 1024, 512};
  const SimpleLayer model(device, Experts(random, shape, kF16, kAwqStyle));
  const Batch batch = batch_with_ids(random, shape, kF16, Load::uniform);
  const Table want = model.layer.run(batch);
  for (size_t run = 0; run < 100; ++run) {
    const size_t count = run % 2 == 0 ? shape.tokens : 1 + run / 2 % 8;
    const Indices tokens = range(0, device.is_cuda() || run < 4 ? count : 1);
    REQUIRE(
        same_bits(text("run ", run), model.layer.run(batch.select(tokens)), want.select(tokens)));
  }
}

void check_neighbours(const Device &device, const Styles &styles,
                      const Shape &shape = {24, 3, 2, 208, 80}) {
  for (const auto &[name, style] : styles) {
    DYNAMIC_SECTION(name) {
      Random random(name);
      const SimpleLayer model(device, Experts(random, shape, kBf16, style));
      Batch batch = batch_with_ids(random, shape, kBf16, Load::same);
      const Table alone = model.layer.run(batch.select({1}));
      for (size_t col = 0; col < shape.hidden; ++col) {
        batch.input.set(0, col, 1000 * batch.input.at(0, col));
        batch.input.set(2, col, NAN);
      }
      for (const size_t tokens : Indices{2, 3, shape.tokens}) {
        CHECK(same_bits(text("token 1 of ", tokens),
                        model.layer.run(batch.select(range(0, tokens))).select({1}), alone));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(neighbours, "no format lets a loud or NaN neighbour change a bit",
                      "[invariance][formats][faults]") {
  check_neighbours(device, {{"fp8", fp8(kByGroups)},
                            {"fp8 by tokens", kPerChannel},
                            {"fp8 by powers of two, cut", cut(fp8(kByPowers), 48)},
                            {"widened fp8, cut", cut(fp8(kUnquantized), 48)},
                            {"mxfp4", mxfp4()},
                            {"awq", kAwqStyle}});
}

TEST_ON_EVERY_BACKEND(expanded_neighbours, "weights for e4m3 let no neighbour change a bit",
                      "[invariance][formats][faults][four-bit-e4m3]") {
  check_neighbours(device, kExpandedLayoutStyles);
}

TEST_ON_EVERY_BACKEND(block_neighbours, "int8 and GGUF weights let no neighbour change a bit",
                      "[invariance][formats][faults][blocks]") {
  const ExpertStyle style = gguf(MOEKERN_ENCODING_GGUF_Q4_1);
  check_neighbours(
      device,
      {{"Q4_1", style}, {"8-bit inputs", with_eight_bit_inputs(style)}, kIntegerBlockStyles[0]},
      {24, 3, 2, 224, 96});
}

} // namespace
} // namespace test
