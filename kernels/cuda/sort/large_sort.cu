// A stable counting sort of routes by expert, and the GEMM's tile list, after the prelude if any.
//
// Each block places one part of the routes. To know where, it needs every expert's count before and
// after its part: it counts its own span of parts itself, and takes other spans from the blocks
// that claimed them. A middling batch is one span, and so needs no traffic between blocks.
#include "kernels/cuda/sort/expert_ranges.cuh"
#include "kernels/cuda/sort/sorting.cuh"
#include "moekern.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = kSortThreads / kWarpSize;
static_assert(kWarps == sizeof(uint4), "an expert's counts by warp are read as one vector");

struct SortParams : SortJob {
  SortPlan plan;
  PreludeParams prelude;
};

template <bool kRecipes, class Id>
__device__ void count_ids(const SortParams &params, int span, int split, int *before, int *after) {
  constexpr int kInFlight = 8;
  const int end = min((span + 1) * params.plan.span, params.routes);
  const bool dense =
      params.ids.stride == params.ids.cols && (!kRecipes || params.meaning.map == nullptr);
  for (int base = span * params.plan.span + thread_index(); base < end;
       base += kInFlight * kSortThreads) {
    Id ids[kInFlight];
    if (dense) {
      const Id *from = params.ids.row<Id>(0) + base;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        ids[i] = i * kSortThreads < end - base ? from[i * kSortThreads] : -1;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        ids[i] = params.expert_of<kRecipes>(base + i * kSortThreads, end);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (is_expert(ids[i], params.meaning.experts)) {
        atomicAdd((base + i * kSortThreads < split ? before : after) + ids[i], 1);
      }
    }
  }
}

// Adds the routes of `span` below `split` to `before`, and the others to `after`.
template <bool kRecipes>
__device__ void count_span(const SortParams &params, int span, int split, int *before, int *after) {
  if (params.ids.dtype == DType::i64) {
    count_ids<kRecipes, int64_t>(params, span, split, before, after);
  } else {
    count_ids<kRecipes, int32_t>(params, span, split, before, after);
  }
}

// Counts for all blocks the spans that this one can claim. `counts` is zero before and after.
template <bool kRecipes> __device__ void publish_spans(const SortParams &params, int *counts) {
  run_claimed_jobs(params.memory.counters->second, params.plan.spans, [&](int span) {
    count_span<kRecipes>(params, span, 0, counts, counts);
    __syncthreads();
    for (int expert = thread_index(); expert < params.meaning.experts; expert += kSortThreads) {
      params.memory.span_counts[span * params.meaning.experts + expert] = counts[expert];
      counts[expert] = 0;
    }
  });
}

__device__ void add_other_spans(const SortParams &params, int own_span, int *before, int *after) {
  if (threadIdx.x == 0) {
    await_jobs(params.memory.counters->second, params.plan.spans);
  }
  __syncthreads();
  for (int expert = thread_index(); expert < params.meaning.experts; expert += kSortThreads) {
    int earlier = 0;
    int later = 0;
#pragma unroll
    for (int span = 0; span < kMostSpans; ++span) {
      const int count = span < params.plan.spans
                            ? params.memory.span_counts[span * params.meaning.experts + expert]
                            : 0;
      earlier += span < own_span ? count : 0;
      later += span > own_span ? count : 0;
    }
    atomicAdd(before + expert, earlier);
    atomicAdd(after + expert, later);
  }
}

// Places the routes from `first` to `end`, a route per thread at a time.
template <bool kRecipes>
__device__ void place_part(const SortParams &params, int first, int end, int expert,
                           const int *starts, int *placed, uint4 *by_warp) {
  const int warp = warp_index();
  for (int base = first; base < end; base += kSortThreads) {
    const int route = base + thread_index();
    const int next_expert = params.expert_of<kRecipes>(route + kSortThreads, end);
    const unsigned same = lanes_with(expert, params.meaning.experts);
    const bool leads = expert >= 0 && (same & lanes_below()) == 0;
    if (leads) {
      reinterpret_cast<uint8_t *>(by_warp + expert)[warp] = __popc(same);
    }
    __syncthreads();
    int position = expert;
    if (expert >= 0) {
      position = starts[expert] + placed[expert] + sum_bytes(by_warp[expert], warp) +
                 __popc(same & lanes_below());
      params.alignment.sorted_ids[position] = route;
    }
    if (params.lists_tiles() && route < end) {
      params.sorted.positions[route] = position;
    }
    if (base + kSortThreads < end) {
      __syncthreads();
      if (leads) {
        atomicAdd(placed + expert, __popc(same));
        reinterpret_cast<uint8_t *>(by_warp + expert)[warp] = 0;
      }
      __syncwarp();
    }
    expert = next_expert;
  }
}

// Where shared memory is short, the counts by warp take the place of what is spent by then.
size_t sort_shared_bytes(int experts, const Kernels &kernels) {
  const int range_words =
      is_roomy(kernels.architecture()) ? ExpertRanges::shared_words(experts) : experts + 1;
  return experts * (sizeof(uint4) + sizeof(int)) + range_words * sizeof(int);
}

__device__ ExpertRanges lay_out_ranges(int experts, uint4 *by_warp, int *rest) {
  ExpertRanges ranges(experts, rest);
  if constexpr (!is_roomy(kArchitecture)) {
    ranges.starts = rest;
    ranges.counts = reinterpret_cast<int *>(by_warp);
    ranges.tile_starts = ranges.counts + experts;
  }
  return ranges;
}

