// Calls that follow one another with no wait, and calls from several threads.
#include "codings.h"
#include "suite.h"
#include "support/scene.h"

#include <algorithm>
#include <array>
#include <future>

namespace test {
namespace {

// Three steps, the last in place, four times over, all with one workspace. Each is routed
// otherwise, so a kernel that reads too early finds the wrong positions and weights.
void check_chain(const Device &device, size_t tokens, const ExpertStyle &style, bool wild_end) {
  constexpr size_t kSteps = 3;
  Random random(tokens);
  const Shape shape{tokens, 8, 2, 272, 144};
  const Model even(device, random, shape, kBf16, {.scale = 3}, Layout::gate_first, false, style);
  const Model odd(device, random, shape, kE4m3, {.scale = 3});
  const std::array<const Layer *, kSteps> layers{&even.layer, &odd.layer, &even.layer};
  const std::array<Batch, kSteps> batches{
      batch_with_logits(random, shape, kBf16), batch_with_logits(random, shape, kBf16),
      wild_end ? batch_with_ids(random, shape, kBf16, Load::wild)
               : batch_with_logits(random, shape, kBf16)};

  Table want = batches[0].input;
  std::array<Table, kSteps> outputs;
  std::array<moekern_layer_args, kSteps> args{};
  Frame frame(device, false);
  for (size_t step = 0; step < kSteps; ++step) {
    Batch stepped = batches[step];
    stepped.input = want;
    want = layers[step]->run(stepped);
    args[step] = layer_args(frame, batches[step], outputs[step]);
  }
  // A token with no expert at the end shows nothing of earlier steps.
  REQUIRE(std::ranges::any_of(want.values(), [](double value) { return value != 0; }));
  args[1].input = args[0].output;
  args[2].input = args[2].output = args[1].output;

  const Workspace shared(
      device, std::max(even.layer.scratch_bytes(tokens), odd.layer.scratch_bytes(tokens)));
  for (size_t depth = 0; depth < 4 * kSteps; ++depth) {
    layers[depth % kSteps]->enqueue(shared, args[depth % kSteps]);
  }
  frame.finish();
  CHECK(same_bits("the last output", outputs[1], want));
}

TEST_ON_EVERY_BACKEND(chained, "one layer's output can feed the next", "[streams][memcheck]") {
  for (const size_t tokens : {1, 7, 40, 700}) {
    DYNAMIC_SECTION(tokens << " tokens") { check_chain(device, tokens, {}, false); }
  }
}

TEST_ON_EVERY_BACKEND(expanded, "an MXFP4 layer's output can feed the next", "[streams][formats]") {
  for (const size_t tokens : {1, 7, 16, 40}) {
    DYNAMIC_SECTION(tokens << " tokens") { check_chain(device, tokens, mxfp4(), true); }
  }
}

TEST_ON_EVERY_BACKEND(threads, "threads can share a context and a layer", "[streams]") {
  const Scene scene(device, 200, kE4m3);
  const Table want = scene.model.layer.run(scene.batch);
  const auto work = [&](size_t thread) {
    // On CUDA, each thread's own default stream.
    void *stream = device.is_cuda() ? reinterpret_cast<void *>(0x2) : nullptr;
    Verdict verdict;
    for (size_t round = 0; round < 10 && verdict; ++round) {
      const Indices tokens = range(thread, thread + 1 + round * round * 2);
      const Layer own(device, scene.model.options);
      const Layer &layer = round % 3 == 2 ? own : scene.model.layer;
      verdict =
          same_bits(text("thread ", thread, ", round ", round),
                    layer.run(scene.batch.select(tokens), {.stream = stream}), want.select(tokens));
    }
    return verdict;
  };
  std::vector<std::future<Verdict>> results;
  for (const size_t thread : range(0, 4)) {
    results.push_back(std::async(std::launch::async, work, thread));
  }
  for (std::future<Verdict> &result : results) {
    CHECK(result.get());
  }
}

} // namespace
} // namespace test
