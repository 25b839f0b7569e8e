// How the strip kernel, which runs expanded weights for a few tokens, divides blocks and memory.
#pragma once

#include "kernels/cuda/plan.h"
#include "kernels/packing.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kStripMmaWarps = 12;
constexpr int kMostStripTokens = 16;
constexpr int kMostStripRoutes = 160;
constexpr int kMostVisitRoutes = 8; // the MMA's columns
constexpr int kStripFixedBytes = 10 * 1024;

// A stage has a chunk of one strip for each MMA warp.
constexpr int kChunkSteps = 4;
constexpr int kMostStripStages = 4; // more only hold up the rows and the meeting
constexpr int kChunkBoxes = kChunkSteps * packing::kStepCols / kScaleBlock; // of e4m3
constexpr int kChunkBoxBytes = packing::kStripRows * kScaleBlock;

constexpr int chunk_bytes(const Format &format) {
  return is_four_bit(format.encoding) ? packing::step_offset(format, kChunkSteps)
                                      : kChunkBoxes * kChunkBoxBytes;
}

// Of the resident rows of one pass. The odd 16 bytes spread them over the banks.
constexpr int resident_pitch(int steps) { return steps * kStepBytes + 16; }

// A pass is a list of units, visit by visit: a strip, or if gated those of gate and up.
struct UnitPlan {
  int per_visit = 0;
  Divider visit_of_unit;
};

struct StripPart {
  int first_block = 0;
  int blocks = 0;
  Divider per_block;
  UnitPlan passes[2];
};

struct StripPlan {
  int blocks = 0;
  StripPart parts[2];  // the routed experts, and the shared one, whose blocks come first
  int visit_shift = 0; // an expert with more than 2^visit_shift routes is visited again
  int mask_words = 0;  // for each expert, with a bit for each route
  int chunk_pitch = 0;
  int stages = 0;
  // In shared memory the fixed part is followed by the stages, the resident rows and the masks.
  int rows_offset = 0;
  int masks_offset = 0;
  int shared_bytes = 0;

  constexpr int visit_routes() const { return 1 << visit_shift; }
  constexpr int stage_bytes() const { return kStripMmaWarps * chunk_pitch; }
};

// What each block brings into L2 of up's weights for the first few routes, while the visits are
// listed: so many bytes, from its own number times `stride`.
struct HeadStart {
  static constexpr int kRoutes = 12;

  int bytes = 0;
  int64_t stride = 0;
};

HeadStart plan_head_start(const Matrix &up, int blocks);

struct UnitRange {
  int first;
  int end;
};

// What block `index` of a part takes.
constexpr UnitRange share_of_units(const StripPart &part, int units, int index) {
  const int each = part.per_block(units);
  const int longer = units - each * part.blocks;
  const int first = index * each + (index < longer ? index : longer);
  return {first, first + each + (index < longer ? 1 : 0)};
}

// How many of the units that are `left` the next round may take. Each scheduler has every fourth
// warp and is bound by its issue slots, so only the last round leaves them unequal, and it is never
// so small that it could not keep memory busy.
constexpr int units_in_round(int left, bool gated) {
  constexpr int kSchedulers = 4;
  const int beyond = (gated ? 2 * left : left) - kStripMmaWarps;
  const int warps = kStripMmaWarps - (beyond > 0 && beyond <= kSchedulers ? kSchedulers : 0);
  return gated ? warps / 2 : warps;
}

// `format` is that of the matrix with the largest chunks. Empty if the batch is better served by
// the general kernels, or does not fit.
std::optional<StripPlan> plan_strips(const LayerShape &shape, const Format &format, int tokens,
                                     int top_k, int sms);

} // namespace moekern::cuda::sm90
