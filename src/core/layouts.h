// Generated from moekern.h by ./dev declarations. Do not edit.
// The fields of each size-tagged struct, to refuse a struct_size that cuts one.
#pragma once

#include "moekern.h"

#include <array>

namespace moekern {

// clang-format off
template <class Visit> auto visit_fields(moekern_matrix &value, const Visit &visit) {
  return visit(value.values, value.scales, value.block_rows, value.block_cols, value.encoding,
               value.contents, value.bias, value.first_row, value.first_col, value.zero_points,
               value.global_scales, value.packed, value.input_dtype, value.reserved);
}

template <class Visit> auto visit_fields(moekern_activation &value, const Visit &visit) {
  return visit(value.function, value.limit, value.alpha, value.up_offset, value.softcap,
               value.up_softcap);
}

template <class Visit> auto visit_fields(moekern_norm &value, const Visit &visit) {
  return visit(value.weights, value.epsilon, value.order);
}

template <class Visit> auto visit_fields(moekern_library_info &value, const Visit &visit) {
  return visit(value.backends, value.cuda_version, value.driver_version, value.gpus,
               value.gpu_architectures);
}

template <class Visit> auto visit_fields(moekern_context_options &value, const Visit &visit) {
  return visit(value.backend, value.kernels, value.threads, value.device, value.pdl, value.max_sms,
               value.pinning, value.reserved);
}

template <class Visit> auto visit_fields(moekern_context_info &value, const Visit &visit) {
  return visit(value.backend, value.device, value.sm_version, value.workers, value.name,
               value.kernels);
}

template <class Visit> auto visit_fields(moekern_workspace_options &value, const Visit &visit) {
  return visit(value.scratch, value.scratch_bytes);
}

template <class Visit> auto visit_fields(moekern_routing &value, const Visit &visit) {
  return visit(value.bias, value.top_k, value.groups, value.top_groups, value.score,
               value.group_rank, value.renormalize, value.scale, value.ties,
               value.sparsemixer_epsilon, value.expert_scales, value.type_ranges, value.type_count,
               value.token_table, value.replica_slots, value.replica_counts, value.load,
               value.renormalize_epsilon, value.rank_by, value.logit_scale, value.logit_softcap);
}

template <class Visit> auto visit_fields(moekern_token_routing &value, const Visit &visit) {
  return visit(value.keys, value.types, value.token_ids, value.masked_scores, value.replica_offset);
}

template <class Visit> auto visit_fields(moekern_bank &value, const Visit &visit) {
  return visit(value.gate, value.up, value.down, value.activation, value.input_scale,
               value.down_input_scale, value.quantization, value.reserved, value.norm);
}

template <class Visit> auto visit_fields(moekern_latent &value, const Visit &visit) {
  return visit(value.input, value.output, value.input_norm, value.output_norm);
}

template <class Visit> auto visit_fields(moekern_layer_options &value, const Visit &visit) {
  return visit(value.banks, value.bank_count, value.routing, value.router, value.shared,
               value.shared_gate, value.expert_map, value.identity_experts, value.weighting,
               value.reserved, value.ranks, value.latent);
}

template <class Visit> auto visit_fields(moekern_batch_limits &value, const Visit &visit) {
  return visit(value.tokens, value.top_k, value.exchange);
}

template <class Visit> auto visit_fields(moekern_layer_args &value, const Visit &visit) {
  return visit(value.input, value.output, value.logits, value.ids, value.weights,
               value.router_input, value.input_scales, value.token_routing, value.exchange,
               value.chosen_ids, value.chosen_weights);
}

template <class Visit> auto visit_fields(moekern_plan &value, const Visit &visit) {
  return visit(value.kernels);
}

template <class Visit> auto visit_fields(moekern_route_args &value, const Visit &visit) {
  return visit(value.routing, value.logits, value.ids, value.weights, value.token_routing);
}

template <class Visit> auto visit_fields(moekern_alignment &value, const Visit &visit) {
  return visit(value.sorted_ids, value.block_experts, value.padded_count, value.block_size);
}

template <class Visit> auto visit_fields(moekern_align_args &value, const Visit &visit) {
  return visit(value.ids, value.experts, value.alignment, value.expert_map, value.map_mode,
               value.tail, value.counts, value.capacity);
}

template <class Visit> auto visit_fields(moekern_quantize_args &value, const Visit &visit) {
  return visit(value.input, value.output, value.scales, value.scale, value.quantization,
               value.reserved);
}

template <class Visit> auto visit_fields(moekern_gemm_args &value, const Visit &visit) {
  return visit(value.matrix, value.up, value.alignment, value.input, value.input_scales,
               value.output, value.output_scales, value.routes_per_row, value.activation,
               value.input_scale, value.output_scale, value.route_weights, value.quantization,
               value.weight_order);
}

template <class Visit> auto visit_fields(moekern_combine_args &value, const Visit &visit) {
  return visit(value.input, value.weights, value.ids, value.experts, value.output,
               value.identity_experts, value.identity_input, value.shared, value.shared_weights);
}

template <class Visit> auto visit_fields(moekern_transfer &value, const Visit &visit) {
  return visit(value.ranks, value.send, value.send_offsets, value.send_bytes, value.receive,
               value.receive_offsets, value.receive_bytes, value.timeout_ms, value.stream);
}

template <class Visit> auto visit_fields(moekern_exchange_options &value, const Visit &visit) {
  return visit(value.rank, value.ranks, value.experts, value.top_k, value.hidden, value.capacity,
               value.route_capacity, value.payload_scales, value.dtype, value.payload, value.mode,
               value.counts, value.transport, value.reserved, value.timeout_ms, value.nccl_comm,
               value.all_to_all, value.user);
}

template <class Visit> auto visit_fields(moekern_dispatch_args &value, const Visit &visit) {
  return visit(value.input, value.input_scales, value.ids, value.weights, value.received,
               value.received_scales, value.received_ids, value.received_weights,
               value.received_counts);
}

template <class Visit> auto visit_fields(moekern_sum_args &value, const Visit &visit) {
  return visit(value.input, value.output);
}

template <class Visit> auto visit_fields(moekern_linear_args &value, const Visit &visit) {
  return visit(value.matrix, value.up, value.activation, value.input, value.input_scale,
               value.output, value.output_scale, value.positions, value.scaled_columns,
               value.position_period, value.position_scale, value.reserved);
}

template <class Visit> auto visit_fields(moekern_repack_args &value, const Visit &visit) {
  return visit(value.source, value.destination, value.layout, value.reserved);
}

template <class Visit> auto visit_fields(moekern_rebalance_args &value, const Visit &visit) {
  return visit(value.load, value.groups, value.nodes, value.gpus, value.slot_experts,
               value.replica_slots, value.replica_counts, value.previous, value.slack,
               value.policy);
}

// The addresses of all but struct_size.
template <class Struct> auto fields_of(Struct &value) {
  return visit_fields(value, [](const auto &...fields) {
    return std::array{static_cast<const void *>(&fields)...};
  });
}
// clang-format on

} // namespace moekern
