// Shared memory and barriers of the grouped GEMM. kernel.cuh describes the roles that use
// them.
#pragma once

#include "kernels/cuda/experts/routes.cuh"
#include "kernels/cuda/experts/sm90/gemm/gemm.h"
#include "kernels/cuda/experts/sm90/types.cuh"
#include "kernels/cuda/experts/sm90/wgmma.cuh"

namespace moekern::cuda::sm90 {

constexpr int kStages = 4;
constexpr int kWorkSlots = 8; // more than a loader can get ahead of either CTA's MMAs
constexpr int kMmaWarps = 8;
constexpr int kGatherThreads = 64;
constexpr int kBoxBytes = kBoxRows * kStepBytes;
constexpr int kPieceBytes = kPieceRows * 128;
constexpr int kNoMoreWork = -1;

// A work index, resolved for this CTA.
struct alignas(16) Work {
  int pass;   // kGateUp, kDown or kNoMoreWork
  int expert; // within its bank
  int first;
  int count; // 0 if the CTA only keeps step with its partner
  int column;
  int tile;
  bool shares_weights;
  bool reads_weights_once;
  bool gated;
  uint8_t bank;
  uint8_t turn; // counts the CTA's works, modulo kStages
};

template <class Params> constexpr bool kHasRecipes = std::is_same_v<Params, GemmParams>;

template <class Params> __device__ int bank_index(const Work &work) {
  return kHasRecipes<Params> ? work.bank : 0;
}

template <class Params> __device__ const GemmBank &bank_of(const Params &params, const Work &work) {
  return params.banks[bank_index<Params>(work)];
}

struct Stage {
  char weights[2][kBoxBytes];
  char tokens[kTileRoutes * kStepBytes];
};

// Dequantised weights take less room, so a stage may hold several steps of fewer routes. It has
// both boxes of each step in turn, and the tokens at its end. Zeros fill up the last.
struct StageShape {
  int routes = kTileRoutes;
  int steps = 1;

  constexpr int step_bytes() const { return routes * kStepBytes; }
  constexpr int tokens_offset() const { return int{sizeof(Stage)} - steps * step_bytes(); }
};

constexpr int kBoxPanels = kBoxRows / packing::kPanelRows;
constexpr StageShape kLowStage{kRouteStep, 4};
constexpr StageShape kMiddlingStage{kTileRoutes / 2, 2};
constexpr StageShape kLowExpandedStage{2 * kRouteStep, 2};

constexpr bool fits(const StageShape &shape, const Format &format) {
  return shape.steps * 2 * kBoxPanels * panel_step_bytes(format) <= shape.tokens_offset();
}
static_assert(fits(kLowStage, {.layout = layouts::kInt4, .zero_points = true}));
static_assert(fits(StageShape{}, {layouts::kLossless}));
static_assert(fits(kLowExpandedStage, {.layout = layouts::kInt4ForE4m3, .zero_points = true}));

// That with the most steps which holds the routes, and any format of the layout.
constexpr StageShape dequant_stage(Layout layout, int routes) {
  constexpr StageShape kLow = kLowStage;
  constexpr StageShape kMiddling = kMiddlingStage;
  constexpr uint32_t kFitLow = layouts_where(
      [](Layout each) { return fits(kLowStage, {.layout = each, .zero_points = true}); });
  constexpr uint32_t kFitMiddling = layouts_where(
      [](Layout each) { return fits(kMiddlingStage, {.layout = each, .zero_points = true}); });
  return routes <= kLow.routes && is_among(layout, kFitLow)             ? kLow
         : routes <= kMiddling.routes && is_among(layout, kFitMiddling) ? kMiddling
                                                                        : StageShape{};
}

constexpr StageShape expand_stage(int routes) {
  return routes <= kLowExpandedStage.routes
             ? StageShape{kLowExpandedStage.routes, kLowExpandedStage.steps}
             : StageShape{};
}

// With expanded weights, the four token scales that a lane needs of 16 routes lie side by side.
constexpr unsigned scale_place(unsigned route) {
  return route / 16 * 16 + route % 8 / 2 * 4 + route % 16 / 8 * 2 + route % 2;
}

struct alignas(16) StageScales {
  float tokens[kTileRoutes];
  float weights[2];
};

struct alignas(1024) GemmShared {
  Stage stages[kStages];
  union {
    char pieces[2][2][kPieceBytes];          // two for each warp group or box: output on its way
    float activations[kPieceRows][kBoxRows]; // before they are quantised
  };
  StageScales scales[kStages];
  Work work[kWorkSlots];
  int indices[kWorkSlots];    // from the first CTA of a pair to the second
  int last_slots[kWorkSlots]; // of each work's stages, once it is stored
  Barrier full[kStages];      // the weight loader, with bytes and with scales; each gather thread
  Barrier empty[kStages];     // each MMA warp of the CTA or the pair
  Barrier index_sent[kWorkSlots]; // the second CTA's weight loader, with 4 bytes
  Barrier posted[kWorkSlots];     // the weight loader
  Barrier stored[kWorkSlots];     // each MMA warp
  Barrier retired[kWorkSlots];    // the publisher

  // The two pieces of down's output for one box and 64 routes. See borrows_stage.
  __device__ char *output_pieces(int half, int box, int last_slot) {
    return half == 0 ? pieces[box][0] : stages[last_slot].weights[box];
  }

  // Tokens of 16 bits have no scales. The weights of a work's outputs take their place.
  __device__ float *output_weights(const Work &work) { return scales[work.turn].tokens; }
};
static_assert(sizeof(GemmShared) <= kMostSharedBytes);

using StageCursor = Cursor<kStages>;
using WorkCursor = Cursor<kWorkSlots>;

__device__ inline const Work &await_work(GemmShared &shared, const WorkCursor &cursor) {
  shared.posted[cursor.slot()].wait(cursor.phase());
  return shared.work[cursor.slot()];
}

// An SM takes 2000 cycles to send a whole tile of down. With the tile's last stage to hold half of
// it, the MMAs need not wait for that. The publisher then releases the stage.
__device__ inline bool borrows_stage(const Work &work) {
  return work.pass == kDown && work.count > kPieceRows;
}

// The first weight row of box 0 or 1.
__device__ inline int box_row(const Work &work, int box) {
  return work.gated ? work.column * kBoxRows : (2 * work.column + box) * kBoxRows;
}

__device__ inline int matrix_of(const Work &work, int box) {
  return work.pass == kDown ? kDownMatrix : box;
}

} // namespace moekern::cuda::sm90
