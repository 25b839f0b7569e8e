// What kernels find in a workspace.
#pragma once

#include "kernels/scratch.h"

namespace moekern::cuda {

// The counts of jobs and blocks behind a barrier of all blocks; common/grid_barrier.cuh uses them.
struct GridBarrier {
  alignas(128) int claimed;
  alignas(128) int finished;
  alignas(128) int left;
};

// A workspace's own memory, zero between launches.
struct Counters {
  static constexpr int kArrivals = 4096;
  static constexpr int kShares = 256;
  static constexpr int kLogits = 16384;

  GridBarrier first, second;
  int claims[kShares];      // of the decode kernel's shares
  uint32_t logits[kLogits]; // on their way between its blocks
  int arrivals[kArrivals];  // of the portable GEMM's blocks that share a scale block
};

using ScratchCarver = BasicScratch<256>;

} // namespace moekern::cuda
