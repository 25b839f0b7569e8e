// The launches of the portable GEMM, and how each cuts up its pass.
//
// A block multiplies two boxes of weight rows, which are gate and up or follow each other, by a
// tile's routes. If it cannot hold them all, it takes them in turns.
#pragma once

#include "kernels/cuda/experts/decode/plan.h"
#include "kernels/cuda/experts/job.h"
#include "kernels/formats/packing.h"

#include <algorithm>

namespace moekern::cuda::sm80 {

constexpr int kGroup = 8;       // rows or routes in one matrix of ldmatrix
constexpr int kPieceBytes = 16; // of one copy
constexpr int kStepPieces = kStepBytes / kPieceBytes;
constexpr int kStepSlices = kStepPieces / 2; // an MMA takes one

// Where piece `piece` of row `row` lies in a stage. Eight rows of one piece fill all banks.
constexpr int swizzled(int row, int piece) {
  return row * kStepBytes + (piece ^ row % kGroup) * kPieceBytes;
}

// From a piece of the first slice of 32 bytes, or with an even `slice` of the first two, to its
// like in another. Unlike `swizzled`, this leaves nothing for each slice that would hold a
// register.
constexpr uint32_t at_slice(uint32_t address, int slice) {
  return address ^ slice * 2 * kPieceBytes;
}

// Where tokens are widened, each group of routes has 16 rows.
constexpr int widened_row(int route) { return route + (route & -kGroup); }

// What a stage holds of the weights. The last four are dequantised to 16 bits in registers.
enum class WeightKind {
  bf16,     // 128 bytes of each row
  f16,      // the same
  e4m3,     // the same, and its scales follow those of the routes
  expanded, // as `packed`, for activations of e4m3
  widened,  // as `e4m3`, for activations of 16 bits
  packed,   // the values of each panel's steps, and then a record for each of those
  wide,     // each panel's steps as they lie in memory, which are lossless or packed blocks
  blocks,   // nothing: two chunks of each row follow the stages
};
inline constexpr std::array kWeightKinds = {
    WeightKind::bf16,    WeightKind::f16,    WeightKind::e4m3, WeightKind::expanded,
    WeightKind::widened, WeightKind::packed, WeightKind::wide, WeightKind::blocks};

constexpr bool has_four_bits(WeightKind kind) {
  return kind == WeightKind::packed || kind == WeightKind::expanded;
}

constexpr bool has_panels(WeightKind kind) {
  return has_four_bits(kind) || kind == WeightKind::wide || kind == WeightKind::blocks;
}

constexpr bool dequantizes(WeightKind kind) { return kind >= WeightKind::widened; }

// Whether the activations are e4m3, and so the products are promoted.
constexpr bool promotes(WeightKind kind) {
  return kind == WeightKind::e4m3 || kind == WeightKind::expanded;
}

constexpr WeightKind kind_of(const Pass &pass, bool f16) {
  switch (pass.mainloop) {
  case Mainloop::plain:
    break;
  case Mainloop::e4m3:
    return WeightKind::e4m3;
  case Mainloop::expand:
    return WeightKind::expanded;
  case Mainloop::blocks:
    return WeightKind::blocks;
  case Mainloop::dequantize:
    return is_four_bit(pass.format.layout) ? WeightKind::packed
           : is_packed(pass.format.layout) ? WeightKind::wide
                                           : WeightKind::widened;
  }
  return f16 ? WeightKind::f16 : WeightKind::bf16;
}

struct Shape {
  WeightKind kind;
  int box_rows;
  int routes;
  int row_warps;
  int route_warps;
  int stages;
  int resident; // blocks that an SM must have registers for
  int span = 1; // steps in a stage: 1, or an even number
  // For a warp that lacks the registers for a product beside each sum. It holds a step of a few
  // panels, and takes that to a few groups of routes at a time.
  bool holds_weights = false;
  // The block turns its e4m3 tokens into f16 where they land, so that not every warp has to.
  bool widens_tokens = false;

