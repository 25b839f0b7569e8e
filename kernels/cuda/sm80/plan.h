// How the portable GEMM cuts up one pass, as a pure function of its shape and the SM count.
//
// A block multiplies two boxes of weight rows, which are gate and up or follow each other, by a
// tile's routes. If it cannot hold them all, it takes them in turns.
#pragma once

#include "kernels/cuda/gemm.h"

#include <algorithm>

namespace moekern::cuda::sm80 {

constexpr int kGroup = 8;       // rows or routes in one matrix of ldmatrix
constexpr int kPieceBytes = 16; // of one copy
constexpr int kStepPieces = kStepBytes / kPieceBytes;

// Where piece `piece` of row `row` lies in a stage. Eight rows of one piece fill all banks.
constexpr int swizzled(int row, int piece) {
  return row * kStepBytes + (piece ^ row % kGroup) * kPieceBytes;
}

struct Shape {
  int box_rows;
  int routes;
  int row_warps;
  int route_warps;
  int stages;
  int resident;        // blocks that an SM must have registers for
  bool scaled = false; // a stage ends with a scale for each route, and then for each box

  constexpr int threads() const { return row_warps * route_warps * 32; }
  constexpr int channels(bool gated) const { return gated ? box_rows : 2 * box_rows; }
  constexpr int routes_offset() const { return 2 * box_rows * kStepBytes; }
  constexpr int scales_offset() const { return routes_offset() + routes * kStepBytes; }
  constexpr int stage_bytes() const {
    return scales_offset() + (scaled ? round_up((routes + 2) * 4, kStepBytes) : 0);
  }
  // Floats between two routes' sums, which take the stages' place. The padding spreads the banks.
  constexpr int sums_stride() const { return 2 * box_rows + 4; }
  // A short K leaves stages unused, and so room for more blocks.
  constexpr int shared_bytes(int steps) const {
    return std::max(std::min(steps, stages) * stage_bytes(), routes * sums_stride() * 4);
  }
};

enum Variant : int { kSliver, kThin, kLow, kMiddling, kLargest, kVariants };

constexpr Shape shape_of(DType weights, int variant) {
  const bool scaled = weights == DType::e4m3;
  switch (variant) {
  case kSliver:
    return {16, 8, 2, 1, 9, 8, scaled};
  case kThin:
    return {32, 16, 4, 1, 4, 6, scaled};
  case kLow:
    return {64, 32, 4, 1, 4, 3, scaled};
  case kMiddling:
    return {64, 64, 2, 2, 4, 2, scaled};
  default: // with e4m3 it holds a whole scale block of gated channels
    return scaled ? Shape{kScaleBlock, 64, 4, 2, 2, 1, true} : Shape{64, 128, 2, 2, 3, 2};
  }
}

// What a bank is asked to do.
struct Load {
  int routes;  // also bounds the rows of the activated output
  int experts; // that share them, in any bank
  int tiles;   // the most that the routes can make
  int listed;  // the most that the list can hold, if it comes from the caller
};

struct Plan {
  int variant = kLargest;
  int columns = 0;
  int blocks = 0;
  // A block's channels are only part of a scale block. It leaves them as f32 in scratch, counts its
  // arrival, and the last to arrive quantises them all.
  bool spills = false;
};

// Of one launch, so that its tickets fit in an int. Only a caller's alignment can have more.
constexpr int kMostTiles = 1 << 18;

constexpr int64_t kMostSpilledValues = 4 << 20;

float *carve_spill(ScratchCarver &carver, int routes, int channels);

// With `spares_sms` there is at most one block for each of the `sms`.
Plan plan_variant(const Pass &pass, DType weights, int variant, const Load &load, int sms,
                  bool spares_sms);
Plan plan_pass(const Pass &pass, DType weights, const Load &load, int sms, bool spares_sms);

} // namespace moekern::cuda::sm80
