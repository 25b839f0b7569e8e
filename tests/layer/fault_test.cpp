// Kinds of fault that MoE kernels are prone to. Other files have more, under the same tag.
#include "formats/codings.h"
#include "support/replay.h"
#include "support/suite.h"

#include <cmath>
#include <cstdlib>
#include <sys/wait.h>
#include <unistd.h>

namespace test {
namespace {

// With gate and up fused, expert 256 starts at element 2^31. Only two experts are ever touched.
TEST_ON_EVERY_BACKEND(far_experts, "an expert's offset may pass 2^31 elements", "[layer][faults]") {
  constexpr size_t kExperts = 512;
  Random random("far experts");
  const Shape shape{9, 2, 1, 4096, 1024};
  Model model(device, random, shape, kBf16);
  Batch batch = batch_with_ids(random, shape, kBf16, Load::uniform);
  batch.ids = Table(kI32, 9, 1, {0, 1, 0, 0, 1, 0, 1, 1, 0});
  const Table want = model.layer.run(batch);
  REQUIRE(obeys_layer(model.experts, batch.select({0, 1}), want.select({0, 1})));

  const size_t matrix_bytes = shape.hidden * shape.width * size_of(kBf16);
  const Memory fused(device, kExperts * 2 * matrix_bytes);
  const Memory down(device, kExperts * matrix_bytes);
  const auto spread = [&](moekern_tensor &values, uint8_t *start, size_t pitch) {
    const auto *near = static_cast<const uint8_t *>(values.data);
    device.copy(start + 256 * pitch, near, matrix_bytes);
    device.copy(start + 511 * pitch, near + pitch, matrix_bytes);
    values.data = start;
    values.shape[0] = kExperts;
  };
  spread(model.options.gate.values, fused.at(0), 2 * matrix_bytes);
  spread(model.options.up.values, fused.at(matrix_bytes), 2 * matrix_bytes);
  spread(model.options.down.values, down.at(0), matrix_bytes);
  const Layer layer(device, model.options);
  batch.ids = Table(kI32, 9, 1, {256, 511, 256, 256, 511, 256, 511, 511, 256});
  CHECK(same_bits("one token", layer.run(batch.select({0})), want.select({0})));
  CHECK(same_bits("all tokens", layer.run(batch), want));
}

TEST_ON_EVERY_BACKEND(nan_logits, "a row of NaN logits takes valid experts, and spoils no other",
                      "[layer][route][faults]") {
  for (const size_t tokens : {3, 600}) {
    CAPTURE(tokens);
    Random random("NaN logits");
    const Shape shape{tokens, 8, 2, 64, 64};
    const Model model(device, random, shape, kBf16);
    Batch batch = batch_with_logits(random, shape, kBf16);
    Routed want = route(device, model.router, batch.logits);
    want.ids.set_raw(1, Table(kI32, 1, 2, {0, 1}).bytes);
    want.weights.set_raw(1, Table(kF32, 1, 2, {0.5, 0.5}).bytes);
    batch.logits.set_raw(1, Table(kF32, 1, 8, Values(8, NAN)).bytes);
    const Routed got = route(device, model.router, batch.logits);
    CHECK(same_bits("ids", got.ids, want.ids));
    CHECK(same_bits("weights", got.weights, want.weights));
    const Table output = model.layer.run({batch.input, {}, want.ids, want.weights});
    CHECK(same_bits("output", model.layer.run(batch), output));
    CHECK(same_bits("alone", model.layer.run(batch.select({1})), output.select({1})));
  }
}

// A GPU runs the first width in one launch, and the second in tiles.
TEST_ON_EVERY_BACKEND(stale_padding, "NaN in scratch reaches no real row of an fp8 tile",
                      "[layer][faults]") {
  for (const size_t width : {256, 144}) {
    CAPTURE(width);
    Random random("stale padding");
    const Shape shape{1, 8, 2, width, width};
    const Model model(device, random, shape, kE4m3);
    const Batch batch = batch_with_ids(random, shape, kE4m3, Load::uniform);
    const Table want = model.layer.run(batch, {.dirt = Dirt::zeros});
    CHECK(obeys_layer(model.experts, batch, want));
    CHECK(same_bits("on bytes of 0xFF", model.layer.run(batch, {.dirt = Dirt::ones}), want));
  }
}

// The limit makes the infinite sums finite again, unless a step that pads K has made them NaN.
TEST_ON_EVERY_BACKEND(infinite_scale, "an infinite scale gives the same bits in any batch",
                      "[invariance][faults]") {
  for (const bool of_weights : {false, true}) {
    CAPTURE(of_weights);
    Random random("infinite scale");
    const Shape shape{20, 1, 1, kGroup, kGroup};
    Experts experts(random, shape, kE4m3, {.activation = {.function = kRelu, .limit = 7}});
    Batch batch = batch_with_ids(random, shape, kE4m3, Load::uniform);
    batch.input = normal_table(random, kE4m3, shape.tokens, shape.hidden, 100);
    batch.input_scales = scale_table(random, shape.tokens, 1, 0.01);
    (of_weights ? experts.up.scales : batch.input_scales).set(0, 0, INFINITY);
    const Bank bank(device, experts);
    const Layer layer(device, {bank, nullptr});
    CHECK(same_bits("alone", layer.run(batch.select({0})), layer.run(batch).select({0})));
  }
}

// Every tensor ends there, and so does scratch of just the size that the library asks for.
TEST_ON_EVERY_BACKEND(fences, "no tile reaches past a buffer that ends at an unmapped page",
                      "[layer][faults]") {
  const Device fenced(device.options, Allocation::fenced);
  const Styles styles{{"bf16", {}},
                      {"fp8", fp8(kByGroups)},
                      {"widened fp8", fp8(kUnquantized)},
                      {"mxfp4", mxfp4()}};
  for (const auto &[name, style] : styles) {
    for (const Shape &shape : {Shape{129, 2, 2, 128, 128}, Shape{129, 3, 1, 144, 48}}) {
      CAPTURE(name, shape.hidden);
      Random random(name);
      const Model model(fenced, random, shape, kBf16, {}, Layout::gate_first, false, style);
      const Batch batch = batch_with_logits(random, shape, kBf16);
      Pipeline stages(fenced, model, batch, 16);
      stages.enqueue();
      stages.finish();
      CHECK(stages.obeys_contract());
      for (const size_t count : {129, 3, 1}) {
        const Indices tokens = range(0, count);
        CHECK(same_bits(text(count, " tokens"), model.layer.run(batch.select(tokens)),
                        stages.output.select(tokens)));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(growth, "a graph outlasts a larger batch in its workspace",
                      "[streams][faults]") {
  for (const int format : {kBf16, kE4m3}) {
    CAPTURE(name_of(format));
    Random random("growth");
    const Shape shape{4096, 16, 2, 48, 32};
    const Model model(device, random, shape, format);
    const Batch large = batch_with_logits(random, shape, format);
    const Batch small = large.select(range(0, 8));
    const Workspace workspace(device, model.layer.scratch_bytes(shape.tokens));
    Frame frame(device, false);
    Table few;
    Table many;
    const moekern_layer_args captured = layer_args(frame, small, few);
    const moekern_layer_args eager = layer_args(frame, large, many);
    const Replay replay(device,
                        [&](void *stream) { model.layer.enqueue(workspace, captured, stream); });
    replay.run();
    frame.finish(replay.stream());
    const Table before = few;
    few = Table(kBf16, few.rows, few.cols);
    frame.refresh();
    model.layer.enqueue(workspace, eager, replay.stream());
    replay.run();
    frame.finish(replay.stream());
    CHECK(same_bits("the replay", few, before));
    CHECK(same_bits("the large batch", many.select(range(0, 8)), before));
  }
}

TEST_ON_EVERY_BACKEND(untuned, "128 experts of width 768 run 1024 tokens with no tuning file",
                      "[layer][faults][first-call]") {
  Random random("untuned");
  const Shape shape{1024, 128, 2, 16, 768};
  const Model model(device, random, shape, kBf16);
  const Batch batch = batch_with_ids(random, shape, kBf16, Load::uniform);
  CHECK(obeys_layer(model.experts, batch, model.layer.run(batch)));
}

// The case above, in a process that finds no program, may compile no PTX and can write no file.
TEST_ON_EVERY_BACKEND(bare, "the first call needs no compiler and no disk to write to",
                      "[faults]") {
  constexpr int kAllSkipped = 4;
  const bool portable = device.options.kernels == MOEKERN_KERNELS_PORTABLE;
  const char *backend =
      device.is_cuda() ? (portable ? "cuda-portable" : "cuda") : (portable ? "portable" : "cpu");
  const std::string command =
      text("trap '' XFSZ; ulimit -f 0; PATH=/dev/null HOME=/dev/null CUDA_DISABLE_PTX_JIT=1 /proc/",
           getpid(), "/exe '[first-call][", backend, "]' >/dev/null");
  const int ending = std::system(command.c_str()); // NOLINT(bugprone-command-processor)
  if (device.is_cuda() && WIFEXITED(ending) && WEXITSTATUS(ending) == kAllSkipped) {
    SKIP("this build has only PTX for this GPU");
  }
  CHECK(ending == 0);
}

} // namespace
} // namespace test
