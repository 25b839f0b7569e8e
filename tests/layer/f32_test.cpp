// f32 input and output around experts that work in 16 bits.
#include "formats/codings.h"
#include "recipe_check.h"

namespace test {
namespace {

constexpr Geometry kSmall{20, 1, 144, 128, 0};
constexpr Geometry kPastAChunk{2048 + 5, 1, 32, 16, 0};

Table as(int dtype, const Table &table) { return {dtype, table.rows, table.cols, table.values()}; }

// A GPU must give the bits of a call in 16 bits, whichever tensor the output replaces.
void check_rounded(const Device &device, PlacedMixture &placed, const Batch &batch, Batch rounded) {
  if (batch.router_input.present()) {
    rounded.router_input = as(rounded.router_input.dtype, batch.router_input);
  }
  const Layer layer(device, placed.options);
  const Staged staged = placed.run_stages(rounded);
  REQUIRE(staged.verdict);
  Windows halves(placed, rounded, staged);
  CHECK(halves.run_whole(layer));
  Windows windows(placed, batch, staged);
  CHECK(windows.run_whole(layer));
  CHECK(same_bits("against 16 bits", windows.whole, as(kF32, halves.whole)));
  for (const size_t count : Indices{1, 3, 9, batch.input.rows}) {
    windows.run(device, layer, 0, count, false);
    windows.run(device, layer, batch.input.rows - count, count, true);
  }
  CHECK(windows.verdict());
}

// On the CPU, the output must be the fp32 sum of what the stages make of the rounded input.
void check_f32(const Device &device, const LayerRecipe &recipe, int format,
               const Geometry &geometry = kSmall) {
  INFO(recipe.name << " in " << name_of(format));
  const size_t tokens = geometry.tokens;
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, format);
  mixture.suit(device);
  PlacedMixture placed(device, mixture);

  Batch batch = mixture.draw_batch(random, tokens);
  Batch rounded = batch;
  batch.half = kF32;
  if (batch.input.dtype != kE4m3) {
    batch.input = normal_table(random, kF32, tokens, mixture.hidden, kLoud);
    rounded.input = as(rounded.input.dtype, batch.input);
  }
  if (batch.router_input.present()) {
    batch.router_input = normal_table(random, kF32, tokens, batch.router_input.cols, kLoud);
  }
  if (device.is_cuda()) {
    check_rounded(device, placed, batch, rounded);
    return;
  }
  rounded.router_input = batch.router_input.present() ? batch.router_input : batch.input;

  Staged staged = placed.run_stages(rounded);
  REQUIRE(staged.verdict);
  staged.terms.identity_input = batch.input;
  staged.terms.shared_weights = mixture.shared_weights(batch);

  const Layer layer(device, placed.options);
  Windows windows(placed, batch, staged);
  CHECK(windows.run_whole(layer));
  CHECK(obeys_combine(staged.terms, windows.whole));
  for (const size_t count : Indices{1, 3, 9, tokens}) {
    windows.run(device, layer, 0, count, false);
    windows.run(device, layer, tokens - count, count, true);
  }
  CHECK(windows.verdict());
}

TEST_ON_EVERY_BACKEND(f32_tokens, "f32 tokens are rounded for the experts", "[recipe][f32]") {
  const BankRecipe plain{};
  for (const int format : {kBf16, kF16, kE4m3}) {
    check_f32(device, {"a router", 2, kRouter | kIdentityExperts, {}, {plain}, plain}, format);
    check_f32(device, {"a router's own input", 2, kRouter | kRouterInput | kPadded}, format);
    check_f32(device, {"weights on the input", 2, kByIds | kInputWeighting}, format);
  }
  check_f32(device, {"a shared gate", 2, kSharedGate, {}, {plain}, plain}, kBf16);
  check_f32(device, {"e4m3 input", 2, kFp8Input}, kE4m3);
  check_f32(device, {"two formats", 2, 0, {}, {plain, {.other_format = true}}}, kBf16);
  check_f32(device, {"no half tensor", 2, kRouter | kF32Router, {}, {{mxfp4()}}}, kBf16);
  check_f32(device, {"int8", 2, 0, {}, {{int8(kI8, kF32, kWhole)}}}, kBf16, {20, 1, 160, 128, 0});
  check_f32(device, {"lossless", 2, 0, {}, {{kLosslessStyle}}}, kBf16);
  check_f32(device, {"long rows", 2, kRouter | kRouterInput}, kBf16, {10, 1, 4112, 16, 0});
  check_f32(device, {"two chunks", 2, kRouter | kIdentityExperts, {}, {plain}, plain}, kBf16,
            kPastAChunk);
}

} // namespace
} // namespace test
