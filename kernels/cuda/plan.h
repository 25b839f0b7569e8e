// Launch shapes and scratch layouts, as pure functions of the problem and the SM count.
#pragma once

#include "kernels/cuda/divider.h"
#include "kernels/cuda/tiles.h"
#include "kernels/scratch.h"

namespace moekern::cuda {

constexpr int kMostSharedBytes = 227 * 1024; // of one block, on Hopper

// See rendezvous.cuh.
struct Rendezvous {
  alignas(128) int claimed;
  alignas(128) int finished;
  alignas(128) int left;
};

// A workspace's own memory, zero between launches.
struct Counters {
  Rendezvous first, second;
};

// How a warp holds a token's keys: 2^lane_shift lanes for each group, `run` keys in each lane.
struct RouterPlan {
  static constexpr int kLongestRun = 16;

  int group_size = 0;
  int lane_shift = 0;
  int run = 0;

  constexpr bool in_registers() const { return run <= kLongestRun; }
};

RouterPlan plan_router(int experts, int groups);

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
  int band = 1;                 // see read_ticket
  bool paired = false;          // CTAs run in clusters of two that share weights
  bool evict_first = false;     // weights that are read once make way in L2 for the outputs
  bool guesses_weights = false; // see WeightGuess
};

// `channels` is the width of the last pass, and `columns` counts the tile columns of both.
GemmPlan plan_gemm(int routes, int experts, int channels, int columns, int sms);

struct CombinePlan {
  bool loads_many; // rows at once, for latency; few leave room for more warps, for bandwidth
  bool discards;   // rows from L2 once they are read
};

CombinePlan plan_combine(int tokens, int top_k, int channels);

// Scratch stops growing here: a larger batch runs in chunks.
constexpr int kMostChunkTokens = 16384;

// How many of the `tokens` that are left to run next.
int next_chunk(int tokens, int top_k, int experts);

using ScratchCarver = BasicScratch<256>;

int *carve_span_counts(ScratchCarver &carver, int experts);
TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts);

struct LayerShape {
  DType weights;
  int experts;
  int hidden;
  int width;
};

struct LayerScratch {
  Rows ids, weights;        // from routing
  Rows input, input_scales; // quantised; absent for bf16
  Rows activations;         // like `outputs`, a row per sorted route
  Rows activation_scales;   // a row per scale block; absent for bf16
  Rows outputs;             // rows fill whole cache lines
  int *sorted_routes, *positions, *span_counts;
  TileQueue queue;
};

LayerScratch carve_layer(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k);

} // namespace moekern::cuda
