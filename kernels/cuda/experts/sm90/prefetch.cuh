#pragma once

#include "kernels/cuda/experts/job.h"
#include "kernels/cuda/experts/sm90/ptx.cuh"

namespace moekern::cuda::sm90 {

// Runs before the wait for the previous kernel, until `enough` has passed. It keeps below the
// memory's speed, or routing and sorting would queue behind it. A whole warp calls it.
__device__ inline void prefetch_guess(const WeightGuess &guess, cuda::Barrier &enough) {
  constexpr unsigned kCyclesPerRun = 380; // some 2.5 TB/s over all SMs
  unsigned due = clock();
  for (int run = static_cast<int>(blockIdx.x); run < guess.runs && !uniform(enough.has_passed(0));
       run += static_cast<int>(gridDim.x)) {
    if (lane_index() == 0) {
      prefetch_to_l2(guess.data + run / guess.runs_per_expert * guess.expert_stride +
                         run % guess.runs_per_expert * WeightGuess::kRunBytes,
                     WeightGuess::kRunBytes);
    }
    for (due += kCyclesPerRun;
         uniform(static_cast<int>(due - static_cast<unsigned>(clock()))) > 0;) {
    }
  }
}

} // namespace moekern::cuda::sm90
