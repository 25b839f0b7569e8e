// Prefix sums over the experts, and the tile list or the alignment that follows from them.
#pragma once

#include "kernels/cuda/experts/tiles.h"
#include "kernels/cuda/sort/plan.h"

#include <cub/block/block_scan.cuh>

namespace moekern::cuda {

// Per expert, in shared memory.
struct ExpertRanges {
  static constexpr int shared_words(int experts) { return 3 * (experts + 1); }

  int experts;
  int *counts;
  int *starts;      // of the expert's routes; one more entry holds the total
  int *tile_starts; // likewise

  __device__ ExpertRanges(int experts, int *shared)
      : experts(experts), counts(shared), starts(counts + experts + 1),
        tile_starts(starts + experts + 1) {}

  // Fills `starts` and `tile_starts` from `counts`. The whole block calls it.
  __device__ void accumulate(int block_size) const {
    using Scan = cub::BlockScan<int64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    int64_t carried = 0; // tiles in the upper half, routes in the lower
    for (int base = 0; base < experts; base += kSortThreads) {
      const int expert = base + static_cast<int>(threadIdx.x);
      const int count = expert < experts ? counts[expert] : 0;
      int64_t through;
      int64_t total;
      Scan(storage).InclusiveSum(int64_t{tiles_for(count)} << 32 | round_up(count, block_size),
                                 through, total);
      if (expert < experts) {
        starts[expert + 1] = static_cast<int>(carried + through);
        tile_starts[expert + 1] = static_cast<int>((carried + through) >> 32);
      }
      if (expert == 0) {
        starts[0] = tile_starts[0] = 0;
      }
      carried += total;
      __syncthreads();
    }
  }

  // The expert whose range in `bounds` holds `position`.
  __device__ int owner(const int *bounds, int position) const {
    int expert = 0;
    for (int step = 1 << (31 - __clz(experts)); step > 0; step /= 2) {
      if (expert + step < experts && bounds[expert + step] <= position) {
        expert += step;
      }
    }
    return expert;
  }

  // The first `blocks` blocks call it. Expert e's routes begin at firsts[e].
  template <bool kRecipes>
  __device__ void list_tiles(const TileQueue &queue, const int *firsts, int blocks) const {
    const int tiles = tile_starts[experts];
    const int thread = static_cast<int>(blockIdx.x * kSortThreads + threadIdx.x);
    queue.open<kRecipes>(thread);
    if (thread < kMostRoutedBanks) {
      queue.bounds[TileQueue::list_of(thread) + 1] = tile_starts[queue.bank_ends[thread]];
    }
    for (int tile = thread; tile < tiles; tile += blocks * kSortThreads) {
      const int expert = owner(tile_starts, tile);
      queue.tiles[tile] =
          make_tile(expert, firsts[expert], counts[expert], tile - tile_starts[expert]);
      queue.finished[tile] = 0;
    }
  }

  // Writes all of an alignment but its routes, and calls `at_route(cell, expert, rank)` for those.
  // The first `blocks` blocks call it.
  template <class AtRoute>
  __device__ void write_alignment(const Alignment &alignment, const BlockLabels &labels,
                                  int padding, int blocks, AtRoute at_route) const {
    const int padded = starts[experts];
    const int thread = static_cast<int>(blockIdx.x * kSortThreads + threadIdx.x);
    const int64_t threads = int64_t{blocks} * kSortThreads;
    const int tail = labels.of_tail(experts);
    if (thread == 0) {
      *alignment.padded_count = padded;
    }
    for (int cell = thread; cell < padded; cell += static_cast<int>(threads)) {
      const int expert = owner(starts, cell);
      if (const int rank = cell - starts[expert]; rank < counts[expert]) {
        at_route(cell, expert, rank);
      } else {
        alignment.sorted_ids[cell] = padding;
      }
      if (cell % alignment.block_size == 0) {
        alignment.block_experts[cell / alignment.block_size] = labels.of(expert);
      }
    }
    for (int64_t cell = padded + thread; cell < alignment.sorted_length; cell += threads) {
      alignment.sorted_ids[cell] = padding;
    }
    for (int64_t block = padded / alignment.block_size + thread; block < alignment.block_count;
         block += threads) {
      alignment.block_experts[block] = tail;
    }
  }
};

} // namespace moekern::cuda
