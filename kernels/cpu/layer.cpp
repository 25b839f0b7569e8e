// The layer: the stages in turn, on one chunk of tokens at a time.
#include "kernels/cpu/layer.h"

#include "kernels/cpu/rowwise.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace moekern::cpu {
namespace {

// What the stages of one chunk hand on, in scratch memory.
struct Intermediates {
  Rows rounded_input; // room for an f32 one; absent if the experts work in f32
  Rows logits, ids, weights;
  Alignment routes;
  Rows route_outputs;
  Alignment tokens; // for the shared expert, which takes them all
  Rows shared_outputs, shared_weights;
  RouteMemory *for_routing = nullptr;
  LinearMemory *for_linear = nullptr;
};

// The calls that take one bank's routes from the layer's input to their outputs.
struct BankCalls {
  GemmCall gate_up, down;
};

Alignment take_alignment(int routes, int block_size, Scratch &scratch) {
  const int blocks = ceil_div(routes, block_size);
  return {.sorted_ids = scratch.take<int32_t>(routes),
          .block_experts = scratch.take<int32_t>(blocks),
          .padded_count = scratch.take<int32_t>(1),
          .sorted_length = routes,
          .block_count = blocks,
          .block_size = block_size};
}

// The scales that go with `rows`, if they need any.
Rows take_scales(const Rows &rows, int groups, const float *static_scale, Scratch &scratch) {
  return type_of(rows) != ActivationType::floats && static_scale == nullptr
             ? scratch.take_rows(DType::f32, rows.rows, groups)
             : Rows{};
}

// The input of gate_up is room for the quantised tokens, or absent if the bank does not quantise.
BankCalls lay_out_bank(const Bank &bank, const Alignment &alignment, int tokens,
                       int routes_per_token, const Rows &outputs, Scratch &scratch) {
  const int input_groups = scales_per_row(bank.input.quantization, bank.up.cols);
  const int output_groups = ceil_div(bank.up.first_row + bank.up.rows, kScaleBlock);
  GemmCall gate_up;
  gate_up.matrix = bank.gate.present() ? bank.gate : bank.up;
  gate_up.up = bank.gate.present() ? bank.up : Matrix{};
  gate_up.activation = bank.activation;
  gate_up.alignment = alignment;
  gate_up.routes_per_row = routes_per_token;
  if (bank.quantizes()) {
    gate_up.input =
        scratch.take_rows(dtype_of(bank.input.type, outputs.dtype), tokens, bank.up.cols);
  }
  gate_up.quantization = bank.down_input.quantization;
  gate_up.input_scale = bank.input.static_scale;
  gate_up.input_scales = take_scales(gate_up.input, input_groups, bank.input.static_scale, scratch);
  gate_up.output =
      scratch.take_rows(dtype_of(bank.down_input.type, outputs.dtype), outputs.rows, bank.up.rows);
  gate_up.output_scale = bank.down_input.static_scale;
  gate_up.output_scales =
      take_scales(gate_up.output, output_groups, bank.down_input.static_scale, scratch);

  GemmCall down;
  down.matrix = bank.down;
  down.alignment = alignment;
  down.input = gate_up.output;
  down.input_scale = gate_up.output_scale;
  down.input_scales = gate_up.output_scales;
  down.output = outputs;
  down.weighs_after_bias = true;
  return {gate_up, down};
}

class Layer final : public LayerParts {
public:
  Layer(const Machine &machine, const LayerSpec &spec) : machine_(machine), spec_(spec) {}

  size_t scratch_bytes(int tokens, int top_k) const override {
    tokens = std::min(tokens, kChunkTokens);
    Scratch rest;
    // f16 takes the room that bf16 does.
    const Intermediates chunk = lay_out(tokens, top_k, spec_.working_dtype(DType::bf16), rest);
    // What follows the intermediates serves the alignment, and then each bank in turn.
    Scratch for_align = rest;
    take_align_memory(spec_.meaning.experts, for_align);
    size_t bytes = for_align.bytes_needed();
    for (const Bank &bank : routed_banks()) {
      bytes = std::max(bytes, bytes_with_bank(bank, tokens, top_k, chunk.route_outputs, rest));
    }
    if (spec_.shared.present()) {
      bytes = std::max(bytes, bytes_with_bank(spec_.shared, tokens, 1, chunk.shared_outputs, rest));
    }
    return bytes;
  }

