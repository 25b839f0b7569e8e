// Work that nothing waits between: chained calls, calls from several threads, and long replays.
#include "formats/codings.h"
#include "support/replay.h"
#include "support/scene.h"
#include "support/suite.h"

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

TEST_ON_EVERY_BACKEND(four_bit, "an MXFP4 layer's output can feed the next", "[streams][formats]") {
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

struct Path {
  const char *name;
  Shape shape;
  ExpertStyle style;
  size_t thousandths; // of all replays
};

// Named for what runs them on Hopper.
const std::vector<Path> kPaths{
    {"decode_fused", {2, 40, 4, 256, 128}, {}, 150},
    {"decode_fused in fp8", {2, 40, 4, 256, 128}, fp8(kByGroups), 150},
    {"decode_dequant", {4, 8, 2, 256, 64}, mxfp4(), 200},
    {"decode", {12, 16, 4, 144, 144}, {}, 130},
    {"decode in fp8", {12, 16, 4, 144, 144}, fp8(kByGroups), 130},
    {"decode in mxfp4", {20, 16, 2, 144, 80}, mxfp4(), 80},
    {"the grouped GEMM", {28, 16, 4, 144, 144}, {}, 60},
    {"the grouped GEMM in fp8", {28, 16, 4, 144, 144}, fp8(kByGroups), 60},
    {"the grouped GEMM in mxfp4", {28, 8, 2, 144, 80}, mxfp4(), 30},
    {"the large sort and paired tiles", {300, 8, 4, 64, 64}, {}, 10},
};

// One graph, whose input and logits are a window that moves over a batch. Its outputs gather in a
// log on the device, so that nothing waits between replays.
class Marathon {
public:
  Marathon(const Device &device, const Path &path)
      : device_(device), random_(path.name), tokens_(path.shape.tokens),
        model_(device, random_, path.shape, kBf16, {}, Layout::gate_first, false, path.style),
        batch_(draw_batch(random_, path.shape)), want_(model_.layer.run(batch_)),
        input_bytes_(batch_.input.row_bytes()), pitch_(input_bytes_ + batch_.logits.row_bytes()),
        rows_(device, batch_.input.rows * pitch_), window_(device, tokens_ * pitch_),
        output_(device, output_bytes()), log_(device, kLogBytes),
        workspace_(device, model_.layer.scratch_bytes(tokens_)),
        replay_(device,
                [this](void *stream) { model_.layer.enqueue(workspace_, args(), stream); }) {
    Table rows(kU8, batch_.input.rows, pitch_);
    for (size_t token = 0; token < rows.rows; ++token) {
      rows.set_raw(token, batch_.input.raw(token));
      std::ranges::copy(batch_.logits.raw(token), &rows.raw(token)[input_bytes_]);
    }
    rows_.write(0, rows.bytes);
  }

  Verdict run(size_t replays) {
    const driver::Handle context = device_.is_cuda() ? driver::primary_context() : nullptr;
    for (size_t done = 0, first = 0; done < replays;) {
      Indices firsts(std::min(kLogBytes / output_bytes(), replays - done));
      for (size_t index = 0; index < firsts.size(); ++index) {
        // Never the same twice running, where a missing write would not show.
        first = firsts[index] = (first + 1 + random_.below(kWindows - 1)) % kWindows;
        copy(window_.at(0), rows_.at(first * pitch_), tokens_ * pitch_);
        replay_.run();
        copy(log_.at(index * output_bytes()), output_.at(0), output_bytes());
      }
      device_.synchronize(replay_.stream());
      Table got(kBf16, firsts.size() * tokens_, want_.cols);
      log_.read(0, got.bytes);
      for (size_t index = 0; index < firsts.size(); ++index, ++done) {
        const uint8_t *logged = got.raw(index * tokens_).data();
        if (!std::equal(logged, logged + output_bytes(), want_.raw(firsts[index]).data())) {
          return same_bits(text("replay ", done),
                           got.select(range(index * tokens_, (index + 1) * tokens_)),
                           want_.select(range(firsts[index], firsts[index] + tokens_)));
        }
      }
    }
    workspace_.check_guards();
    return {};
  }

private:
  static constexpr size_t kWindows = 251;
  static constexpr size_t kLogBytes = size_t{4} << 20;

  static Batch draw_batch(Random &random, Shape shape) {
    shape.tokens += kWindows;
    return batch_with_logits(random, shape, kBf16);
  }

  size_t output_bytes() const { return tokens_ * input_bytes_; }

  moekern_layer_args args() const {
    auto args = sized<moekern_layer_args>();
    args.input = {window_.at(0), kBf16, 2, {tokens_, want_.cols}, {pitch_ / size_of(kBf16), 1}};
    args.logits = {window_.at(input_bytes_),
                   kF32,
                   2,
                   {tokens_, batch_.logits.cols},
                   {pitch_ / size_of(kF32), 1}};
    args.output = {output_.at(0), kBf16, 2, {tokens_, want_.cols}, {}};
    return args;
  }

  void copy(void *destination, const void *source, size_t bytes) const {
    if (device_.is_cuda()) {
      driver::call("cuMemcpyDtoDAsync_v2", destination, source, bytes, replay_.stream());
    } else {
      device_.copy(destination, source, bytes);
    }
  }

  const Device &device_;
  Random random_;
  size_t tokens_;
  Model model_;
  Batch batch_;
  Table want_;
  size_t input_bytes_, pitch_; // a token's logits follow its input
  Memory rows_, window_, output_, log_;
  Workspace workspace_;
  Replay replay_;
};

// All paths at once, each on a stream of its own.
void check_replays(const Device &device, size_t total) {
  std::deque<Marathon> marathons;
  for (const Path &path : kPaths) {
    marathons.emplace_back(device, path);
  }
  std::vector<std::future<Verdict>> results;
  for (size_t index = 0; index < kPaths.size(); ++index) {
    const size_t replays = blocks_of(total * kPaths[index].thousandths, 1000);
    results.push_back(std::async(std::launch::async, &Marathon::run, &marathons[index], replays));
  }
  for (size_t index = 0; index < kPaths.size(); ++index) {
    INFO(kPaths[index].name);
    CHECK(results[index].get());
  }
}

TEST_ON_EVERY_BACKEND(replays, "replays with changing routing change no bit", "[streams]") {
  check_replays(device, device.is_cuda() ? 1000 : 30);
}

TEST_CASE("a million replays with changing routing change no bit", "[.large]") {
  check_replays(device_or_skip(Backend::cuda), 1'000'000);
}

} // namespace
} // namespace test
