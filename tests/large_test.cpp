// Batches whose offsets pass 32 bits, and graphs that are replayed for long.
#include "codings.h"
#include "suite.h"
#include "support/replay.h"

#include <algorithm>
#include <future>

namespace test {
namespace {

// Tensors that repeat the rows of a small batch's, made without passing through the host.
class Repeats {
public:
  // Of `tokens`, those from `first` on are filled. Earlier ones have ids that name no expert, and
  // their large rows stay untouched.
  Repeats(const Device &device, size_t distinct, size_t tokens, size_t first)
      : device_(device), distinct_(distinct), tokens_(tokens), first_(first) {}

  // Views of the same dense tensor get the same memory.
  void grow(moekern_tensor &view, Role role) {
    if (view.dtype == MOEKERN_DTYPE_NONE) {
      return;
    }
    const size_t rows = view.shape[0] / distinct_;
    const size_t bytes = rows * view.shape[1] * size_of(view.dtype);
    const auto [entry, is_new] = memories_.try_emplace(view.data, device_, tokens_ * bytes);
    const Memory &memory = entry->second;
    if (is_new) {
      Bytes pattern(distinct_ * bytes, poison_of(view.dtype));
      if (view.dtype == kI32) {
        memory.fill(0, first_ * bytes, pattern);
      }
      if (role == Role::input) {
        device_.copy(pattern.data(), view.data, pattern.size());
      }
      memory.fill(first_ * bytes, (tokens_ - first_) * bytes, pattern);
    }
    view.data = memory.at(0);
    view.shape[0] = tokens_ * rows;
  }

  // The last tokens, and others from all over the batch, against the rows that they repeat.
  Verdict matches(const char *what, const moekern_tensor &output, const Table &alone) const {
    constexpr size_t kStep = 127;
    for (size_t back = 1; back <= tokens_ - first_; back += back < distinct_ ? 1 : kStep) {
      const size_t token = tokens_ - back;
      Table got(alone.dtype, 1, alone.cols);
      device_.copy(got.bytes.data(), static_cast<uint8_t *>(output.data) + token * got.row_bytes(),
                   got.row_bytes());
      Verdict verdict = same_bits(text(what, ", token ", token), got,
                                  alone.select({(token - first_) % distinct_}));
      if (!verdict) {
        return verdict;
      }
    }
    return {};
  }

private:
  const Device &device_;
  size_t distinct_, tokens_, first_;
  std::map<void *, Memory> memories_;
};

// Points the stage calls at the whole batch, and enqueues them.
void run_grown(const Device &device, Pipeline &stages, const Shape &shape, Repeats &repeats) {
  for (moekern_tensor *tensor :
       {&stages.route.ids, &stages.route.weights, &stages.quantize.output, &stages.quantize.scales,
        &stages.gate_up.output, &stages.gate_up.output_scales, &stages.down.output,
        &stages.combine.output}) {
    repeats.grow(*tensor, Role::output);
  }
  for (moekern_tensor *tensor :
       {&stages.route.logits, &stages.align.ids, &stages.quantize.input, &stages.gate_up.input,
        &stages.gate_up.input_scales, &stages.down.input, &stages.down.input_scales,
        &stages.combine.input, &stages.combine.weights, &stages.combine.ids}) {
    repeats.grow(*tensor, Role::input);
  }
  AlignmentTables tables = blank_alignment(shape, stages.alignment.block_size);
  Frame frame(device, false);
  stages.alignment = place(frame, tables, Role::output);
  stages.workspace.emplace(
      device, std::max({scratch_bytes(device, stages.align), scratch_bytes(device, stages.gate_up),
                        scratch_bytes(device, stages.down)}));
  stages.enqueue();
  frame.finish();
  stages.workspace->check_guards();
}

// A GPU routes and runs all tokens. A CPU is given ids, and only the last tokens have experts.
void check_far_tokens(const Device &device, const Shape &shape, const ExpertStyle &style = {},
                      const Recipe &recipe = {}) {
  Random random("far tokens");
  Shape few = shape;
  few.tokens = device.is_cuda() ? 61 : 3; // odd, so that an offset that wraps finds another token
  const Model model(device, random, few, kBf16, recipe, Layout::gate_first, false, style);
  const Batch batch = device.is_cuda() ? batch_with_logits(random, few, kBf16)
                                       : batch_with_ids(random, few, kBf16, Load::uniform);
  Table alone(kBf16, few.tokens, few.hidden);
  for (size_t token = 0; token < few.tokens; ++token) {
    alone.set_raw(token, model.layer.run(batch.select({token})).bytes);
  }
  const size_t first = device.is_cuda() ? 0 : shape.tokens - few.tokens;
  {
    Repeats repeats(device, few.tokens, shape.tokens, first);
    Table output;
    Frame frame(device, false);
    moekern_layer_args args = layer_args(frame, batch, output);
    for (moekern_tensor *tensor : {&args.input, &args.logits, &args.ids, &args.weights}) {
      repeats.grow(*tensor, Role::input);
    }
    repeats.grow(args.output, Role::output);
    const Workspace workspace(device, model.layer.scratch_bytes(shape.tokens));
    model.layer.enqueue(workspace, args);
    CHECK(repeats.matches("the layer", args.output, alone));
    workspace.check_guards();
  }
  Repeats repeats(device, few.tokens, shape.tokens, first);
  Pipeline stages(device, model, batch, 16);
  run_grown(device, stages, shape, repeats);
  CHECK(repeats.matches("the stages", stages.combine.output, alone));
}

// The last token's routes end past element 2^31 of the stages' rows.
TEST_ON_EVERY_BACKEND(far_rows, "a row times its stride may pass 2^31", "[layer][faults]") {
  check_far_tokens(device, {37'450, 8, 8, 7168, 16});
}

void check_most_tokens(const Device &device) {
  Shape shape{MOEKERN_MAX_TOKENS, 256, 8, 7168, 256};
  SECTION("bf16") { check_far_tokens(device, shape, {}, kDeepSeekV3); }
  SECTION("fp8") { check_far_tokens(device, shape, fp8(kByGroups), kDeepSeekV3); }
  shape.experts = 8; // the host is slow to draw four-bit weights
  SECTION("mxfp4") { check_far_tokens(device, shape, mxfp4()); }
}

TEST_CASE("the most tokens run at DeepSeek-V3's width", "[.large]") {
  check_most_tokens(device_or_skip(Backend::cuda));
}

TEST_CASE("the most tokens run at DeepSeek-V3's width on the portable kernels", "[.large]") {
  check_most_tokens(device_or_skip(Backend::cuda_portable));
}

struct Path {
  const char *name;
  Shape shape;
  ExpertStyle style;
  size_t thousandths; // of all replays
};

// Named for what runs them on Hopper.
const std::vector<Path> kPaths{
    {"the decode kernel", {2, 40, 4, 256, 128}, {}, 180},
    {"the decode kernel in fp8", {2, 40, 4, 256, 128}, fp8(kByGroups), 180},
    {"the strip kernel", {4, 8, 2, 256, 64}, mxfp4(), 300},
    {"the grouped GEMM", {12, 16, 4, 144, 144}, {}, 150},
    {"the grouped GEMM in fp8", {12, 16, 4, 144, 144}, fp8(kByGroups), 150},
    {"the grouped GEMM in mxfp4", {20, 8, 2, 144, 80}, mxfp4(), 30},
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
