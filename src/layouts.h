// The fields of each size-tagged struct, so that a struct_size that cuts through one is refused.
// Structured bindings make the build fail here when the header gains a field that is not listed.
#pragma once

#include "moekern.h"

#include <array>

namespace moekern {

template <class... Fields>
std::array<const void *, sizeof...(Fields)> addresses(const Fields &...fields) {
  return {static_cast<const void *>(&fields)...};
}

#define MOEKERN_FIELDS(Struct, ...)                                                                \
  inline auto fields_of(const Struct &value) {                                                     \
    const auto &[struct_size, __VA_ARGS__] = value;                                                \
    return addresses(__VA_ARGS__);                                                                 \
  }

MOEKERN_FIELDS(moekern_matrix, values, scales, block_rows, block_cols, encoding, contents, bias,
               first_row, first_col, zero_points, global_scales, packed)
MOEKERN_FIELDS(moekern_activation, function, limit, alpha, up_offset)
MOEKERN_FIELDS(moekern_library_info, backends, cuda_version, driver_version, gpus,
               gpu_architectures)
MOEKERN_FIELDS(moekern_context_options, backend, kernels, threads, device, pdl, max_sms)
MOEKERN_FIELDS(moekern_context_info, backend, device, sm_version, workers, name, kernels)
MOEKERN_FIELDS(moekern_workspace_options, scratch, scratch_bytes)
MOEKERN_FIELDS(moekern_routing, bias, top_k, groups, top_groups, score, group_rank, renormalize,
               scale, ties, sparsemixer_epsilon, expert_scales, type_ranges, type_count,
               token_table, replica_slots, replica_counts, load)
MOEKERN_FIELDS(moekern_token_routing, keys, types, token_ids, masked_scores, replica_offset)
MOEKERN_FIELDS(moekern_bank, gate, up, down, activation, input_scale, down_input_scale,
               quantization, reserved)
MOEKERN_FIELDS(moekern_layer_options, banks, bank_count, routing, router, shared, shared_gate,
               expert_map, identity_experts, weighting, reserved, ranks)
MOEKERN_FIELDS(moekern_batch_limits, tokens, top_k, exchange)
MOEKERN_FIELDS(moekern_layer_args, input, output, logits, ids, weights, router_input, input_scales,
               token_routing, exchange)
MOEKERN_FIELDS(moekern_route_args, routing, logits, ids, weights, token_routing)
MOEKERN_FIELDS(moekern_alignment, sorted_ids, block_experts, padded_count, block_size)
MOEKERN_FIELDS(moekern_align_args, ids, experts, alignment, expert_map, map_mode, tail, counts,
               capacity)
MOEKERN_FIELDS(moekern_quantize_args, input, output, scales, scale, quantization, reserved)
MOEKERN_FIELDS(moekern_gemm_args, matrix, up, alignment, input, input_scales, output, output_scales,
               routes_per_row, activation, input_scale, output_scale, route_weights, quantization,
               reserved)
MOEKERN_FIELDS(moekern_combine_args, input, weights, ids, experts, output, identity_experts,
               identity_input, shared, shared_weights)
MOEKERN_FIELDS(moekern_exchange_options, rank, ranks, experts, top_k, hidden, capacity,
               route_capacity, payload_scales, dtype, payload, mode, counts, transport, reserved,
               timeout_ms, nccl_comm, all_to_all, user)
MOEKERN_FIELDS(moekern_dispatch_args, input, input_scales, ids, weights, received, received_scales,
               received_ids, received_weights, received_counts)
MOEKERN_FIELDS(moekern_sum_args, input, output)
MOEKERN_FIELDS(moekern_linear_args, matrix, up, activation, input, input_scale, output,
               output_scale, positions, scaled_columns, position_period, position_scale, reserved)
MOEKERN_FIELDS(moekern_repack_args, source, destination, layout, reserved)
MOEKERN_FIELDS(moekern_rebalance_args, load, groups, nodes, gpus, slot_experts, replica_slots,
               replica_counts, previous, slack, policy)

#undef MOEKERN_FIELDS

} // namespace moekern
