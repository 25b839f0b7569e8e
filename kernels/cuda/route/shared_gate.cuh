// The weight of a gated shared expert.
#pragma once

#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/route/route.h"
#include "kernels/cuda/route/scores.cuh"

namespace moekern::cuda {

// Stores that of one token. A whole warp calls it, so the order of the sum depends on H alone.
__device__ inline void weigh_shared_expert(const SharedGateCall &call, int token) {
  const Half half = half_of(call.input.dtype);
  float sum = 0.0F;
#pragma unroll 4
  for (int channel = lane_index() * 8; channel < call.input.cols; channel += kWarpSize * 8) {
    const uint4 values =
        *reinterpret_cast<const uint4 *>(call.input.row<uint16_t>(token) + channel);
    const uint4 gate =
        *reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(call.gate) + channel);
    const auto add = [&](uint32_t pair, uint32_t weights) {
      sum = __fmaf_rn(half.low(pair), half.low(weights), sum);
      sum = __fmaf_rn(half.high(pair), half.high(weights), sum);
    };
    add(values.x, gate.x);
    add(values.y, gate.y);
    add(values.z, gate.z);
    add(values.w, gate.w);
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) {
    call.weights[token] = Scores::sigmoid(sum);
  }
}

} // namespace moekern::cuda
