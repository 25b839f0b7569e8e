// The fields of each size-tagged struct, so that a struct_size that cuts through one is refused.
// Structured bindings make the build fail here when the header gains a field that is not listed.
#pragma once

#include "moekern.h"

#include <array>

namespace moekern {

#define MOEKERN_FIELDS(name, ...)                                                                  \
  template <class Visit> auto visit_fields(moekern_##name &value, const Visit &visit) {            \
    auto &[struct_size, __VA_ARGS__] = value;                                                      \
    return visit(__VA_ARGS__);                                                                     \
  }

MOEKERN_FIELDS(matrix, values, scales, block_rows, block_cols, encoding, contents, bias, first_row,
               first_col, zero_points, global_scales, packed)
MOEKERN_FIELDS(activation, function, limit, alpha, up_offset)
MOEKERN_FIELDS(library_info, backends, cuda_version, driver_version, gpus, gpu_architectures)
MOEKERN_FIELDS(context_options, backend, kernels, threads, device, pdl, max_sms)
MOEKERN_FIELDS(context_info, backend, device, sm_version, workers, name, kernels)
MOEKERN_FIELDS(workspace_options, scratch, scratch_bytes)
MOEKERN_FIELDS(routing, bias, top_k, groups, top_groups, score, group_rank, renormalize, scale,
               ties, sparsemixer_epsilon, expert_scales, type_ranges, type_count, token_table,
               replica_slots, replica_counts, load)
MOEKERN_FIELDS(token_routing, keys, types, token_ids, masked_scores, replica_offset)
MOEKERN_FIELDS(bank, gate, up, down, activation, input_scale, down_input_scale, quantization,
               reserved)
MOEKERN_FIELDS(layer_options, banks, bank_count, routing, router, shared, shared_gate, expert_map,
               identity_experts, weighting, reserved, ranks)
MOEKERN_FIELDS(batch_limits, tokens, top_k, exchange)
MOEKERN_FIELDS(layer_args, input, output, logits, ids, weights, router_input, input_scales,
               token_routing, exchange)
MOEKERN_FIELDS(route_args, routing, logits, ids, weights, token_routing)
MOEKERN_FIELDS(alignment, sorted_ids, block_experts, padded_count, block_size)
MOEKERN_FIELDS(align_args, ids, experts, alignment, expert_map, map_mode, tail, counts, capacity)
MOEKERN_FIELDS(quantize_args, input, output, scales, scale, quantization, reserved)
MOEKERN_FIELDS(gemm_args, matrix, up, alignment, input, input_scales, output, output_scales,
               routes_per_row, activation, input_scale, output_scale, route_weights, quantization,
               weight_order)
MOEKERN_FIELDS(combine_args, input, weights, ids, experts, output, identity_experts, identity_input,
               shared, shared_weights)
MOEKERN_FIELDS(exchange_options, rank, ranks, experts, top_k, hidden, capacity, route_capacity,
               payload_scales, dtype, payload, mode, counts, transport, reserved, timeout_ms,
               nccl_comm, all_to_all, user)
MOEKERN_FIELDS(dispatch_args, input, input_scales, ids, weights, received, received_scales,
               received_ids, received_weights, received_counts)
MOEKERN_FIELDS(sum_args, input, output)
MOEKERN_FIELDS(linear_args, matrix, up, activation, input, input_scale, output, output_scale,
               positions, scaled_columns, position_period, position_scale, reserved)
MOEKERN_FIELDS(repack_args, source, destination, layout, reserved)
MOEKERN_FIELDS(rebalance_args, load, groups, nodes, gpus, slot_experts, replica_slots,
               replica_counts, previous, slack, policy)

#undef MOEKERN_FIELDS

// The addresses of all but struct_size.
template <class Struct> auto fields_of(Struct &value) {
  return visit_fields(value, [](const auto &...fields) {
    return std::array{static_cast<const void *>(&fields)...};
  });
}

} // namespace moekern
