// How the strip kernel, which runs expanded weights for a few tokens, divides blocks and memory.
#pragma once

#include "kernels/cuda/plan.h"
#include "kernels/packing.h"

#include <optional>

namespace moekern::cuda::sm90 {

constexpr int kStripWarps = 16;
constexpr int kMostStripTokens = 32;
constexpr int kMostStripRoutes = 256;
constexpr int kMostVisitRoutes = 8; // the MMA's columns
constexpr int kStripFixedBytes = 14 * 1024;

// A warp's ring has slots for one chunk of its strip each.
constexpr int kPackedChunkSteps = 4;
constexpr int kMostChunkBytes =
    kPackedChunkSteps * (packing::kValueBytes + packing::kMostRecordBytes);
constexpr int kFewestSlots = 2;
constexpr int kMostSlots = 8;

// Of the resident rows of one pass. The odd 16 bytes spread them over the banks.
constexpr int resident_pitch(int channels) {
  return round_up(channels, kScaleBlock) * size_of(DType::bf16) + 16;
}

struct StripPlan {
  int blocks;
  int shared_blocks; // the first ones, which work for the shared expert alone
  int visit_routes;  // an expert with more is visited again
  int mask_words;    // for each expert, with a bit for each route
  // In shared memory the fixed part is followed by the rings, the resident rows and the masks.
  int rows_offset;
  int masks_offset;
  int shared_bytes;

  constexpr int ring_bytes() const { return rows_offset - kStripFixedBytes; }
};

// The most visits that one of `blocks` equal shares can touch.
int most_visits_in_share(int routes, int experts, int visit_routes, int blocks);

// Empty if the batch is better served by the general kernels, or does not fit.
std::optional<StripPlan> plan_strips(const LayerShape &shape, int tokens, int top_k, int sms);

} // namespace moekern::cuda::sm90
