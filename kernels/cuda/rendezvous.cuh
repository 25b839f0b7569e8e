// A meeting of all blocks of one launch that ends however few of them are resident: blocks claim
// the jobs before it instead of owning them, so the running ones can do them all.
#pragma once

#include "kernels/cuda/plan.h"
#include "kernels/cuda/ptx.cuh"

namespace moekern::cuda {

// One thread of a block makes each of these calls, unless it says otherwise.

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

// `earlier` of the `blocks` have left. The last one leaves the counters zero for the next launch.
__device__ inline bool reset_if_last(Rendezvous &rendezvous, int earlier, int blocks) {
  const bool last = earlier == blocks - 1;
  if (last) {
    rendezvous.claimed = rendezvous.finished = rendezvous.left = 0;
  }
  return last;
}

// Each of the `blocks` calls it after its last use. The last one gets true, and sees what the
// others wrote before.
__device__ inline bool leave(Rendezvous &rendezvous, int blocks) {
  return reset_if_last(rendezvous, exchange_add(&rendezvous.left, 1), blocks);
}

// In its place, straight after await_jobs, which orders it. Nothing waits for the result until that
// goes to reset_if_last.
__device__ inline int start_leaving(Rendezvous &rendezvous) {
  return atomicAdd(&rendezvous.left, 1);
}

// Runs `job` on every one of `count` jobs that this block can claim. The whole block calls it.
template <class Job> __device__ void run_claimed_jobs(Rendezvous &rendezvous, int count, Job job) {
  __shared__ int claimed;
  for (;;) {
    if (threadIdx.x == 0) {
      claimed = claim_job(rendezvous);
    }
    __syncthreads();
    const int index = uniform(claimed);
    if (index >= count) {
      __syncthreads();
      return;
    }
    job(index);
    __syncthreads();
    if (threadIdx.x == kWarpSize) { // not the thread that claims, which need not wait for this
      finish_jobs(rendezvous, 1);
    }
  }
}

} // namespace moekern::cuda
