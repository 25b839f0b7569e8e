// Tensors whose offsets pass 32 bits.
#include "formats/codings.h"
#include "support/suite.h"

#include <algorithm>
#include <map>

namespace test {
namespace {

// Spreads the first dimension of several tensors so far apart that offsets pass 2^32 elements.
// Only the bytes in use are ever touched.
class SparseMemory {
public:
  static constexpr size_t kSlots = 66;
  static constexpr size_t kPitch = (size_t{1} << 26) + 4096;

  explicit SparseMemory(const Device &device) : device_(device), memory_(device, kSlots * kPitch) {}

  // `view` is dense.
  void move_in(moekern_tensor &view) {
    const size_t size = size_of(view.dtype);
    const size_t bytes = view.shape[1] * (view.rank == 3 ? view.shape[2] : 1) * size;
    for (size_t slot = 0; slot < view.shape[0]; ++slot) {
      device_.copy(memory_.at(slot * kPitch + used_),
                   static_cast<const uint8_t *>(view.data) + slot * bytes, bytes);
    }
    view.data = memory_.at(used_);
    view.strides[0] = kPitch / size;
    view.strides[1] = view.shape[2];
    view.strides[view.rank - 1] = 1;
    used_ += blocks_of(bytes, 16) * 16;
  }

  Table read(const moekern_tensor &view) const {
    Table table(view.dtype, view.shape[0], view.shape[1]);
    for (size_t row = 0; row < table.rows; ++row) {
      device_.copy(table.raw(row).data(), static_cast<const uint8_t *>(view.data) + row * kPitch,
                   table.row_bytes());
    }
    return table;
  }

private:
  const Device &device_;
  Memory memory_;
  size_t used_ = 0;
};

TEST_ON_EVERY_BACKEND(far_apart, "offsets past 32 bits reach the right rows", "[layer][faults]") {
  for (const int format : device.formats()) {
    DYNAMIC_SECTION(name_of(format)) {
      Random random("far apart");
      const Shape shape{SparseMemory::kSlots, SparseMemory::kSlots, 8, 48, 32};
      Model model(device, random, shape, format, {}, Layout::separate);
      const Batch batch = batch_with_logits(random, shape, format);
      const Table want = model.layer.run(batch);

      SparseMemory sparse(device);
      for (moekern_matrix *matrix : {&model.options.gate, &model.options.up, &model.options.down}) {
        sparse.move_in(matrix->values);
        if (format == kE4m3) {
          sparse.move_in(matrix->scales);
        }
      }
      const Layer layer(device, model.options);
      const Indices few = range(0, 8);
      REQUIRE(same_bits("few tokens", layer.run(batch.select(few)), want.select(few)));

      Table output;
      Frame frame(device, false);
      moekern_layer_args args = layer_args(frame, batch, output);
      for (moekern_tensor *tensor : {&args.input, &args.output, &args.logits}) {
        sparse.move_in(*tensor);
      }
      const Workspace workspace(device, layer.scratch_bytes(shape.tokens));
      layer.enqueue(workspace, args);
      REQUIRE(same_bits("all tokens", sparse.read(args.output), want));
    }
  }
}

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

} // namespace
} // namespace test
