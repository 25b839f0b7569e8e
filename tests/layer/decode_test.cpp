// Few tokens of any layer take one launch on a GPU, and have the bits that its stages give them.
#include "formats/codings.h"
#include "recipe_check.h"

#include <thread>

namespace test {
namespace {

void check_decode(const Device &device, const LayerRecipe &recipe, const Geometry &geometry,
                  const Indices &counts) {
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, kBf16);
  mixture.suit(device);
  const Batch batch = mixture.draw_batch(random, geometry.tokens);
  PlacedMixture placed(device, mixture);
  const Staged staged = placed.run_stages(batch);
  const Layer layer(device, placed.options);
  Windows windows(placed, batch, staged);
  CHECK(staged.verdict);
  CHECK(windows.run_whole(layer));
  CHECK(matches_stages(windows.whole, staged));
  for (const size_t count : counts) {
    CAPTURE(count);
    windows.run(device, layer, 0, count, count % 2 == 0);
    const std::string plan = layer.plan(batch.select(range(0, count)));
    CHECK(device.is_cuda() == (plan.find("decode") != std::string::npos));
  }
  CHECK(windows.verdict());
}

TEST_ON_EVERY_BACKEND(mixes, "few tokens of any two formats", "[layer][formats][memcheck]") {
  Styles styles = kLayoutStyles;
  styles.push_back({"lossless", kLosslessStyle});
  for (const NamedStyle &routed : styles) {
    for (const NamedStyle &shared : styles) {
      CAPTURE(routed.name, shared.name);
      const LayerRecipe recipe{"two formats",    4,
                               kRouter,          {},
                               {{routed.style}}, BankRecipe{shared.style, Layout::gate_first, 2}};
      check_decode(device, recipe, {19, 3, 144, 80, 0}, {1, 4, 19});
    }
  }
}

TEST_ON_EVERY_BACKEND(limits, "few tokens at the decode kernel's limits", "[layer][memcheck]") {
  const BankRecipe four_bit{mxfp4()};
  const BankRecipe quantized{fp8(kByGroups)};
  SECTION("1024 experts and top-16") {
    check_decode(device, {"many", 16, kRouter, {}, {four_bit}, quantized}, {128, 128, 48, 16, 0},
                 {1, 6, 17, 128});
  }
  SECTION("256 tokens, of which each expert has several visits") {
    check_decode(device, {"visits", 1, kRouter, {}, {quantized}, four_bit}, {256, 2, 272, 48, 0},
                 {9, 33, 200, 256});
  }
  SECTION("outputs too large to combine in the same launch") {
    check_decode(device, {"wide", 8, kExpertMap | kIdentityExperts, {}, {four_bit}, BankRecipe{}},
                 {64, 4, 2064, 16, 0}, {2, 64});
  }
  SECTION("token types in two banks") {
    check_decode(
        device,
        {"types", 2, kRouter | kTypes | kExpertMap, {}, {four_bit, quantized}, BankRecipe{}},
        {24, 2, 272, 352, 0}, {1, 3, 24});
  }
}

// The other stream's persistent GEMM holds all but four SMs, so most blocks of the decode kernel
// start only once the first have done their shares too.
void check_on_few_sms(const Device &device) {
  moekern_context_options options = device.options;
  options.max_sms = device.info().workers - 4;
  const Device most(options);
  Random random("neighbour");
  const Shape large{8192, 8, 8, 1024, 1024};
  const Model neighbour(most, random, large, kBf16);
  const Batch prefill = batch_with_logits(random, large, kBf16);
  Table unread;
  Frame frame(most, false);
  const moekern_layer_args args = layer_args(frame, prefill, unread);
  const Workspace workspace(most, neighbour.layer.scratch_bytes(large.tokens));
  const Replay busy(most, [&](void *stream) { neighbour.layer.enqueue(workspace, args, stream); });

  const LayerRecipe recipe{"beside it", 4,           kRouter | kSharedGate,
                           {},          {{mxfp4()}}, BankRecipe{fp8(kByGroups)}};
  const Mixture mixture(random, recipe, {5, 8, 272, 144, 0}, kBf16);
  PlacedMixture placed(device, mixture);
  const Layer layer(device, placed.options);
  for (int round = 0; round < 40; ++round) {
    CAPTURE(round);
    const Batch batch = mixture.draw_batch(random, round % 4 < 2 ? 5 : 1);
    const Table want = layer.run(batch);
    MixtureCall call(placed, device, layer, batch, {.in_place = round % 2 == 1});
    const Replay replay(device, [&](void *stream) { call.enqueue(stream); });
    for (int queued = 0; queued < 4; ++queued) {
      busy.run();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(50 * round));
    replay.run();
    call.fetch(replay.stream());
    CHECK(same_bits("the output", call.output, want));
    most.synchronize(busy.stream());
  }
}

TEST_CASE("cuda: few tokens need no more than a few free SMs", "[cuda][streams]") {
  check_on_few_sms(device_or_skip(Backend::cuda));
}

TEST_CASE("cuda-portable: few tokens need no more than a few free SMs",
          "[cuda-portable][streams]") {
  check_on_few_sms(device_or_skip(Backend::cuda_portable));
}

} // namespace
} // namespace test
