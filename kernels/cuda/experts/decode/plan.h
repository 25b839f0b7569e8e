// How the decode kernel divides its work and its shared memory.
#pragma once

#include "kernels/cuda/formats/blocks.h"
#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/runtime/workspace.h"
#include "kernels/formats/packing.h"

#include <optional>

namespace moekern::cuda::decode {

constexpr int kMostTokens = 256;
constexpr int kMostRoutes = 2048;
constexpr int kMostExperts = 1024;  // 32 for each lane
constexpr int kMostUnits = 1 << 20; // of a pass; see `quotient`
constexpr int kMmaWarps = 16;
constexpr int kGroup = 8;                                    // columns of an MMA
constexpr int kMostColumns = 4 * kGroup;                     // routes of a visit
constexpr int kFixedBytes = 8 * 1024;                        // of shared memory, before the ring
constexpr int kLineBytes = packing::kPanelRows * kStepBytes; // 128 bytes of each row of a panel
constexpr int kRouterRows = 16;                              // at most, in a tile

// A bank's pass. Its unit is a panel, or if gated those of gate and up.
struct PassPlan {
  Mainloop mainloop;
  bool packed;
  bool scaled;     // its weights have scales apart from them
  bool quantizes;  // its input, which comes as f32
  bool runs_on;    // its works may: see Work
  bool is_ragged;  // see PanelChunk
  int visit_shift; // of the most routes in a visit
  int unit_shift;  // of panels in a unit
  int input_shift; // of the bytes that a row of input has in a step
  int steps;
  int fewest_steps[2]; // of a stage, with one group of columns and with more
  int units;           // of a visit
  int most_units;      // in a round
  int panel_bytes;
  int ktile_bytes; // of four steps of a panel
  int first_byte;  // where a row of weights that are not packed starts, and ends
  int end_byte;
  int chunk_bytes; // of blocks: four steps of a row, as global memory has them
  float cost;      // of a unit, in bytes

  constexpr bool quantized() const {
    return mainloop == Mainloop::e4m3 || mainloop == Mainloop::expand;
  }
  constexpr Chunks chunks() const {
    return {kLongestBlockSteps, chunk_bytes, ktile_bytes / packing::kPanelRows};
  }
  // Of the steps in a line: e4m3 that is dequantised has two.
  constexpr int line_shift() const { return mainloop == Mainloop::dequantize ? 1 : 0; }
};

using BankPlan = std::array<PassPlan, kPasses>;

constexpr int groups_for(int columns) {
  return columns <= kGroup ? 1 : columns <= 2 * kGroup ? 2 : 4;
}

// A stage holds some steps of a round. Offsets count from its start, where the weights lie: if
// packed or blocks, panel by panel; else as [line][panel], swizzled.
struct StageShape {
  int steps; // a power of two
  int panel_bytes;
  int operand_offset; // e4m3 input, as [step][column], swizzled
  int rows_offset;    // any other, row by row
  int row_pitch;
  int scales_offset; // of the weights as [panel][line]; from float 32 on, of input [step][column]
  int bytes;
};
constexpr int kInputScales = 32;

// The longest within about `wanted` bytes, or else the shortest.
constexpr StageShape shape_stage(const PassPlan &pass, int panels, int columns, int wanted) {
  const int operand_rows = pass.quantized() ? groups_for(columns) * kGroup : 0;
  const int row_bytes = pass.quantized() && !pass.quantizes ? 0 : 1 << pass.input_shift; // a step
  const int step_bytes =
      (panels * pass.ktile_bytes >> 2) + operand_rows * kStepBytes + columns * row_bytes;
  StageShape shape{.steps = columns <= kGroup ? pass.fewest_steps[0] : pass.fewest_steps[1]};
  while (shape.steps < pass.steps && 2 * shape.steps * step_bytes <= wanted) {
    shape.steps *= 2;
  }
  shape.panel_bytes = shape.steps * pass.ktile_bytes >> 2;
  const int weight_bytes = panels * shape.panel_bytes;
  shape.operand_offset = pass.quantized() ? (weight_bytes + 1023) & -1024 : weight_bytes;
  shape.rows_offset = shape.operand_offset + operand_rows * shape.steps * kStepBytes;
  shape.row_pitch = shape.steps * row_bytes + 16; // spreads the banks
  shape.scales_offset = shape.rows_offset + columns * shape.row_pitch;
  shape.bytes =
      (shape.scales_offset + (kInputScales + operand_rows * shape.steps) * 4 + 1023) & -1024;
  return shape;
}

// A tile is some rows of the router by up to 8 tokens. A warp takes a segment of its K, in chunks.
struct RouterTiles {
  int count = 0; // 0 if the kernel does not run the router
  int rows = 0;
  int row_tiles = 0;
  int segment_bytes = 0;
  int chunk_bytes = 0;
  int pitch = 0;
};

struct Plan {
  int shares = 0; // as many as blocks
  int tokens = 0;
  int top_k = 0;
  int visit_shift = 0; // as in the passes of all routed banks
  // Each route is a visit of its own, so works are planned before the experts are chosen.
  bool by_route = false;
  RouterTiles router;
  int routing_warps = 0;  // 0 if the routes are made already
  int routing_bytes = 0;  // of the ring, for each
  int routing_offset = 0; // of those, which lie at its end
  int staging_bytes = 0;  // of the ring, for each warp that multiplies by the router
  bool combines = false;
  int stage_bytes = 0; // that are wanted
  // The ring is followed by each expert's count, the routes' weights and their experts.
  int ring_bytes = 0;
  int weights_offset = 0;
  int experts_offset = 0;
  int shared_bytes = 0;
  std::array<BankPlan, kMostBanks> passes{};

  constexpr int routes() const { return tokens * top_k; }
  constexpr int counts_offset() const { return kFixedBytes + ring_bytes; }
};

// What a kernel set gives the kernel.
struct Room {
  int sms = 0;
  int shared_bytes = 0;
  int columns = kMostColumns; // the most of a visit
  int steps_at_once = 2;      // of e4m3, for one group of columns
  bool expands = true;        // it has a build for that mainloop
};

// Empty if the batch does not fit.
std::optional<Plan> plan_decode(const LayerShape &shape, const Batch &batch, const Room &room);

// Whether experts have so many routes each that a grouped GEMM is faster.
bool is_crowded(const LayerShape &shape, const Batch &batch, int sms);

// The launch, with those that must come before and after it.
void add_launches(const Plan &plan, const LayerShape &shape, const Batch &batch,
                  LayerPlan &launches);

struct Load {
  int tokens;
  int routes;
};

// Covers every batch within these sizes that the kernel takes.
Load largest_load(const LayerShape &shape, int tokens, int top_k);

} // namespace moekern::cuda::decode
