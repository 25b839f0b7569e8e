// How the one-launch kernel for a few routes divides its work and its shared memory.
#pragma once

#include "kernels/cuda/plan.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kMostDecodeTokens = 8;  // the narrowest MMA has that many columns
constexpr int kMostDecodeRoutes = 32; // a lane each
constexpr int kStripRows = 8;         // a strip: weight rows of one route that one copy loads
constexpr int kStackStrips = 8;       // a stack: the strips of one MMA
constexpr int kStageSteps = 4;        // of K, 128 bytes each
constexpr int kStripBytes = kStripRows * kStageSteps * kStepBytes;
constexpr int kDecodeStageBytes = kStackStrips * kStripBytes;
constexpr int kMostDecodeStages = 6;
constexpr int kDecodeFixedBytes = 2048; // barriers and the like

// The activations of one GEMM, resident in shared memory as [16-byte chunk][pitch rows].
struct OperandPlan {
  int rows;
  int pitch;
  int stages;          // along K, which is padded with zeros to fill them
  int window;          // most stages that may be on their way at once
  Divider row_of_item; // an item is 8 values of a padded row

  constexpr int steps() const { return stages * kStageSteps; }
};

struct DecodePlan {
  int blocks;
  int ring_stages;
  OperandPlan input, activations;

  // Gate/up is a list of strips, route by route, cut into equal shares.
  int strips_per_route;
  Divider route_of_strip;
  int shares;
  int strips_per_share;
  // So many are done before any block loads down's weights, which would hold up the last ones.
  int shares_before_down;

  // For down, a block takes `runs` runs of 8 channels for all routes. A run has `places` places, so
  // that the routes of one stack lie within one MMA's columns.
  int runs;
  int places;
  Divider run_of_place;

  Divider token_of_route;
  int scales_offset; // in shared memory, which starts with the fixed part, the ring, the operand
  int results_offset;
  int shared_bytes;
};

// Empty if the batch is better served by the general kernels, or does not fit.
std::optional<DecodePlan> plan_decode(const LayerShape &shape, int tokens, int top_k, int sms);

} // namespace moekern::cuda::sm90
