// The layer: the stages in turn, on one chunk of tokens at a time.
#include "kernels/cpu/stages.h"

#include <algorithm>

namespace moekern::cpu {
namespace {

// Scratch memory stops growing here. Every chunk reads the weights again, which costs little once
// an expert has a few dozen rows.
constexpr int kChunkTokens = 2048;

// The calls of one chunk, joined by tensors in scratch memory. The caller's tensors are left out.
struct Pipeline {
  Rows ids, weights; // for routing by logits
  Alignment alignment;
  GemmCall gate_up, down;
};

class Layer final : public LayerRunner {
public:
  Layer(const Machine &machine, const LayerSpec &spec) : machine_(machine), spec_(spec) {}

  size_t scratch_bytes(int tokens, int top_k) const override {
    Scratch for_align;
    const Pipeline pipeline = lay_out(std::min(tokens, kChunkTokens), top_k, for_align);
    // What follows the tensors serves each stage in turn.
    Scratch for_gate_up = for_align;
    Scratch for_down = for_align;
    take_align_memory(spec_.banks[0].gate.experts, for_align);
    reserve_gemm_memory(machine_, pipeline.gate_up, for_gate_up);
    reserve_gemm_memory(machine_, pipeline.down, for_down);
    return std::max(
        {for_align.bytes_needed(), for_gate_up.bytes_needed(), for_down.bytes_needed()});
  }

  void run(const LayerCall &call, const Resources &resources) const override {
    for (int first = 0; first < call.input.rows; first += kChunkTokens) {
      const int count = std::min(kChunkTokens, call.input.rows - first);
      run_chunk(call.slice(first, count), Scratch(resources.scratch));
    }
  }

private:
  bool scaled() const { return spec_.banks[0].gate.dtype == DType::e4m3; }

  Pipeline lay_out(int tokens, int top_k, Scratch &scratch) const {
    const int routes = tokens * top_k;
    const int hidden = spec_.banks[0].gate.cols;
    const int width = spec_.banks[0].gate.rows;
    const DType operand = spec_.banks[0].gate.dtype;

    Pipeline pipeline;
    pipeline.ids = scratch.take_rows(DType::i32, tokens, top_k);
    pipeline.weights = scratch.take_rows(DType::f32, tokens, top_k);
    // Tasks take any number of rows, so the blocks need no padding.
    pipeline.alignment = {.sorted_ids = scratch.take<int32_t>(routes),
                          .block_experts = scratch.take<int32_t>(routes),
                          .padded_count = scratch.take<int32_t>(1),
                          .sorted_length = routes,
                          .block_count = routes,
                          .block_size = 1};

    GemmCall &gate_up = pipeline.gate_up;
    gate_up.matrix = spec_.banks[0].gate;
    gate_up.up = spec_.banks[0].up;
    gate_up.alignment = pipeline.alignment;
    gate_up.routes_per_row = top_k;
    gate_up.output = scratch.take_rows(operand, routes, width);
    if (scaled()) {
      gate_up.input = scratch.take_rows(operand, tokens, hidden);
      gate_up.input_scales = scratch.take_rows(DType::f32, tokens, ceil_div(hidden, kScaleBlock));
      gate_up.output_scales = scratch.take_rows(DType::f32, routes, ceil_div(width, kScaleBlock));
    }

    GemmCall &down = pipeline.down;
    down.matrix = spec_.banks[0].down;
    down.alignment = pipeline.alignment;
    down.input = gate_up.output;
    down.input_scales = gate_up.output_scales;
    down.output = scratch.take_rows(scaled() ? DType::bf16 : operand, routes, hidden);
    return pipeline;
  }

  // Only the last stage writes the output, so that may be the input.
  void run_chunk(LayerCall call, Scratch scratch) const {
    const int experts = spec_.banks[0].gate.experts;
    Pipeline pipeline = lay_out(call.input.rows, call.top_k(spec_.routing), scratch);

    if (call.logits.present()) {
      call.ids = pipeline.ids;
      call.weights = pipeline.weights;
      route(machine_, {spec_.routing, call.logits, call.ids, call.weights});
    }
    align({call.ids, {experts}, pipeline.alignment}, scratch);
    if (scaled()) {
      quantize(machine_, {call.input, pipeline.gate_up.input, pipeline.gate_up.input_scales});
    } else {
      pipeline.gate_up.input = call.input;
    }
    gemm(machine_, pipeline.gate_up, scratch);
    gemm(machine_, pipeline.down, scratch);
    combine(machine_, {pipeline.down.output, call.weights, call.ids, call.output, {experts}});
  }

  const Machine &machine_;
  LayerSpec spec_;
};

} // namespace

std::unique_ptr<LayerRunner> plan_layer(const Machine &machine, const LayerSpec &spec) {
  return std::make_unique<Layer>(machine, spec);
}

} // namespace moekern::cpu
