// A few launches of each build of each GPU kernel, small enough for the slowest sanitizer. The
// driver says which builds ran. exchange/ has the cases for its own kernels, under the same tag.
#include "formats/codings.h"
#include "support/align_call.h"
#include "support/launches.h"
#include "support/linear_call.h"
#include "support/mixture_call.h"
#include "support/scene.h"
#include "support/suite.h"

namespace test {
namespace {

// Few SMs make larger tiles, and blocks that go on to further ones.
Device with_sms(const Device &device, int sms) {
  moekern_context_options options = device.options;
  options.max_sms = sms;
  return Device(options);
}

// The whole batch, and then its first tokens in each of `counts`.
void check_layer(const Device &device, const LayerRecipe &recipe, int format,
                 const Geometry &geometry, const Indices &counts) {
  CAPTURE(recipe.name, geometry.tokens);
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, format);
  mixture.suit(device);
  Batch batch = mixture.draw_batch(random, geometry.tokens);
  const PlacedMixture placed(device, mixture);
  const Layer layer(device, placed.options);
  const Table whole = layer.run(batch);
  for (const size_t count : counts) {
    const Indices tokens = range(0, count);
    CHECK(same_bits(text(count, " tokens"), layer.run(batch.select(tokens)), whole.select(tokens)));
  }
  if (batch.logits.present()) {
    const Routed routed = route(shared_device(Backend::cpu), mixture.router, batch.logits);
    batch.ids = routed.ids;
    batch.weights = routed.weights;
  }
  CHECK(mixture.obeyed_by(batch, whole));
}

constexpr BankRecipe kBiased{{.activation = kGptOss, .bias = kF32}};
constexpr BankRecipe kStatic{{.scaling = Scaling::tensor, .static_input = true}};

const std::vector<std::pair<LayerRecipe, int>> kMainloops{
    {{"bf16"}, kBf16},
    {{"fp8"}, kE4m3},
    {{"f16"}, kF16},
    {{"bf16 with a recipe", 2, kSharedGate | kExpertMap, {.load = true}, {kBiased}, kBiased},
     kBf16},
    {{"fp8 with a recipe", 2, kByIds | kInputWeighting, {}, {kStatic}, kBiased}, kE4m3},
    {{"fp8 with a shared expert", 2, 0, {}, {{}}, BankRecipe{}}, kE4m3},
    {{"mxfp4", 2, 0, {}, {{mxfp4()}}}, kBf16},
    {{"mxfp4 for e4m3", 2, 0, {}, {{for_e4m3(mxfp4())}}}, kBf16},
    {{"mxfp8", 2, 0, {}, {{kMxfp8Styles[0].style}}}, kBf16},
    {{"lossless", 2, 0, {}, {{kLosslessStyle}}}, kBf16},
    {{"widened fp8", 2, kIdentityExperts, {}, {{fp8(kUnquantized)}}}, kF16}};

// Rows go round each ring of stages. One token is for Hopper's special decode kernels, and 20 for
// the general one. With too many experts for that, the GEMMs run their lowest tiles.
void run_few_tokens(const Device &device) {
  for (const auto &[recipe, format] : kMainloops) {
    check_layer(device, recipe, format, {20, 1, 1280, 128, 0}, {1});
    check_layer(device, recipe, format, {140, 129, 16, 16, 0}, {1});
  }
}

// Paired wide tiles, and then two heights of narrow ones.
void run_tall_tiles(const Device &device) {
  const Device two_sms = with_sms(device, 2);
  for (const auto &[recipe, format] : kMainloops) {
    check_layer(two_sms, recipe, format, {520, 1, 272, 48, 0}, {150, 70});
  }
}

void check_f32_tokens(const Device &device) {
  Random random("f32 tokens");
  const LayerRecipe recipe{"f32 tokens", 2, kByIds};
  const Mixture mixture(random, recipe, {3, 1, 80, 48, 0}, kBf16);
  Batch batch = mixture.draw_batch(random, 3);
  const Batch halves = batch;
  batch.half = kF32;
  batch.input = Table(kF32, 3, mixture.hidden, halves.input.values());
  const PlacedMixture placed(device, mixture);
  CHECK(mixture.obeyed_by(halves, Layer(device, placed.options).run(batch)));
}

void run_other_layers(const Device &device) {
  const Geometry small{28, 1, 80, 48, 0};
  // Each dequantiser and each layout to pack, and each build of combine for many routes.
  const BankRecipe awq{kAwqStyle};
  check_layer(device, {"nvfp4", 3, 0, {}, {{nvfp4(GlobalScales::any)}}}, kBf16, small, {9, 17});
  check_layer(device, {"awq", 3, kSharedGate, {}, {awq}, awq}, kBf16, small, {2});
  check_layer(device, {"gptq", 3, 0, {}, {{int4(kGptq, kF16, 64, kSymmetric)}}}, kF16, small, {2});
  check_layer(device, {"int4", 2, 0, {}, {{int4(kInt4, kBf16, 32, kSymmetric)}}}, kBf16, small,
              {2});
  check_layer(device, {"unaligned blocks", 2, 0, {}, {{gguf(MOEKERN_ENCODING_GGUF_MXFP4)}}}, kBf16,
              {70, 1, 352, 64, 0}, {2});
  check_layer(device, {"a cut block", 2, 0, {}, {{cut(fp8(kByTokens), 112)}}}, kBf16, small, {});
  check_layer(device, {"the GEMM combines", 1}, kBf16, {56, 1, 80, 48, 0}, {});
  check_f32_tokens(device);
  // The large sort with a recipe, and with a grid barrier. Combine then discards its rows.
  check_layer(device, {"the large sort", 8, kExpertMap}, kE4m3, {130, 1, 16, 16, 0}, {});
  check_layer(device, {"two spans", 8}, kBf16, {1030, 1, 64, 16, 0}, {});
}

void run_stages(const Device &device) {
  Scene scene(device, 20, kE4m3);
  scene.enqueue();
  CHECK(scene.finish());
  Random random("stages");
  const Table rows = normal_table(random, kBf16, 3, 1040);
  CHECK(obeys_quantize(rows, quantize(device, rows, {}, false, kByTokens)));

  // Routing in registers with a recipe, in shared memory, there with many types, and in parts of
  // warps.
  const std::vector<moekern_expert_range> types(9, {2, 6});
  for (const auto &[shape, recipe] :
       {std::pair{Shape{5, 8, 4}, Recipe{.replicas = 2, .load = true}},
        {{5, 640, 4}, kDeepSeekV3},
        {{5, 8, 4}, {.type_ranges = types}},
        {{515, 3, 1}, {}}}) {
    const Router router = make_router(random, shape, recipe);
    const Table logits = normal_table(random, kF32, shape.tokens, shape.experts);
    const TokenRouting tokens = make_token_routing(random, shape, recipe);
    const Routed routed = route(device, router, logits, tokens);
    CHECK(obeys_route(router, logits, routed.ids, routed.weights, tokens));
  }

  for (const int dtype : {kE4m3, kBf16, kF32}) {
    const Table source = normal_table(random, dtype, 3, 5);
    Table transposed(dtype, 5, 3);
    Frame frame(device, false);
    auto args = sized<moekern_repack_args>();
    args.source = frame.in(source);
    args.destination = frame.out(transposed);
    call(moekern_repack, device.handle, &args, nullptr);
    frame.finish();
    CHECK(transposed.at(4, 1) == source.at(1, 4));
  }

  const Table ids = make_ids(random, {1100, 9, 1}, Load::wild);
  const Table map = make_ids(random, {1, 9, 9}, Load::wild);
  for (const Sort &sort : {Sort{ids, 9, 4}, Sort{ids.select(range(0, 40)), 9, 4, map},
                           Sort{.experts = 9, .block_size = 4, .counts = map, .capacity = 7}}) {
    CHECK(obeys_sort(sort, align(device, sort, shortest_lengths(sort))));
  }
}

void run_dense_tiles(const Device &device) {
  struct Case {
    size_t tokens, outputs, inputs;
    int contents = MOEKERN_CONTENTS_IN_ORDER;
  };
  constexpr int kSettled = MOEKERN_CONTENTS_SETTLED;
  // Three that are staged, four split, one joint, one gathered and three tiled. f32 by f16 is tiled
  // only in the last of those. Hopper takes wgmma for some, and the last five reach its other
  // tiles.
  const std::vector<Case> cases{
      {3, 7, 320, kSettled}, {3, 15, 320, kSettled}, {3, 31, 320, kSettled}, {3, 7, 336},
      {3, 15, 336},          {15, 31, 336},          {31, 31, 336},          {3, 4, 336},
      {3, 7, 335},           {63, 63, 336},          {63, 127, 336},         {127, 127, 336},
      {63, 63, 64},          {63, 31, 1360},         {127, 63, 1360},        {127, 95, 1360},
      {127, 127, 1360},      {127, 190, 1360}};
  const Device one_sm = with_sms(device, 1);
  for (const auto &[weights, input] :
       {std::pair{kBf16, kBf16}, {kF16, kF16}, {kE4m3, kBf16}, {kF32, kBf16}, {kF32, kF16}}) {
    for (const Case &test : cases) {
      CAPTURE(name_of(weights), name_of(input), test.tokens, test.outputs, test.inputs);
      Random random(test.outputs);
      const Dense matrix(random, test.outputs, test.inputs, {.weights = weights, .input = input});
      const DenseBatch batch = matrix.batch(random, test.tokens);
      CHECK(obeys_linear(matrix, batch,
                         PlacedDense(one_sm, matrix, {.contents = test.contents}).run(batch)));
    }
  }
}

TEST_ON_EVERY_BACKEND(every_build, "every build of every kernel runs", "[memcheck][tiny]") {
  Launches launches(device);
  run_few_tokens(device);
  run_tall_tiles(device);
  run_other_layers(device);
  run_stages(device);
  run_dense_tiles(device);
  if (!device.is_cuda()) {
    return;
  }
  std::set<std::string> kernels{
      "align_batches",     "combine",         "convert",           "decode",
      "list_tiles",        "measure_steps",   "multiply_pass",     "pack",
      "quantize",          "repack",          "route_few_experts", "route_many_experts",
      "route_many_tokens", "sort_few_routes", "sort_routes",       "split",
      "start_measure",     "tiled",           "write_entries",     "write_steps"};
  if (device.kernels().find("sm_90") != std::string::npos) {
    kernels.insert("staged");
  }
  if (device.kernels() == "sm_90a") {
    kernels.insert({"decode_dequant", "decode_fused", "dense_gemm", "grouped_gemm"});
  }
  CHECK(launches.all == kernels);
  for (const std::string &build : launches.missed()) {
    // The exchange's builds of combine, and those that Hopper alone launches, or has others for.
    CAPTURE(build);
    const bool has_wgmma = kernels.contains("dense_gemm") &&
                           build.find("tiled<") != std::string::npos &&
                           build.find("Operands)3") == std::string::npos &&
                           build.find("Operands)4") == std::string::npos; // f32 weights
    CHECK((build.find("ReplyParams") != std::string::npos || has_wgmma ||
           (!kernels.contains("staged") && build.find("staged") != std::string::npos)));
  }
}

} // namespace
} // namespace test
