// The GEMM's tile list for an alignment that the caller brings, and that may hold anything.
#include "kernels/arithmetic.h"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/sort/expert_ranges.cuh"
#include "kernels/cuda/sort/sort.h"
#include "moekern.h"

#include <climits>

namespace moekern::cuda {
namespace {

struct ListParams {
  Alignment alignment;
  int experts;
  int routes;
  TileQueue queue;
};

size_t shared_bytes(int experts) {
  return (2 * experts + ExpertRanges::shared_words(experts)) * sizeof(int);
}

// Finds each expert's first run of blocks. Returns whether this thread has seen a second one.
__device__ bool find_runs(const Alignment &alignment, int experts, int *firsts, int *ends) {
  bool scattered = false;
  const int64_t size = alignment.block_size;
  const int64_t cells = min(*alignment.padded_count, alignment.sorted_length);
  for (int64_t block = threadIdx.x; block * size < cells; block += kSortThreads) {
    const int64_t end = min((block + 1) * size, cells);
    const int expert = alignment.block_experts[block];
    const int next = end < cells ? alignment.block_experts[block + 1] : -1;
    if (is_expert(expert, experts)) {
      atomicMin(firsts + expert, static_cast<int>(block * size));
      if (next != expert) {
        scattered |= atomicMin(ends + expert, static_cast<int>(end)) != INT_MAX;
      }
    }
  }
  return scattered;
}

// Appends the runs that are not their expert's first, which few alignments have. A thread takes a
// run. There can be more of them than routes only if routes repeat, and the list has no room for
// those.
__device__ void list_later_runs(const ListParams &params, const int *firsts) {
  const auto &[alignment, experts, routes, queue] = params;
  __shared__ int runs;
  if (threadIdx.x == 0) {
    runs = 0;
  }
  __syncthreads();
  const int64_t size = alignment.block_size;
  const int64_t cells = min(*alignment.padded_count, alignment.sorted_length);
  for (int64_t block = threadIdx.x + 1; block * size < cells; block += kSortThreads) {
    const int expert = alignment.block_experts[block];
    const auto first = static_cast<int>(block * size);
    if (!is_expert(expert, experts) || first == firsts[expert] ||
        alignment.block_experts[block - 1] == expert) {
      continue;
    }
    int64_t after = block + 1;
    while (after * size < cells && alignment.block_experts[after] == expert) {
      ++after;
    }
    auto count = static_cast<int>(min(after * size, cells) - first);
    while (count > 0 && !is_expert(alignment.sorted_ids[first + count - 1], routes)) {
      --count;
    }
    if (count > 0 && atomicAdd(&runs, 1) < routes) {
      const int start = atomicAdd(queue.bounds + TileQueue::list_of(0) + 1, tiles_for(count));
      for (int tile = 0; tile < tiles_for(count); ++tile) {
        queue.tiles[start + tile] = make_tile(expert, first, count, tile);
        queue.finished[start + tile] = 0;
      }
    }
  }
}

__global__ void __launch_bounds__(kSortThreads, 1)
    list_tiles(const __grid_constant__ ListParams params) {
  const auto &[alignment, experts, routes, queue] = params;
  extern __shared__ int firsts[];
  allow_next_kernel();
  int *ends = firsts + experts;
  const ExpertRanges ranges(experts, ends + experts);
  const int thread = static_cast<int>(threadIdx.x);
  for (int expert = thread; expert < experts; expert += kSortThreads) {
    firsts[expert] = ends[expert] = INT_MAX;
  }
  __syncthreads();
  wait_for_previous_kernel();
  const bool scattered = __syncthreads_or(find_runs(alignment, experts, firsts, ends));

  // Padding at the end of a run is left out, so that it costs no MMAs.
  const int window = min(alignment.block_size, 2 * kTileRoutes);
  for (int expert = thread; expert < experts; expert += kSortThreads) {
    ranges.counts[expert] = max(ends[expert] - firsts[expert] - window, 0);
  }
  __syncthreads();
#pragma unroll 4
  for (int probe = thread; probe < experts * window; probe += kSortThreads) {
    const int expert = probe / window;
    const int count = ends[expert] - firsts[expert] - probe % window;
    if (count > 0) {
      const int route = alignment.sorted_ids[firsts[expert] + count - 1];
      if (route >= 0 && route < routes) {
        atomicMax(ranges.counts + expert, count);
      }
    }
  }
  __syncthreads();
  ranges.accumulate(1);
  ranges.list_tiles<false>(queue, firsts, 1);
  if (scattered) {
    list_later_runs(params, firsts);
  }
}

} // namespace

void load_list_tiles_kernel(Kernels &kernels) {
  kernels.load(list_tiles, shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_list_tiles(const Alignment &alignment, int experts, int routes, const TileQueue &queue,
                       const Stream &stream) {
  launch(list_tiles, {.threads = kSortThreads, .shared_bytes = shared_bytes(experts)}, stream,
         {alignment, experts, routes, queue});
}

} // namespace moekern::cuda
