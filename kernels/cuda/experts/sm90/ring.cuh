#pragma once

#include "kernels/cuda/experts/sm90/ptx.cuh"

namespace moekern::cuda::sm90 {

// A position in a ring of stages whose size the plan chooses.
struct RingCursor {
  int slot = 0;
  int phase = 0;

  __device__ void advance(int size) {
    if (++slot == size) {
      slot = 0;
      ++phase;
    }
  }
};

} // namespace moekern::cuda::sm90
