#include "stages.h"

#include "align_call.h"

#include <algorithm>

namespace test {
namespace {

moekern_tensor place(Frame &frame, Table &table, Role role, Padding padding = Padding::narrow) {
  return role == Role::input ? frame.in(table, padding) : frame.out(table, padding);
}

moekern_quantize_args quantize_args(const moekern_tensor &input, const PlacedActivations &output) {
  return {sizeof(moekern_quantize_args), input, output.values, output.scales, output.scale,
          output.quantization,           0};
}

} // namespace

moekern_align_args align_args(const moekern_tensor &ids, size_t experts,
                              const moekern_alignment &alignment) {
  auto args = sized<moekern_align_args>();
  args.ids = ids;
  args.experts = experts;
  args.alignment = &alignment;
  return args;
}

AlignmentTables blank_alignment(const Shape &shape, size_t block_size) {
  const Lengths least =
      shortest_lengths({Table(kI32, shape.tokens, shape.top_k), shape.experts, block_size});
  return {Table(kI32, 1, least.sorted_ids), Table(kI32, 1, least.block_experts), Table(kI32, 1, 1),
          block_size};
}

moekern_alignment place(Frame &frame, AlignmentTables &tables, Role role) {
  return {sizeof(moekern_alignment), flat(place(frame, tables.sorted_ids, role)),
          flat(place(frame, tables.block_experts, role)),
          flat(place(frame, tables.padded_count, role)), tables.block_size};
}

PlacedActivations place(Frame &frame, Activations &activations, Role role) {
  return {place(frame, activations.values, role, Padding::wide),
          place(frame, activations.scales, role), flat(frame.in(activations.scale)),
          activations.quantization};
}

moekern_gemm_args gemm_args(const moekern_matrix &matrix, const moekern_matrix *up,
                            const moekern_alignment &alignment, const PlacedActivations &input,
                            const PlacedActivations &output, size_t routes_per_row) {
  auto args = sized<moekern_gemm_args>();
  args.matrix = &matrix;
  args.up = up;
  args.alignment = &alignment;
  args.input = input.values;
  args.input_scales = input.scales;
  args.input_scale = input.scale;
  args.output = output.values;
  args.output_scales = output.scales;
  args.output_scale = output.scale;
  args.quantization = output.quantization;
  args.routes_per_row = routes_per_row;
  return args;
}

size_t scratch_bytes(const Device &device, const moekern_align_args &args) {
  size_t bytes = 0;
  call(moekern_align_scratch_size, device.handle, &args, &bytes);
  return bytes;
}

size_t scratch_bytes(const Device &device, const moekern_gemm_args &args) {
  size_t bytes = 0;
  call(moekern_gemm_scratch_size, device.handle, &args, &bytes);
  return bytes;
}

Activations quantize(const Device &device, const Table &input, const Table &scale, bool padded,
                     int quantization) {
  Activations output(kE4m3, input.rows, input.cols, scale, quantization);
  Frame frame(device, padded);
  const PlacedActivations placed = place(frame, output, Role::output);
  const moekern_quantize_args args = quantize_args(frame.in(input, Padding::wide), placed);
  call(moekern_quantize, device.handle, &args, nullptr);
  frame.finish();
  return output;
}

void gemm(const Device &device, const moekern_matrix &matrix, const moekern_matrix *up,
          const Epilogue &epilogue, const Table &ids, Activations &input, Activations &output,
          bool padded) {
  const size_t experts = matrix.values.rank == 3 ? matrix.values.shape[0] : 1;
  AlignmentTables tables = blank_alignment({ids.rows, experts, ids.cols}, 8);
  Frame frame(device, padded);
  const moekern_alignment alignment = place(frame, tables, Role::output);
  const moekern_align_args align = align_args(frame.in(ids), experts, alignment);
  moekern_gemm_args args =
      gemm_args(matrix, up, alignment, place(frame, input, Role::input),
                place(frame, output, Role::output), input.values.rows == ids.rows ? ids.cols : 1);
  const moekern_activation activation = describe(epilogue.activation.value_or(Activation{}));
  args.activation = epilogue.activation ? &activation : nullptr;
  args.route_weights = frame.in(epilogue.route_weights);
  args.weight_order = epilogue.weight_order;
  const Workspace workspace(device,
                            std::max(scratch_bytes(device, align), scratch_bytes(device, args)));
  call(moekern_align, workspace.handle, &align, nullptr);
  call(moekern_gemm, workspace.handle, &args, nullptr);
  frame.finish();
  workspace.check_guards();
}

Table combine(const Device &device, const Terms &terms, bool padded) {
  Table output(terms.input.dtype, terms.weights.rows, terms.input.cols);
  Frame frame(device, padded);
  const moekern_combine_args args{sizeof args,
                                  frame.in(terms.input, Padding::wide),
                                  frame.in(terms.weights),
                                  frame.in(terms.ids),
                                  terms.experts,
                                  frame.out(output, Padding::wide),
                                  terms.identity_experts,
                                  frame.in(terms.identity_input, Padding::wide),
                                  frame.in(terms.shared, Padding::wide),
                                  flat(frame.in(terms.shared_weights))};
  call(moekern_combine, device.handle, &args, nullptr);
  frame.finish();
  return output;
}

Pipeline::Pipeline(const Device &device, const Model &model, const Batch &batch, size_t block_size,
                   bool padded)
    : frame(device, padded), device_(device), model_(model), batch_(batch) {
  const Weights &gate = model.experts.gate;
  const Shape shape{batch.input.rows, gate.experts, model.router.top_k, gate.cols, gate.rows};
  combine = sized<moekern_combine_args>();
  if (batch.logits.present()) {
    route = route_args(frame, model.placed_router, batch.logits, kI32, routed);
    combine.ids = route.ids;
    combine.weights = route.weights;
  } else {
    routed = {batch.ids, batch.weights};
    combine.ids = frame.in(routed.ids);
    combine.weights = frame.in(routed.weights);
  }

  aligned_ = blank_alignment(shape, block_size);
  alignment = place(frame, aligned_, Role::output);
  align = align_args(combine.ids, shape.experts, alignment);

  PlacedActivations operand{frame.in(batch.input, Padding::wide), {}};
  if (gate.operand == kE4m3) {
    quantized_ = Activations(kE4m3, shape.tokens, shape.hidden);
    const PlacedActivations quantized = place(frame, quantized_, Role::output);
    quantize = quantize_args(operand.values, quantized);
    operand = quantized;
  }

  hidden_ = Activations(gate.operand, shape.routes(), shape.width);
  per_route_ = Activations(batch.input.dtype, shape.routes(), shape.hidden);
  const PlacedActivations hidden = place(frame, hidden_, Role::output);
  const PlacedActivations per_route = place(frame, per_route_, Role::output);
  gate_up = gemm_args(model.bank.gate, &model.bank.up, alignment, operand, hidden, shape.top_k);
  down = gemm_args(model.bank.down, nullptr, alignment, hidden, per_route, 0);

  output = Table(batch.input.dtype, shape.tokens, shape.hidden);
  combine.input = per_route.values;
  combine.experts = shape.experts;
  combine.output = frame.out(output, Padding::wide);

  workspace.emplace(device, std::max({scratch_bytes(device, align), scratch_bytes(device, gate_up),
                                      scratch_bytes(device, down)}));
}

void Pipeline::enqueue(void *stream) const {
  if (batch_.logits.present()) {
    call(moekern_route, device_.handle, &route, stream);
  }
  call(moekern_align, workspace->handle, &align, stream);
  if (quantized_.values.present()) {
    call(moekern_quantize, device_.handle, &quantize, stream);
  }
  call(moekern_gemm, workspace->handle, &gate_up, stream);
  call(moekern_gemm, workspace->handle, &down, stream);
  call(moekern_combine, device_.handle, &combine, stream);
}

void Pipeline::finish(void *stream) {
  frame.finish(stream);
  workspace->check_guards();
}

Verdict Pipeline::obeys_contract() const {
  const Experts &experts = model_.experts;
  const bool scaled = quantized_.values.present();
  Verdict verdict;
  if (batch_.logits.present()) {
    verdict = obeys_route(model_.router, batch_.logits, routed.ids, routed.weights);
  }
  if (verdict) {
    verdict = obeys_sort({routed.ids, experts.gate.experts, aligned_.block_size}, aligned_);
  }
  if (verdict && scaled) {
    verdict = obeys_quantize(batch_.input, quantized_);
  }
  if (verdict) {
    verdict = obeys_gemm(experts.gate, &experts.up, routed.ids,
                         scaled ? quantized_ : Activations(batch_.input), hidden_);
  }
  if (verdict) {
    verdict = obeys_gemm(experts.down, nullptr, routed.ids, hidden_, per_route_);
  }
  if (verdict) {
    verdict = obeys_combine({per_route_.values, routed.weights, routed.ids, experts.gate.experts},
                            output);
  }
  return verdict;
}

// There is a token for each column, with a 1 there.
Table read_back(const Device &device, moekern_matrix matrix, const Weights &weights) {
  const size_t tokens = weights.cols;
  Activations input(weights.operand, tokens, tokens);
  input.values = Table(weights.operand, tokens, tokens, Values(tokens * tokens));
  for (size_t token = 0; token < tokens; ++token) {
    input.values.set(token, token, 1);
  }
  if (input.scales.present()) {
    input.scales = Table(kF32, tokens, input.scales.cols, Values(tokens * input.scales.cols, 1));
  }
  matrix.bias = {};
  Table columns(activation_dtype(weights.operand), weights.experts * tokens, weights.rows);
  for (size_t expert = 0; expert < weights.experts; ++expert) {
    const Table ids(kI32, tokens, 1, Values(tokens, static_cast<double>(expert)));
    Activations output(columns.dtype, tokens, weights.rows);
    gemm(device, matrix, nullptr, {}, ids, input, output);
    for (size_t token = 0; token < tokens; ++token) {
      columns.set_raw(expert * tokens + token, output.values.raw(token));
    }
  }
  return columns;
}

} // namespace test
