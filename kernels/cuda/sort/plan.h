// How the large sort divides its routes among blocks.
#pragma once

#include "kernels/cuda/runtime/workspace.h"

#include <algorithm>

namespace moekern::cuda {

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
constexpr SortPlan plan_sort(int routes, int cells) {
  constexpr int kPartsPerSpan = 8;
  constexpr int kMostBlocks = kPartsPerSpan * kMostSpans;
  constexpr int kLongestLoneSpan = 8192; // counting this many costs less than a grid barrier
  routes = std::max(routes, 1);
  const int part = round_up(ceil_div(routes, kMostBlocks), kSortThreads);
  const int span = routes <= kLongestLoneSpan ? kLongestLoneSpan : kPartsPerSpan * part;
  const int padding_blocks = std::min(cells / kSortThreads, kMostBlocks);
  return {part, span, ceil_div(routes, span), std::max(ceil_div(routes, part), padding_blocks)};
}

inline int *carve_span_counts(ScratchCarver &carver, int experts) {
  return carver.take<int>(static_cast<size_t>(kMostSpans) * experts);
}

} // namespace moekern::cuda
