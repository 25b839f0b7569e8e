// How the one-launch kernel for a few routes divides its work and its shared memory.
#pragma once

#include "kernels/cuda/common/divider.h"
#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/runtime/architecture.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kMostDecodeTokens = 8;  // the narrowest MMA has that many columns
constexpr int kMostDecodeRoutes = 32; // a lane each
constexpr int kSubtileRows = 8;       // a subtile: weight rows of one route that one copy loads
constexpr int kStackSubtiles = 8;     // a stack: the subtiles of one MMA
constexpr int kStageSteps = 4;        // of K, 128 bytes each
constexpr int kSubtileBytes = kSubtileRows * kStageSteps * kStepBytes;
constexpr int kDecodeStageBytes = kStackSubtiles * kSubtileBytes;
constexpr int kMostDecodeStages = 6;
constexpr int kDecodeFixedBytes = 2048; // barriers and the like

// The shared expert is a second part of each GEMM, with one "route" that serves all tokens.
constexpr int kRoutedPart = 0;
constexpr int kSharedPart = 1;
constexpr int kDecodeParts = 2;

// The activations of one GEMM, resident in shared memory as [16-byte chunk][pitch rows].
struct OperandPlan {
  int rows;
  int pitch;
  int stages;          // along K, which is padded with zeros to fill them
  int window;          // most stages that may be on their way at once
  Divider row_of_item; // an item is 8 values of a padded row
  int channels;
  int offset;        // in shared memory, like the next
  int scales_offset; // [row][step]

  constexpr int steps() const { return stages * kStageSteps; }
};

struct PartPlan {
  OperandPlan input, activations;
  int routes;
  int first_activation; // in global memory, where its rows follow each other

  // Gate/up is a list of pairs of subtiles, route by route, cut into equal shares. A pair is
  // matching rows of gate and up, or with no gate twice as many rows of up.
  int pair_rows;
  int pairs_per_route;
  Divider route_of_pair;
  int pairs_per_share;
  int first_share; // the shared expert's come first, since they need not wait for the routing

  // For down, a block takes runs of 8 channels for all routes. A run has `places` places, so that
  // the routes of one stack lie within one MMA's columns.
  int places;
  Divider run_of_place;
  int results_offset; // [place][8 channels] of 16 bits; if shared, [place][8 tokens][8 channels]

  constexpr int pairs() const { return routes * pairs_per_route; }
  constexpr int shares() const { return ceil_div(pairs(), pairs_per_share); }
  constexpr bool gated() const { return pair_rows == kSubtileRows; }
};

struct DecodePlan {
  int blocks;
  int ring_stages;
  int shared_bytes; // the fixed part, the ring, operands, their scales, results
  int shares;
  // So many are done before any block loads down's weights, which would hold up the last ones.
  int shares_before_down;
  int runs; // of each block
  Divider token_of_route;
  int part_count;
  int input_count; // 1 if the parts share their input
  PartPlan parts[kDecodeParts];

  constexpr int tokens() const { return parts[kRoutedPart].input.rows; }
  constexpr bool is_shared(int share) const { return share < parts[kRoutedPart].first_share; }
  constexpr int hidden() const { return parts[kRoutedPart].input.channels; }
};

// For the routes of bank `bank`. Empty if the batch is better served by the general kernels, or
// does not fit.
std::optional<DecodePlan> plan_decode_fused(const LayerShape &shape, int bank, int tokens,
                                            int top_k, int sms);

// Enough floats for the activations of any plan within these limits.
size_t decode_activations(const LayerShape &shape, int bank, int tokens, int top_k);

} // namespace moekern::cuda::sm90
