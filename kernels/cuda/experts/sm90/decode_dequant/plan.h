// How the dequantising decode kernel divides
// blocks and memory.
#pragma once

#include "kernels/cuda/common/divider.h"
#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/runtime/architecture.h"
#include "kernels/formats/packing.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kDequantMmaWarps = 12;
constexpr int kMostDequantTokens = 16;
constexpr int kMostDequantRoutes = 160;
constexpr int kMostVisitRoutes = 8; // the MMA's columns
constexpr int kDequantFixedBytes = 10 * 1024;

// A stage has a K tile of one panel for each MMA warp.
constexpr int kKtileSteps = 4;
constexpr int kMostDequantStages = 4; // more only hold up the rows and the grid barrier
constexpr int kKtileBoxes = kKtileSteps * packing::kStepCols / kScaleBlock; // of e4m3
constexpr int kKtileBoxBytes = packing::kPanelRows * kScaleBlock;

constexpr int ktile_bytes(const Format &format) {
  return is_packed(format.layout) ? packing::four_bit_offset(format, kKtileSteps)
                                  : kKtileBoxes * kKtileBoxBytes;
}

// Of the resident rows of one pass. The odd 16 bytes spread them over the banks.
constexpr int resident_pitch(int steps) { return steps * kStepBytes + 16; }

// A pass is a list of units, visit by visit: a panel, or if gated those of gate and up.
struct UnitPlan {
  int per_visit = 0;
  Divider visit_of_unit;
};

struct DequantPart {
  int first_block = 0;
  int blocks = 0;
  Divider per_block;
  UnitPlan passes[2];
};

struct DequantPlan {
  int blocks = 0;
  DequantPart parts[2]; // the routed experts, and the shared one, whose blocks come first
  int visit_shift = 0;  // an expert with more than 2^visit_shift routes is visited again
  int mask_words = 0;   // for each expert, with a bit for each route
  int ktile_pitch = 0;
  int stages = 0;
  // In shared memory the fixed part is followed by the stages, the resident rows and the masks.
  int rows_offset = 0;
  int masks_offset = 0;
  int shared_bytes = 0;

  constexpr int visit_routes() const { return 1 << visit_shift; }
  constexpr int stage_bytes() const { return kDequantMmaWarps * ktile_pitch; }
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
constexpr UnitRange share_of_units(const DequantPart &part, int units, int index) {
  const int each = part.per_block(units);
  const int longer = units - each * part.blocks;
  const int first = index * each + (index < longer ? index : longer);
  return {first, first + each + (index < longer ? 1 : 0)};
}

// Such a share of down is bound by its MMAs, and not by memory.
constexpr bool is_long(const UnitRange &units, int steps) {
  return (units.end - units.first) * ceil_div(steps, int{kKtileSteps}) > 10 * kDequantMmaWarps;
}

// A share's way through its units, of which each round gives one to a warp, or if gated to two.
// A scheduler has every fourth warp, so only one round leaves them unequal. The thin rounds come
// first, while memory is still too slow for full ones, and none is so thin that it would starve it.
// A long share of down has stages waiting when it starts, so its thin rounds come last.
class Rounds {
public:
  constexpr Rounds(const UnitRange &units, bool gated, bool long_down)
      : first(units.first), end_(units.end), full_(gated ? kDequantMmaWarps / 2 : kDequantMmaWarps),
        thin_last_(long_down) {
    const int left = units.end - units.first;
    const int rest = gated ? left % (kDequantMmaWarps / 2) : left % kDequantMmaWarps;
    const int layer = gated ? kSchedulers / 2 : kSchedulers;
    const int borrowed = left > full_ && rest > 0 && rest <= layer ? layer : 0;
    size = thin_last_ ? size_from_front() : left > 0 && rest == 0 ? full_ : rest + borrowed;
    next_size_ = full_ - borrowed;
  }

  constexpr bool is_over() const { return first >= end_; }
  constexpr bool is_last() const { return first + size >= end_; }
  constexpr void advance() {
    first += size;
    size = thin_last_ ? size_from_front() : next_size_;
    next_size_ = full_;
  }

  int first;
  int size = 0;

private:
  static constexpr int kSchedulers = 4;

  constexpr int size_from_front() const {
    const int left = end_ - first;
    if (left <= kDequantMmaWarps) {
      return left;
    }
    return kDequantMmaWarps - (left <= kDequantMmaWarps + kSchedulers ? kSchedulers : 0);
  }

  int end_, full_, next_size_ = 0;
  bool thin_last_;
};

// Empty if the batch is better served by
// the general kernels, or does not fit.
std::optional<DequantPlan> plan_decode_dequant(const LayerShape &shape, int tokens, int top_k,
                                               int sms);

} // namespace moekern::cuda::sm90