  constexpr int threads() const { return row_warps * route_warps * 32; }
  constexpr int channels(bool gated) const { return gated ? box_rows : 2 * box_rows; }
  constexpr int row_groups() const { return box_rows / row_warps / kGroup; } // MMAs down a warp
  constexpr bool scaled() const { return promotes(kind) || kind == WeightKind::widened; }
  constexpr int route_scales() const { return promotes(kind) ? routes : 0; }
  constexpr int box_scales() const { return scaled() && !has_panels(kind) ? 2 : 0; }

  // Packed weights have a slot for each step of each panel. A step of e4m3 activations takes two.
  constexpr int panel_span() const { return kind == WeightKind::expanded ? 2 * span : span; }
  constexpr int slots() const { return 2 * box_rows / packing::kPanelRows * panel_span(); }
  constexpr int records_offset() const { return slots() * packing::kValueBytes; }
  constexpr int routes_offset(int step = 0) const {
    const int slot_bytes = kind == WeightKind::wide ? packing::kLosslessStepBytes
                           : kind == WeightKind::blocks
                               ? 0
                               : packing::kValueBytes + packing::kMostRecordBytes;
    return (has_panels(kind) ? round_up(slots() * slot_bytes, kStepBytes)
                             : 2 * box_rows * kStepBytes) +
           step * routes * kStepBytes;
  }
  constexpr int scales_offset() const { return routes_offset(widens_tokens ? 2 : span); }
  constexpr int stage_bytes() const {
    return scales_offset() + round_up((route_scales() + box_scales()) * 4, kStepBytes);
  }

  constexpr int chunk_bytes() const { return 2 * box_rows * kMostGemmPitch; }
  constexpr int chunk_offset(int index) const {
    return stages * stage_bytes() + index * chunk_bytes();
  }

