// A grid barrier that ends however few of the launch's blocks are resident: blocks
// claim the jobs before it instead of owning them, so the running ones can do them all.
#pragma once

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/runtime/workspace.h"

namespace moekern::cuda {

// One thread of a block makes each of these calls, unless it says otherwise.

__device__ inline int claim_job(GridBarrier &grid_barrier) {
  return atomicAdd(&grid_barrier.claimed, 1);
}

// The block's writes must be ordered before this by a barrier.
__device__ inline void finish_jobs(GridBarrier &grid_barrier, int count) {
  add_release(&grid_barrier.finished, count);
}

__device__ inline void await_jobs(const GridBarrier &grid_barrier, int count) {
  while (load_acquire(&grid_barrier.finished) < count) {
  }
}

// `earlier` of the `blocks` have left. The last one leaves the counters zero for the next launch.
__device__ inline bool reset_if_last(GridBarrier &grid_barrier, int earlier, int blocks) {
  const bool last = earlier == blocks - 1;
  if (last) {
    grid_barrier.claimed = grid_barrier.finished = grid_barrier.left = 0;
  }
  return last;
}

// Each of the `blocks` calls it after its last use. The last one gets true, and sees what the
// others wrote before.
__device__ inline bool leave(GridBarrier &grid_barrier, int blocks) {
  return reset_if_last(grid_barrier, exchange_add(&grid_barrier.left, 1), blocks);
}

// In its place, straight after await_jobs, which orders it. Nothing waits for the result until that
// goes to reset_if_last.
__device__ inline int start_leaving(GridBarrier &grid_barrier) {
  return atomicAdd(&grid_barrier.left, 1);
}

// Runs `job` on every one of `count` jobs that this block can claim. The whole block calls it.
template <class Job>
__device__ void run_claimed_jobs(GridBarrier &grid_barrier, int count, Job job) {
  __shared__ int claimed;
  for (;;) {
    if (threadIdx.x == 0) {
      claimed = claim_job(grid_barrier);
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
      finish_jobs(grid_barrier, 1);
    }
  }
}

} // namespace moekern::cuda
