// The layer's routing and quantising, done inside the launch of its sort. That spares the host a
// launch, and runs what only later kernels wait for beside the other two.
#pragma once

#include "kernels/cuda/formats/quantize.cuh"
#include "kernels/cuda/route/in_registers.cuh"
#include "kernels/cuda/route/shared_gate.cuh"
#include "kernels/cuda/sort/sort.h"

#include <algorithm>

namespace moekern::cuda {

inline bool has_recipe(const Prelude &prelude) {
  return prelude.route.plan.has_recipe || needs_recipes(prelude.quantize[0]) ||
         prelude.quantize[1].input.rows > 0 || prelude.shared_gate.gate != nullptr;
}

// The leading blocks route and sort; each of those after them takes pieces: of a copy to quantise,
// or tokens for the shared gate.
struct PreludeParams : Prelude {
  int tokens_per_job = 0;
  int route_jobs = 0;
  int leading_blocks = 0;

  PreludeParams(const Prelude &prelude, int sorting_blocks, int most_jobs) : Prelude(prelude) {
    constexpr int kSchedulers = 4;       // so many warps of a block route at full speed
    constexpr int kMostForOneBlock = 12; // up to here, slower warps cost less than a grid barrier
    const int tokens = route.logits.rows;
    tokens_per_job = tokens <= kMostForOneBlock
                         ? kMostForOneBlock
                         : std::max(kSchedulers, ceil_div(tokens, most_jobs));
    route_jobs = ceil_div(tokens, tokens_per_job);
    leading_blocks = std::max(sorting_blocks, route_jobs);
  }

  int blocks(int threads) const {
    const int warps = threads / kWarpSize;
    return leading_blocks + quantize_blocks(quantize[0], warps) +
           quantize_blocks(quantize[1], warps) + ceil_div(shared_gate.input.rows, warps);
  }

  __device__ bool has_pieces_here() const { return static_cast<int>(blockIdx.x) >= leading_blocks; }

  // The whole block calls it.
  template <bool kRecipes> __device__ void run_piece() const {
    const int warps = static_cast<int>(blockDim.x / kWarpSize);
    int block = static_cast<int>(blockIdx.x) - leading_blocks;
    int copy = 0;
#pragma unroll 1
    for (; kRecipes && copy < kMostSortCopies; ++copy) {
      const int blocks = quantize_blocks(quantize[copy], warps);
      if (block < blocks) {
        break;
      }
      block -= blocks;
    }
    wait_for_previous_kernel();
    if (copy < kMostSortCopies) {
      quantize_in_block<kRecipes>(quantize[copy], block);
    } else if (const int token = block * warps + warp_index(); token < shared_gate.input.rows) {
      weigh_shared_expert(shared_gate, token);
    }
  }

  // The whole block calls it.
  template <bool kRecipes> __device__ void route_job(int job) const {
    const int end = min((job + 1) * tokens_per_job, route.logits.rows);
    for (int token = job * tokens_per_job + warp_index(); token < end;
         token += static_cast<int>(blockDim.x / kWarpSize)) {
      route_in_registers<kRecipes>(route, token);
    }
  }
};

} // namespace moekern::cuda
