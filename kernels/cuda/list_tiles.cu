// The GEMM's tile list for an alignment that the caller brings, and that may hold anything.
#include "kernels/arithmetic.h"
#include "kernels/cuda/expert_ranges.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/stages.h"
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

// Finds each expert's first run of blocks. Such runs cannot overlap, which bounds the tiles.
__device__ void find_runs(const Alignment &alignment, int experts, int *firsts, int *ends) {
  const int64_t size = alignment.block_size;
  const int64_t cells = min(*alignment.padded_count, alignment.sorted_length);
  for (int64_t block = threadIdx.x; block * size < cells; block += kSortThreads) {
    const int64_t end = min((block + 1) * size, cells);
    const int expert = alignment.block_experts[block];
    const int next = end < cells ? alignment.block_experts[block + 1] : -1;
    if (is_expert(expert, experts)) {
      atomicMin(firsts + expert, static_cast<int>(block * size));
      if (next != expert) {
        atomicMin(ends + expert, static_cast<int>(end));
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
  find_runs(alignment, experts, firsts, ends);
  __syncthreads();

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
