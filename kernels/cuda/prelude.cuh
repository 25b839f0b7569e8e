// The layer's routing and quantising, done inside the launch of its sort. That spares the host a
// launch, and runs quantising, which only the GEMM waits for, beside the other two.
#pragma once

#include "kernels/cuda/quantize.cuh"
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/stages.h"

#include <algorithm>

namespace moekern::cuda {

// The leading blocks route and sort; those after them quantise.
struct PreludeParams : Prelude {
  int tokens_per_job = 0;
  int route_jobs = 0;
  int leading_blocks = 0;

  PreludeParams(const Prelude &prelude, int sorting_blocks, int most_jobs) : Prelude(prelude) {
    constexpr int kSchedulers = 4;       // so many warps of a block route at full speed
    constexpr int kMostForOneBlock = 12; // up to here, slower warps cost less than a meeting
    const int tokens = route.logits.rows;
    tokens_per_job = tokens <= kMostForOneBlock
                         ? kMostForOneBlock
                         : std::max(kSchedulers, ceil_div(tokens, most_jobs));
    route_jobs = ceil_div(tokens, tokens_per_job);
    leading_blocks = std::max(sorting_blocks, route_jobs);
  }

  int blocks(int threads) const {
    return leading_blocks + ceil_div(quantize_pieces(quantize), threads / kWarpSize);
  }

  __device__ bool quantizes_here() const { return static_cast<int>(blockIdx.x) >= leading_blocks; }

  __device__ void quantize_here() const {
    wait_for_previous_kernel();
    quantize_piece(quantize,
                   (blockIdx.x - leading_blocks) * (blockDim.x / kWarpSize) + warp_index());
  }

  // The whole block calls it.
  __device__ void route_job(int job) const {
    const int end = min((job + 1) * tokens_per_job, route.logits.rows);
    for (int token = job * tokens_per_job + warp_index(); token < end;
         token += static_cast<int>(blockDim.x / kWarpSize)) {
      route_in_registers(route, router, token);
    }
  }
};

} // namespace moekern::cuda
