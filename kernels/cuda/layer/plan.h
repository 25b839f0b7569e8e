// Launch shapes and scratch layouts, as pure functions of the problem and the SM count.
#pragma once

#include "kernels/cuda/common/divider.h"
#include "kernels/cuda/experts/tiles.h"
#include "kernels/cuda/runtime/architecture.h"
#include "kernels/scratch.h"

namespace moekern::cuda {

// See grid_barrier.cuh.
struct GridBarrier {
  alignas(128) int claimed;
  alignas(128) int finished;
  alignas(128) int left;
};

// A workspace's own memory, zero between launches.
struct Counters {
  static constexpr int kArrivals = 4096;

  GridBarrier first, second;
  int arrivals[kArrivals]; // see sm80::Plan::spills
};

constexpr int kSortThreads = 512;
constexpr int kMostSpans = 16;

// A block places one part of the routes, and counts one span of them.
struct SortPlan {
  int part;
  int span;
  int spans;
  int blocks;
};

// `cells` is the length of the output if that has padding to write, else 0.
SortPlan plan_sort(int routes, int cells);

struct GemmPlan {
  int blocks = 0;
  bool paired = false;      // CTAs run in clusters of two that share weights
  bool evict_first = false; // weights that are read once make way in L2 for the outputs
};

// See WeightGuess.
bool guesses_weights(int routes, int experts);

// See tile_coord.
int plan_raster_group(int routes, int experts);

// `channels` is the width of the last pass, and `columns` counts the tile columns of both. Where
// `routes` are only likely, `most_routes` sizes the grid.
GemmPlan plan_gemm(Mainloop mainloop, int routes, int experts, int channels, int columns, int sms,
                   int most_routes = 0);

struct CombinePlan {
  bool loads_many; // rows at once, for latency; few leave room for more warps, for bandwidth
  bool discards;   // rows from L2 once they are read
};

CombinePlan plan_combine(int tokens, int top_k, int channels);

// Scratch stops growing here: a larger batch runs in chunks.
constexpr int kMostChunkTokens = 16384;
static_assert(tiles_for(kMostChunkTokens) <= 128, "see TileQueue::open");

// How many of the `tokens` that are left to run next.
int next_chunk(int tokens, int top_k, int experts);

using ScratchCarver = BasicScratch<256>;

int *carve_span_counts(ScratchCarver &carver, int experts);
// The queue is that of one bank, with a shared expert if that has routes.
TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts, int shared_routes = 0);

struct BankShape {
  Mainloop mainloop = Mainloop::half;
  int experts = 0;
  int width = 0;
  bool gated = true;
  int input_of = 0;      // the first bank that takes its input in the same form
  int first_channel = 0; // of the width, within its first scale block
  Quantization quantization = Quantization::groups; // of its input, if it quantises

  constexpr bool present() const { return experts > 0; }
  constexpr bool quantizes() const { return mainloop == Mainloop::e4m3; }
  constexpr int scale_blocks() const {
    return quantizes() ? ceil_div(first_channel + width, kScaleBlock) : 0;
  }
};

struct LayerShape {
  int hidden = 0;
  int experts = 0; // of all routed banks
  int router_outputs = 0;
  std::array<BankShape, kMostBanks> banks{};
};

// What comes before the experts, on any path.
struct RoutingScratch {
  Rows logits; // absent with no router
  Rows ids, weights;
  float *shared_weights;
};

RoutingScratch carve_routing(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k);

// Routed banks share their activations, since each has routes of its own.
struct BankScratch {
  Rows input, input_scales; // if the bank quantises
  Rows activations;         // a row per sorted route
  Rows activation_scales;   // a row per scale block, if it quantises
};

struct LayerScratch {
  std::array<BankScratch, kMostBanks> banks;
  Rows outputs; // of the sorted routes, then of the shared expert; rows fill whole cache lines
  int *sorted_routes, *positions, *span_counts;
  TileQueue queue;
};

LayerScratch carve_layer(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k,
                         DType half = DType::bf16);

} // namespace moekern::cuda
