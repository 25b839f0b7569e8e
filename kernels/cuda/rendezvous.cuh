// A meeting of all blocks of one launch that ends however few of them are resident: blocks claim
// the jobs before it instead of owning them, so the running ones can do them all.
#pragma once

#include "kernels/cuda/plan.h"
#include "kernels/cuda/ptx.cuh"

namespace moekern::cuda {

// One thread of a block makes each of these calls.

__device__ inline int claim_job(Rendezvous &rendezvous) {
  return atomicAdd(&rendezvous.claimed, 1);
}

// The block's writes must be ordered before this by a barrier.
__device__ inline void finish_jobs(Rendezvous &rendezvous, int count) {
  add_release(&rendezvous.finished, count);
}

__device__ inline void await_jobs(const Rendezvous &rendezvous, int count) {
  while (load_acquire(&rendezvous.finished) < count) {
  }
}

// Every block calls it after its last use. The last one leaves the counters zero for the next
// launch.
__device__ inline void leave(Rendezvous &rendezvous) {
  if (atomicAdd(&rendezvous.left, 1) == static_cast<int>(gridDim.x) - 1) {
    rendezvous.claimed = rendezvous.finished = rendezvous.left = 0;
  }
}

} // namespace moekern::cuda
