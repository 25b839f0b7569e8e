// Prefix sums over the experts, and the tile list that follows from them.
#pragma once

#include "kernels/cuda/plan.h"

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
  __device__ void list_tiles(const TileQueue &queue, const int *firsts, int blocks) const {
    const int tiles = tile_starts[experts];
    const int thread = static_cast<int>(blockIdx.x * kSortThreads + threadIdx.x);
    if (thread == 0) {
      *queue.tile_count = tiles;
      *queue.next_ticket = 0;
    }
    for (int tile = thread; tile < tiles; tile += blocks * kSortThreads) {
      const int expert = owner(tile_starts, tile);
      queue.tiles[tile] =
          make_tile(expert, firsts[expert], counts[expert], tile - tile_starts[expert]);
      queue.finished[tile] = 0;
    }
  }
};

} // namespace moekern::cuda
