// A barrier in shared memory, which any threads may arrive at and wait for.
#pragma once

#include "kernels/cuda/common/ptx.cuh"

namespace moekern::cuda {

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival for the whole warp, which calls it.
  __device__ void arrive_as_warp() {
    __syncwarp();
    asm volatile("{\n.reg .pred first;\nsetp.eq.b32 first, %1, 0;\n"
                 "@first mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(shared_address(this)),
                 "r"(lane_index())
                 : "memory");
  }
  // Arrives once this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  __device__ bool has_passed(int phase) {
    int passed;
    asm volatile("{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, done;\n}"
                 : "=r"(passed)
                 : "r"(shared_address(this)), "r"(phase & 1)
                 : "memory");
    return passed != 0;
  }
  // Waits until the barrier has completed phase number `phase`; -1 passes at once. Before Hopper,
  // whole warps call it.
  __device__ void wait(int phase) {
    if constexpr (kArchitecture >= kHopper) {
      asm volatile("{\n.reg .pred done;\nretry:\n"
                   "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                   "@!done bra retry;\n}" ::"r"(shared_address(this)),
                   "r"(phase & 1)
                   : "memory");
    } else {
      while (!has_passed(phase)) {
        __nanosleep(20); // or it would take the issue slots of those that it waits for
      }
      __syncwarp();
    }
  }
};

// A position in a ring of barriers.
template <int kSize> struct Cursor {
  unsigned count = 0;

  __device__ int slot() const { return static_cast<int>(count % kSize); }
  __device__ int phase() const { return static_cast<int>(count / kSize); }
  __device__ void advance() { ++count; }
};

} // namespace moekern::cuda
