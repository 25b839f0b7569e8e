// Calls that follow one another with no wait, and calls from several threads.
#include "suite.h"
#include "support/scene.h"

#include <algorithm>
#include <future>

namespace test {
namespace {

TEST_ON_EVERY_BACKEND(chained, "one layer's output can feed the next", "[streams][memcheck]") {
  // Three steps, the last in place, four times over, all with one workspace.
  constexpr size_t kSteps = 3;
  constexpr size_t kDepth = 4 * kSteps;
  for (const size_t tokens : {1, 7, 40, 700}) {
    DYNAMIC_SECTION(tokens << " tokens") {
      Random random(tokens);
      const Shape shape{tokens, 8, 2, 272, 144};
      const Model even(device, random, shape, kBf16, {.scale = 3});
      const Model odd(device, random, shape, kE4m3, {.scale = 3});
      const Batch batch = batch_with_logits(random, shape, kBf16);
      const auto layer_at = [&](size_t depth) -> const Layer & {
        return depth % 2 == 0 ? even.layer : odd.layer;
      };

      Batch stepped = batch;
      for (size_t depth = 0; depth < kSteps; ++depth) {
        stepped.input = layer_at(depth).run(stepped);
      }

      Table first;
      Table second(kBf16, tokens, shape.hidden);
      Frame frame(device, false);
      moekern_layer_args args = layer_args(frame, batch, first);
      const moekern_tensor start = args.input;
      const moekern_tensor ping = args.output;
      const moekern_tensor pong = frame.out(second);
      const Workspace shared(
          device, std::max(even.layer.scratch_bytes(tokens), odd.layer.scratch_bytes(tokens)));
      for (size_t depth = 0; depth < kDepth; ++depth) {
        const size_t step = depth % kSteps;
        args.input = step == 0 ? start : step == 1 ? ping : pong;
        args.output = step == 0 ? ping : pong;
        layer_at(step).enqueue(shared, args);
      }
      frame.finish();
      CHECK(same_bits("the last output", second, stepped.input));
    }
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
