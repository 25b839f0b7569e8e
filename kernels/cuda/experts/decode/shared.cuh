// Shared memory of the decode kernel, and the work that its warps all walk.
#pragma once

#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/experts/decode/decode.h"

namespace moekern::cuda::decode {

constexpr int kFirstInputLoader = kMmaWarps + 2; // after those of the weights
constexpr int kInputLoaders = 4;
constexpr int kWatcher = kFirstInputLoader + kInputLoaders - 1;
constexpr int kPlanner = kWatcher + 1;
constexpr int kAllocator = kPlanner + 1;
static_assert(kAllocator == kWarps - 1);
constexpr int kMmaThreads = kMmaWarps * kWarpSize;
constexpr int kRun = kWarpSize * 16; // bytes that a warp copies at once
constexpr int kStageSlots = 16;
constexpr int kWorkSlots = 16;
constexpr int kMostPending = 3;
// Before Hopper, ptxas uses no uniform registers after a loop that polls memory.
constexpr bool kHasUniformRegisters = kArchitecture >= kHopper;
constexpr int kMostRunningGroups = kHasUniformRegisters ? 2 : 1; // of a work that runs on
constexpr int kNoMoreWork = -1;

// What a word of activations or outputs holds until it is stored. No result has these bits: the
// GPU's NaNs are all positive.
constexpr uint32_t kBlank = 0xFFFFFFFF;

enum NamedBarrier : int {
  kAmongMmaWarps = 1,
  kAmongOthers,
  kAmongLoaders,
  kInitialized,
  kRouterLoaded,
  kFirstPairBarrier
};

// Some rounds of one visit. In each, `height` MMA warps take a panel each.
struct alignas(16) Work {
  int pass; // or kNoMoreWork
  int bank;
  int height;
  int rounds;
  int stages;      // of a round
  int first_stage; // counted through all of the block's works
  int end_stage;
  int columns;
  int expert;      // of its bank; or ~route, if that is not chosen yet
  int first_panel; // if gated, those of gate and up are counted in turn
  int pending;     // stages whose weights may be on their way when those of another are requested
  int first_warp;  // a work starts at the warp where the last one ended, so that low ones overlap
  // Its rounds, if they follow each other inside the loop along K; else 0. A narrow expert's are so
  // short that setting each up would take longer than its MMAs.
  int running_on;
  StageShape stage;
};

using StageCursor = Cursor<kStageSlots>;
using WorkCursor = Cursor<kWorkSlots>;

struct WorkSlot {
  Work work;
  uint16_t routes[kMostColumns]; // of its columns; for the shared expert, tokens
  Barrier posted;                // the planner
  Barrier retired;               // every other warp
};

struct alignas(1024) Shared {
  float4 ups[kMmaWarps / 2][kWarpSize]; // on their way to the gate's warp
  WorkSlot works[kWorkSlots];
  Barrier allocated[kStageSlots]; // the allocator
  Barrier full[kStageSlots];      // each thread that loads it, and its input loader once more
  Barrier empty[kStageSlots];     // each MMA warp
  Barrier claimed;                // the watcher, once it has set the next two
  Barrier prepared;               // the watcher, once all shares are, and it has set the two after
  Barrier chosen;                 // each MMA warp, once it has listed its routes
  Barrier weighed;                // each MMA warp, once it is done with the routes
  bool owns_its_share;
  bool records; // one block stores the routes
  int share_count;
  uint8_t shares[Counters::kShares]; // that this block owns
  int stage_offsets[kStageSlots];    // from the start of this struct
  int visits[kWarpSize];             // of each 32 experts
  WorkCursor cursors[kWarps];        // see WorkReader
  uint16_t found[kMostColumns];
  int unused[kWarpSize]; // for the atomics of lanes that have no route

  __device__ char *at(int offset) { return reinterpret_cast<char *>(this) + offset; }
  template <class T> __device__ T *array_at(int offset) {
    return reinterpret_cast<T *>(at(offset));
  }
  __device__ int *counts(const Plan &plan) { return array_at<int>(plan.counts_offset()); }
  // Of the routes, and then the shared expert's for each token.
  __device__ float *weights(const Plan &plan) { return array_at<float>(plan.weights_offset); }
  // Or kNoExpert or kIdentityExpert.
  __device__ int16_t *experts(const Plan &plan) { return array_at<int16_t>(plan.experts_offset); }

  // Loaders call it first: until the experts are chosen, the router may use the ring.
  __device__ int await_expert(const Plan &plan, const Work &work) {
    chosen.wait(0);
    const int expert = work.expert;
    return expert >= 0 ? expert : experts(plan)[~expert];
  }

  __device__ char *await_stage(Barrier (&barriers)[kStageSlots], const StageCursor &cursor) {
    barriers[cursor.slot()].wait(cursor.phase());
    return at(uniform(stage_offsets[cursor.slot()]));
  }
};
static_assert(sizeof(Shared) <= kFixedBytes);

// A warp's way through the works.
class WorkReader {
public:
  __device__ explicit WorkReader(Shared &shared) : shared_(shared) { cursor() = {}; }

  __device__ WorkSlot &slot() { return shared_.works[cursor().slot()]; }

  // Calls visit(work, bank, pass) for each in turn.
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll 1
    for (;;) {
      slot().posted.wait(cursor().phase());
      const Work &work = slot().work;
      const int pass = uniform(work.pass);
      if (pass == kNoMoreWork) {
        return;
      }
      visit(work, uniform(work.bank), pass);
      const WorkCursor done = cursor();
      shared_.works[done.slot()].retired.arrive_as_warp();
      cursor() = {done.count + 1};
    }
  }

private:
  __device__ WorkCursor &cursor() {
    if constexpr (kHasUniformRegisters) {
      return cursor_;
    } else {
      return shared_.cursors[threadIdx.x / kWarpSize];
    }
  }

  Shared &shared_;
  WorkCursor cursor_;
};

// The matrix that has panel `panel` of a pass.
__device__ inline int matrix_of(int pass, int panel) {
  return pass == kDown ? kDownMatrix : panel & 1;
}

__device__ inline int shift_of(int power_of_two) { return 31 - __clz(power_of_two); }

// Exact for a dividend below 2^21, in a fifth of a division's time.
__device__ inline int quotient(int dividend, int divisor) {
  return __float2int_rz((static_cast<float>(dividend) + 0.5F) *
                        approximate_reciprocal(static_cast<float>(divisor)));
}

__device__ inline int ceil_quotient(int dividend, int divisor) {
  return quotient(dividend + divisor - 1, divisor);
}

} // namespace moekern::cuda::decode