  // The sums take the stages' place, and after them each row's factor and bias. This many floats
  // lie between two routes' sums: the padding spreads the banks.
  constexpr int sums_stride() const { return 2 * box_rows + 4; }
  constexpr int terms_offset() const { return routes * sums_stride() * 4; }
  // A short K leaves stages unused, and so room for more blocks.
  constexpr int shared_bytes(int steps) const {
    return std::max(kind == WeightKind::blocks
                        ? chunk_offset(2)
                        : std::min(ceil_div(steps, span), stages) * stage_bytes(),
                    terms_offset() + 2 * box_rows * 8);
  }
};

enum Variant : int { kSliver, kThin, kLow, kMiddling, kLargest, kVariants };

// There are fewer of the kernels that hold a loop for each format.
constexpr bool has_variant(WeightKind kind, int variant) {
  if (kind == WeightKind::expanded) { // its largest has as few routes as a middling one
    return variant != kLow && variant != kMiddling;
  }
  if (kind == WeightKind::blocks) {
    return variant != kSliver && variant != kLow;
  }
  return variant != kLow || !dequantizes(kind) || kind == WeightKind::wide;
}

// To dequantise a weight only once, one warp takes it to all routes.
constexpr Shape dequant_shape_of(WeightKind kind, int variant) {
  const bool packed = kind == WeightKind::packed;
  switch (variant) {
  case kSliver:
    return packed ? Shape{kind, 16, 8, 2, 1, 4, 8, 4} : Shape{kind, 16, 8, 2, 1, 7, 8, 2};
  case kThin:
    return packed ? Shape{kind, 64, 16, 4, 1, 3, 4, 2} : Shape{kind, 32, 16, 4, 1, 4, 4, 2};
  case kMiddling:
    return packed ? Shape{kind, 64, 64, 4, 1, 4, 2, 1} : Shape{kind, 64, 64, 4, 1, 3, 2, 2};
  default:
    return packed ? Shape{kind, 64, 128, 4, 1, 3, 2, 1} : Shape{kind, 64, 128, 4, 1, 2, 2, 2};
  }
}

// They keep about as many bytes in flight as those of 16-bit weights.
constexpr Shape wide_shape_of(int variant) {
  constexpr WeightKind kKind = WeightKind::wide;
  switch (variant) {
  case kSliver:
    return {kKind, 16, 8, 2, 1, 6, 8, 2};
  case kThin:
    return {kKind, 32, 16, 4, 1, 5, 5};
  case kLow:
    return {kKind, 64, 32, 4, 1, 4, 3};
  case kMiddling:
    return {kKind, 64, 64, 4, 1, 4, 2};
  default:
    return {kKind, 64, 128, 4, 1, 3, 2};
  }
}

// A chunk is copied while the last is multiplied, so there may be only one more stage than it has
// steps.
constexpr Shape blocks_shape_of(int variant) {
  constexpr WeightKind kKind = WeightKind::blocks;
  return variant < kMiddling    ? Shape{kKind, 32, 16, 4, 1, 3, 4}
         : variant == kMiddling ? Shape{kKind, 64, 64, 8, 1, 3, 2}
                                : Shape{kKind, 64, 128, 4, 1, 2, 2};
}

// It holds a whole scale block of gated channels. Unless it is multiplied as it lies, one warp
// takes a weight to all routes.
constexpr Shape largest_promoting_shape(WeightKind kind, int architecture) {
  const bool widens = !multiplies_e4m3(architecture);
  if (kind == WeightKind::e4m3 && !widens) {
    return {kind, kScaleBlock, 64, 4, 2, 2, 1};
  }
  const int resident = fits_two_portable_blocks(architecture) ? 2 : 1;
  return {kind, kScaleBlock, 64, 8 / resident, 1, widens ? 2 : 3, resident, 1, true, widens};
}

// Rows and routes are the same for every architecture, so plans need not name theirs.
constexpr Shape shape_of(WeightKind kind, int variant, int architecture = kArchitecture) {
  if (promotes(kind) && variant == kLargest) {
    return largest_promoting_shape(kind, architecture);
  }
  if (kind == WeightKind::expanded) {
    return variant == kSliver ? Shape{kind, 16, 8, 2, 1, 10, 8}
                              : Shape{kind, 64, 16, 4, 1, 5, 3, 1, true};
  }
  if (kind == WeightKind::wide) {
    return wide_shape_of(variant);
  }
  if (kind == WeightKind::blocks) {
    return blocks_shape_of(variant);
  }
  if (dequantizes(kind)) {
    return dequant_shape_of(kind, variant);
  }
  switch (variant) {
  case kSliver:
    return {kind, 16, 8, 2, 1, 9, 8};
  case kThin:
    return {kind, 32, 16, 4, 1, 4, 6};
  case kLow:
    return {kind, 64, 32, 4, 1, 4, 3};
  case kMiddling:
    return {kind, 64, 64, 2, 2, 4, 2};
  default:
    return {kind, 64, 128, 2, 2, 3, 2};
  }
}

// What a bank is asked to do.
struct Load {
  int routes;  // also bounds the rows of gate/up's output
  int experts; // that share them, in any bank
  int tiles;   // the most that the routes can make
  int listed;  // the most that the list can hold, if it comes from the caller
};

Load load_of(const LayerShape &shape, const Batch &batch, int bank);

struct Plan {
  WeightKind kind = WeightKind::bf16;
  int variant = kLargest;
  int first_channel = 0; // of the first column
  int columns = 0;
  int blocks = 0;
  // A block's channels are only part of a scale block. It leaves them as f32 in scratch, counts its
  // arrival, and the last to arrive quantises them all.
  bool spills = false;
};

// Of one launch, so that its work indices fit in an int. Only a caller's alignment can have more.
constexpr int kMostTiles = 1 << 18;

constexpr int64_t kMostSpilledValues = 4 << 20;

// `channels` leaves out those before a pass's first_row.
float *carve_spill(ScratchCarver &carver, int routes, int channels);

// With `spares_sms` there is at most one block for each of the `sms`.
Plan plan_pass(const Pass &pass, WeightKind kind, const Load &load, int sms, bool spares_sms);

// More columns would not fit the registers before Hopper, and with more steps fewer panels would
// fit a stage.
constexpr decode::Room decode_room(int sms) {
  return {.sms = sms,
          .shared_bytes = kPortableSharedBytes,
          .columns = 16,
          .steps_at_once = 1,
          .expands = false};
}

// The launch for one pass of a bank.
Launch pass_launch(const LayerShape &shape, const Batch &batch, int bank, int pass);

// The decode kernel; or the sort, a launch for each pass of each bank, and combine.
void plan_experts(const LayerShape &shape, const Batch &batch, int sms, LayerPlan &plan);

} // namespace moekern::cuda::sm80
