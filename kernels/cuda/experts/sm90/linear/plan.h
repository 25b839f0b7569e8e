// How the dense GEMM on wgmma is cut up. It adds the segments of linear/plan.h, and so has the bits
// of the kernels there.
#pragma once

#include "kernels/cuda/linear/plan.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kLinearStepValues = 64; // of each row, in a stage
constexpr int kLinearRowBytes = 128;  // that they take as 16 bits
constexpr int kMostLinearStages = 12;
constexpr int kLinearSharedBytes = 225 * 1024;
constexpr int kLinearRingAlignment = 1024;

constexpr int linear_step_bytes(DType type) { return kLinearStepValues * size_of(type); }

struct LinearVariant {
  int tokens; // 64 for each warp group
  int rows;   // of weights, gate and up together

  // The warps that widen e4m3 need registers, and make the narrowest tile no faster than the next.
  constexpr bool takes(DType type) const {
    return type != DType::e4m3 || (rows >= 64 && rows <= 128);
  }
  // The segments' sums of the widest would not fit shared memory.
  constexpr bool can_split() const { return rows <= 128; }
  // Blocks that fit the registers of an SM.
  constexpr int most_resident() const { return tokens * rows <= 64 * 64 ? 2 : 1; }
  // Weights are widened where they lie, and tokens in registers.
  constexpr int stage_bytes(DType type) const {
    return tokens * linear_step_bytes(type) + rows * kLinearRowBytes;
  }
};

inline constexpr std::array kLinearVariants = {
    LinearVariant{64, 32},  LinearVariant{64, 64},   LinearVariant{64, 128}, LinearVariant{128, 64},
    LinearVariant{128, 96}, LinearVariant{128, 128}, LinearVariant{128, 192}};

// The blocks of a cluster. At most one of these is above 1.
struct LinearCluster {
  int width = 1;  // tiles side by side, which share their tokens
  int splits = 1; // blocks of one tile, which take some segments each

  constexpr int size() const { return width * splits; }
};

struct LinearPlan {
  int variant = 0; // in kLinearVariants
  LinearCluster cluster{};
  int channels = 0; // of a whole tile
  int tokens = 0;
  int columns = 0; // of the clusters' work
  int rows = 0;
  int blocks = 0;
  int steps = 0;
  int segment_steps = 0;
  int segments = 0;
  int block_segments = 0; // of a tile, that one block takes
  int resident = 1;       // blocks that fit an SM
  int stages = 0;
  int shared_bytes = 0;

  // Block b takes works b, b + blocks, ... One that splits a tile takes only that.
  constexpr int works() const { return columns * rows * cluster.size(); }

  // Clusters go down bands of rows, so that those that run together share both operands in L2.
  constexpr linear::Tile tile(int work, const Rows &output) const {
    constexpr int kBand = 8;
    const int index = work / cluster.size();
    const int first_row = index / (kBand * columns) * kBand;
    const auto least = [](int left, int most) { return left < most ? left : most; };
    const int band_rows = least(rows - first_row, kBand);
    const int within = index % (kBand * columns);
    const int first_channel =
        (within / band_rows * cluster.width + work % cluster.width) * channels;
    const int first_token = (first_row + within % band_rows) * tokens;
    return {first_channel, least(output.cols - first_channel, channels), first_token,
            least(output.rows - first_token, tokens)};
  }
};

// None unless the operands suit, and it should take fewer than `rival_cycles`.
std::optional<LinearPlan> plan_linear(const LinearCall &call, int sms, float rival_cycles);

} // namespace moekern::cuda::sm90