__device__ void reclaim_counts_by_warp(int experts, uint4 *by_warp) {
  if constexpr (!is_roomy(kArchitecture)) {
    __syncthreads();
    for (int expert = thread_index(); expert < experts; expert += kSortThreads) {
      by_warp[expert] = {};
    }
    __syncthreads();
  }
}

// Returns whether this block goes on to sort, and then only once every token is routed.
template <bool kRecipes> __device__ bool route_first(const SortParams &params) {
  const PreludeParams &prelude = params.prelude;
  GridBarrier &routed = params.memory.counters->first;
  const bool sorts = static_cast<int>(blockIdx.x) < params.plan.blocks;
  run_claimed_jobs(routed, prelude.route_jobs, [&](int job) { prelude.route_job<kRecipes>(job); });
  if (sorts && threadIdx.x == 0) {
    await_jobs(routed, prelude.route_jobs);
  }
  __syncthreads();
  return sorts;
}

__device__ void leave_all(const SortParams &params, bool sorted) {
  if (threadIdx.x == 0 && params.prelude.route_jobs > 0) {
    leave(params.memory.counters->first, params.prelude.leading_blocks);
  } else if (threadIdx.x == kWarpSize && sorted && params.plan.spans > 1) {
    leave(params.memory.counters->second, params.plan.blocks);
  }
}

template <bool kRecipes>
__global__ void __launch_bounds__(kSortThreads, 2)
    sort_routes(const __grid_constant__ SortParams params) {
  extern __shared__ uint4 by_warp[]; // per expert, a byte per warp
  params.begin<kRecipes>();
  if (params.prelude.has_pieces_here()) {
    params.prelude.run_piece<kRecipes>();
    return;
  }
  int *before = reinterpret_cast<int *>(by_warp + params.meaning.experts);
  const ExpertRanges ranges =
      lay_out_ranges(params.meaning.experts, by_warp, before + params.meaning.experts);
  for (int expert = thread_index(); expert < params.meaning.experts; expert += kSortThreads) {
    if constexpr (is_roomy(kArchitecture)) {
      by_warp[expert] = {};
    }
    before[expert] = ranges.counts[expert] = 0;
  }
  // Blocks past the last part only help with padding.
  const int first = min(static_cast<int>(blockIdx.x) * params.plan.part, params.routes);
  const int span = first / params.plan.span;
  warm_up<kSortThreads>(params);
  __syncthreads();
  params.await_ids<kRecipes>();
  if (params.prelude.route_jobs > 0 && !route_first<kRecipes>(params)) {
    leave_all(params, false);
    return;
  }

  // Held through the routing, this would spill.
  const int end = min(opaque(first) + params.plan.part, params.routes);
  const int first_expert = params.expert_of<kRecipes>(first + thread_index(), end);
  if (params.plan.spans > 1) {
    publish_spans<kRecipes>(params, before);
    count_span<kRecipes>(params, span, first, before, ranges.counts);
    add_other_spans(params, span, before, ranges.counts);
  } else {
    count_span<kRecipes>(params, 0, first, before, ranges.counts);
  }
  __syncthreads();
  for (int expert = thread_index(); expert < params.meaning.experts; expert += kSortThreads) {
    ranges.counts[expert] += before[expert];
  }
  ranges.accumulate(params.alignment.block_size);

  if (params.lists_tiles()) {
    ranges.list_tiles<kRecipes>(params.sorted.queue, ranges.starts, params.plan.blocks);
  } else {
    ranges.write_alignment(params.alignment, params.block_labels<kRecipes>(), params.routes,
                           params.plan.blocks, [](int, int, int) {});
  }
  reclaim_counts_by_warp(params.meaning.experts, by_warp);
  place_part<kRecipes>(params, first, end, first_expert, ranges.starts, before, by_warp);
  leave_all(params, true);
}

void sort(const Prelude &prelude, const AlignCall &call, const SortedRoutes &sorted,
          const SortMemory &memory, const Stream &stream) {
  const SortJob job{.ids = call.ids,
                    .token_of = Divider(std::max(call.ids.cols, 1)),
                    .meaning = call.meaning,
                    .routes = call.ids.rows * call.ids.cols,
                    .alignment = call.alignment,
                    .labels = call.labels,
                    .sorted = sorted,
                    .memory = memory};
  if (launch_small_sort(prelude, job, stream)) {
    return;
  }
  constexpr int kMostRouteJobs = 256; // two blocks fit on an SM
  const SortPlan plan = plan_sort(job.routes, job.alignment.sorted_length);
  const SortParams params{job, plan, PreludeParams(prelude, plan.blocks, kMostRouteJobs)};
  launch(job.has_recipe() || has_recipe(prelude) ? sort_routes<true> : sort_routes<false>,
         {.blocks = params.prelude.blocks(kSortThreads),
          .threads = kSortThreads,
          .shared_bytes = sort_shared_bytes(job.meaning.experts, stream.kernels)},
         stream, params);
}

} // namespace

void load_align_kernels(Kernels &kernels) {
  load_small_sort_kernel(kernels);
  kernels.load(sort_routes<false>, sort_shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
  kernels.load(sort_routes<true>, sort_shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
}

void launch_align(const AlignCall &call, const SortMemory &memory, const Stream &stream) {
  sort(Prelude(), call, {}, memory, stream);
}

void launch_sort(const Prelude &prelude, const Rows &ids, const ExpertIds &meaning,
                 const SortedRoutes &sorted, const SortMemory &memory, const Stream &stream) {
  sort(prelude, {ids, meaning, {.sorted_ids = sorted.routes, .block_size = 1}}, sorted, memory,
       stream);
}

} // namespace moekern::cuda
