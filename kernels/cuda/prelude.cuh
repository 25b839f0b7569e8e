// The layer's routing and quantising, done inside the launch of its sort. That spares the host a
// launch, and runs what only later kernels wait for beside the other two.
#pragma once

#include "kernels/cuda/quantize.cuh"
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/shared_gate.cuh"

#include <algorithm>

namespace moekern::cuda {

// The leading blocks route and sort; each warp of those after them takes a piece: of a copy to
// quantise, or a token for the shared gate.
struct PreludeParams : Prelude {
  int tokens_per_job = 0;
  int route_jobs = 0;
  int leading_blocks = 0;
  unsigned copy_pieces[kMostCopies] = {};

  PreludeParams(const Prelude &prelude, int sorting_blocks, int most_jobs) : Prelude(prelude) {
    constexpr int kSchedulers = 4;       // so many warps of a block route at full speed
    constexpr int kMostForOneBlock = 12; // up to here, slower warps cost less than a meeting
    const int tokens = route.logits.rows;
    tokens_per_job = tokens <= kMostForOneBlock
                         ? kMostForOneBlock
                         : std::max(kSchedulers, ceil_div(tokens, most_jobs));
    route_jobs = ceil_div(tokens, tokens_per_job);
    leading_blocks = std::max(sorting_blocks, route_jobs);
    std::transform(std::begin(quantize), std::end(quantize), copy_pieces, quantize_pieces);
  }

  bool has_recipe() const {
    return route.plan.has_recipe || quantize[0].scale != nullptr || copy_pieces[1] > 0 ||
           shared_gate.gate != nullptr;
  }

  int blocks(int threads) const {
    const int pieces = static_cast<int>(copy_pieces[0] + copy_pieces[1]) + shared_gate.input.rows;
    return leading_blocks + ceil_div(pieces, threads / kWarpSize);
  }

  __device__ bool has_pieces_here() const { return static_cast<int>(blockIdx.x) >= leading_blocks; }

  template <bool kRecipes> __device__ void run_piece() const {
    const unsigned piece = (blockIdx.x - leading_blocks) * (blockDim.x / kWarpSize) + warp_index();
    wait_for_previous_kernel();
    if (!kRecipes || piece < copy_pieces[0]) {
      quantize_piece<kRecipes>(quantize[0], piece);
    } else if (const int token = static_cast<int>(piece - copy_pieces[0] - copy_pieces[1]);
               token < 0) {
      quantize_piece<kRecipes>(quantize[1], piece - copy_pieces[0]);
    } else if (token < shared_gate.input.rows) {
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
