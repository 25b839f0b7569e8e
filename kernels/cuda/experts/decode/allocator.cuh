// The warp of the decode kernel that gives each stage its place in the ring.
#pragma once

#include "kernels/cuda/experts/decode/shared.cuh"

namespace moekern::cuda::decode {

class Allocator {
public:
  __device__ Allocator(const Plan &plan, Shared &shared) : plan_(plan), shared_(shared) {}

  __device__ __forceinline__ void run() {
    WorkReader(shared_).for_each([&](const Work &work, int, int) {
      const int bytes = uniform(work.stage.bytes);
#pragma unroll 1
      for (const unsigned end = uniform(work.end_stage); next_.count != end;) {
        allocate(bytes);
      }
    });
  }

private:
  __device__ unsigned start_of(const StageCursor &stage) const {
    return __shfl_sync(kAllLanes, own_start_, stage.slot());
  }

  // Waits until the next stage has room.
  __device__ void allocate(int bytes) {
    if (offset_ + bytes > plan_.counts_offset()) {
      head_ += plan_.counts_offset() - offset_;
      offset_ = kFixedBytes;
    }
    if (offset_ + bytes > plan_.routing_offset) {
      shared_.weighed.wait(0);
    }
    // A slot stays free, so that a warp which skips stages cannot get a lap ahead of `full`.
    const unsigned ring = plan_.ring_bytes;
#pragma unroll 1
    for (; held_.count != next_.count &&
           (next_.count - held_.count == kStageSlots - 1 || head_ + bytes - start_of(held_) > ring);
         held_.advance()) {
      shared_.empty[held_.slot()].wait(held_.phase());
    }
    shared_.stage_offsets[next_.slot()] = offset_;
    shared_.allocated[next_.slot()].arrive_as_warp();
    own_start_ = lane_index() == next_.slot() ? head_ : own_start_;
    head_ += bytes;
    offset_ += bytes;
    next_.advance();
  }

  const Plan &plan_;
  Shared &shared_;
  StageCursor next_;
  StageCursor held_;         // the first that may not be released
  int offset_ = kFixedBytes; // of the next
  unsigned head_ = 0;        // the same, counted through all laps
  unsigned own_start_ = 0;   // likewise, of the stage in the slot of this lane's number
};

} // namespace moekern::cuda::decode
