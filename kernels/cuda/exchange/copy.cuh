// Rows as bytes, in pieces that a warp moves with all its loads in flight at once.
#pragma once

#include "kernels/calls.h"
#include "kernels/cuda/common/ptx.cuh"

#include <algorithm>

namespace moekern::cuda {

constexpr int kCopyWarps = 8;
constexpr int kCopyThreads = kCopyWarps * kWarpSize;
constexpr int kCopyBlocksPerSm = 4;

// Enough for a warp to each of the `jobs`, but no more than are resident together.
constexpr int copy_blocks(int64_t jobs, int sms, int per_sm = kCopyBlocksPerSm) {
  return static_cast<int>(
      std::clamp<int64_t>(ceil_div<int64_t>(jobs, kCopyWarps), 1, int64_t{per_sm} * sms));
}

// A lane's share of one piece. Rows are whole multiples of 16 bytes, and so aligned.
template <int kLoads> struct BytePiece {
  static constexpr int kLoadBytes = kWarpSize * sizeof(uint4);
  static constexpr int kBytes = kLoads * kLoadBytes;

  uint4 values[kLoads];

  static constexpr int count_in(int row_bytes) { return ceil_div(row_bytes, kBytes); }

  __device__ static int offset(int piece, int load) {
    return piece * kBytes + load * kLoadBytes + lane_index() * static_cast<int>(sizeof(uint4));
  }

  // Gives zeros past `row_bytes`.
  __device__ void load(const std::byte *row, int piece, int row_bytes) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      values[i] = load_once_if(offset(piece, i) < row_bytes, row + offset(piece, i));
    }
  }

  __device__ void store(std::byte *row, int piece, int row_bytes) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      store_if(offset(piece, i) < row_bytes, row + offset(piece, i), values[i]);
    }
  }
};

using PayloadPiece = BytePiece<4>;

// A payload's pieces, and one job more for the rest of its record.
constexpr int jobs_per_record(int payload_bytes) {
  return PayloadPiece::count_in(payload_bytes) + 1;
}

// The lowest of `lanes`, which it takes out.
__device__ inline int take_lane(unsigned &lanes) {
  const int lane = __ffs(static_cast<int>(lanes)) - 1;
  lanes &= lanes - 1;
  return lane;
}

__device__ inline std::byte *pointer_of_lane(const std::byte *pointer, int lane) {
  return reinterpret_cast<std::byte *>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
}

} // namespace moekern::cuda