  // Nothing is chosen here: the stages always run in this order.
  LayerPlan plan(const LayerCall &call) const override {
    LayerPlan plan;
    if (call.router_input.present()) {
      plan.push_back({Kernel::router});
    }
    if (!call.ids.present()) {
      plan.push_back({Kernel::route});
    }
    plan.push_back({Kernel::sort});
    for (uint8_t index = 0; index < kMostBanks; ++index) {
      if (const Bank &bank = spec_.bank(index); bank.present()) {
        if (type_of(call.input) != bank.input.type) {
          plan.push_back({.kernel = Kernel::quantize, .quantizes = only(index)});
        }
        plan.push_back({Kernel::gemm, bank.mainloops()[kGateUp], {only(index), 0}});
        plan.push_back({Kernel::gemm, bank.mainloops()[kDown], {0, only(index)}});
        if (bank.norm.present()) {
          plan.push_back({.kernel = Kernel::norm, .bank = index});
        }
      }
    }
    plan.push_back({Kernel::combine});
    return plan;
  }

  void run(const LayerCall &call, const Resources &resources) const override {
    for (int first = 0; first < call.input.rows; first += kChunkTokens) {
      const int count = std::min(kChunkTokens, call.input.rows - first);
      run_chunk(call.slice(first, count), Scratch(resources.scratch));
    }
  }

private:
  std::span<const Bank> routed_banks() const {
    return {spec_.banks.data(), static_cast<size_t>(spec_.bank_count)};
  }

  DType dtype_for(const LayerCall &call) const { return spec_.working_dtype(call.output.dtype); }

  Intermediates lay_out(int tokens, int top_k, DType dtype, Scratch &scratch) const {
    Intermediates chunk;
    if (dtype != DType::f32) {
      chunk.rounded_input = scratch.take_rows(dtype, tokens, spec_.hidden());
    }
    if (spec_.router.present()) {
      chunk.logits = scratch.take_rows(DType::f32, tokens, spec_.logit_count);
    }
    chunk.ids = scratch.take_rows(DType::i32, tokens, top_k);
    chunk.weights = scratch.take_rows(DType::f32, tokens, top_k);
    // Tasks take any number of rows, so the blocks need no padding.
    chunk.routes = take_alignment(tokens * top_k, 1, scratch);
    chunk.route_outputs = scratch.take_rows(dtype, tokens * top_k, spec_.hidden());
    if (spec_.shared.present()) {
      chunk.tokens = take_alignment(tokens, kChunkTokens, scratch);
      chunk.shared_outputs = scratch.take_rows(dtype, tokens, spec_.hidden());
    }
    if (spec_.shared_gate != nullptr) {
      chunk.shared_weights = scratch.take_rows(DType::f32, tokens, 1);
    }
    chunk.for_routing = scratch.take<RouteMemory>(spec_.routing.top_k > 0 ? 1 : 0);
    const bool has_dense = spec_.router.present() || spec_.shared_gate != nullptr;
    chunk.for_linear = scratch.take<LinearMemory>(has_dense ? 1 : 0);
    return chunk;
  }

  Intermediates lay_out(const LayerCall &call, Scratch &scratch) const {
    return lay_out(call.input.rows, call.top_k(spec_.routing), dtype_for(call), scratch);
  }

  size_t bytes_with_bank(const Bank &bank, int tokens, int routes_per_token, const Rows &outputs,
                         Scratch for_gate_up) const {
    const BankCalls calls = lay_out_bank(bank, {}, tokens, routes_per_token, outputs, for_gate_up);
    Scratch for_down = for_gate_up;
    reserve_gemm_memory(machine_, calls.gate_up, for_gate_up);
    reserve_gemm_memory(machine_, calls.down, for_down);
    return std::max(for_gate_up.bytes_needed(), for_down.bytes_needed());
  }

  // Only the last stage writes the output, so that may be an input.
  void run_chunk(LayerCall call, const Scratch &scratch) const {
    call = choose_experts(call, scratch);
    const Rows route_outputs = run_routes(call, spec_.meaning, scratch);
    CombineCall sum = run_own_terms(call, scratch);
    sum.input = route_outputs;
    combine(machine_, sum);
  }

  const LayerSpec &spec() const override { return spec_; }

  LayerCall choose_experts(LayerCall call, Scratch scratch) const override {
    const Intermediates chunk = lay_out(call, scratch);
    if (call.router_input.present()) {
      call.logits = chunk.logits;
      linear(machine_, {spec_.router, {}, {}, call.router_input, call.logits}, *chunk.for_linear);
    }
    if (call.logits.present()) {
      call.ids = call.ids_or(chunk.ids);
      call.weights = call.weights_or(chunk.weights);
      route(machine_, {spec_.routing, call.logits, call.ids, call.weights, call.tokens},
            *chunk.for_routing);
    }
    return call;
  }

  CombineCall run_own_terms(const LayerCall &call, Scratch scratch) const override {
    const Intermediates chunk = lay_out(call, scratch);
    if (spec_.shared_gate != nullptr) {
      weigh_shared_expert(call.input, chunk);
    }
    if (spec_.shared.present()) {
      run_shared_expert(call, chunk, scratch);
    }
    return {.input = {},
            .weights = call.weights,
            .ids = call.ids,
            .output = call.output,
            .meaning = spec_.meaning_on_all_ranks(),
            .identity_input = call.input,
            .shared = chunk.shared_outputs,
            .shared_weights = spec_.down_weighs(dtype_for(call)) ? Rows{} : chunk.shared_weights,
            .weighs = spec_.combine_weighs(dtype_for(call))};
  }

  Rows run_routes(const LayerCall &call, const ExpertIds &meaning, Scratch rest) const override {
    const Intermediates chunk = lay_out(call, rest);
    align({call.ids, meaning, chunk.routes}, rest);
    const Rows input = rounded(machine_, call.input, chunk.rounded_input);
    int first_expert = 0;
    for (const Bank &bank : routed_banks()) {
      Scratch scratch = rest;
      BankCalls calls = lay_out_bank(bank, chunk.routes, call.ids.rows, call.ids.cols,
                                     chunk.route_outputs, scratch);
      if (spec_.weighs_input) {
        calls.gate_up.route_weights = call.weights;
      } else if (spec_.down_weighs(dtype_for(call))) {
        calls.down.route_weights = call.weights;
      }
      run_bank(input, call.input_scales, bank, calls, first_expert, scratch);
      if (bank.norm.present()) {
        normalize(machine_, {bank.norm, chunk.route_outputs, call.ids, meaning, first_expert,
                             bank.up.experts});
      }
      first_expert += bank.up.experts;
    }
    return chunk.route_outputs;
  }

  void run_shared_expert(const LayerCall &call, const Intermediates &chunk, Scratch scratch) const {
    const int tokens = call.input.rows;
    std::iota(chunk.tokens.sorted_ids, chunk.tokens.sorted_ids + tokens, 0);
    *chunk.tokens.block_experts = 0;
    *chunk.tokens.padded_count = tokens;
    BankCalls calls =
        lay_out_bank(spec_.shared, chunk.tokens, tokens, 1, chunk.shared_outputs, scratch);
    if (spec_.down_weighs(dtype_for(call))) {
      calls.down.route_weights = chunk.shared_weights;
    }
    run_bank(rounded(machine_, call.input, chunk.rounded_input), call.input_scales, spec_.shared,
             calls, 0, scratch);
    if (spec_.shared.norm.present()) {
      normalize(machine_, {spec_.shared.norm, chunk.shared_outputs});
    }
  }

  void run_bank(const Rows &input, const Rows &input_scales, const Bank &bank, BankCalls calls,
                int first_expert, Scratch scratch) const {
    GemmCall &gate_up = calls.gate_up;
    if (type_of(input) == bank.input.type) {
      gate_up.input = input;
      gate_up.input_scales = input_scales;
    } else {
      quantize(machine_, {input, gate_up.input, gate_up.input_scales, bank.input.static_scale,
                          bank.input.quantization});
    }
    gemm(machine_, gate_up, scratch, first_expert);
    gemm(machine_, calls.down, scratch, first_expert);
  }

  void weigh_shared_expert(const Rows &input, const Intermediates &chunk) const {
    const Rows &weights = chunk.shared_weights;
    const Matrix gate{.data = spec_.shared_gate,
                      .dtype = spec_.dtype,
                      .experts = 1,
                      .rows = 1,
                      .cols = input.cols,
                      .expert_stride = input.cols,
                      .row_stride = input.cols};
    linear(machine_, {gate, {}, {}, input, weights}, *chunk.for_linear);
    // In the pool, for its floating-point environment.
    machine_.pool.for_each_row(weights.rows, 1, [&](int token) {
      float &weight = *weights.row<float>(token);
      weight = sigmoid(weight);
    });
  }

  const Machine &machine_;
  LayerSpec spec_;
};

} // namespace

Rows rounded(const Machine &machine, const Rows &input, const Rows &room) {
  if (input.dtype != DType::f32 || !room.present()) {
    return input;
  }
  visit_float(room.dtype, [&]<class T>(T) {
    machine.pool.for_each_row(input.rows, input.cols, [&](int row) {
      narrow_all(input.row<const float>(row), input.cols, room.row<T>(row));
    });
  });
  return room;
}

std::unique_ptr<LayerRunner> make_layer(const Machine &machine, const LayerSpec &spec) {
  return std::make_unique<Layer>(machine, spec);
}

} // namespace moekern::cpu
