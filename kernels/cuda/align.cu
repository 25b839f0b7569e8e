// A stable counting sort of routes by expert, and the GEMM's tile list, after the prelude if any.
//
// Each block places one part of the routes. To know where, it needs every expert's count before and
// after its part: it counts its own span of parts itself, and takes other spans from the blocks
// that claimed them. A middling batch is one span, and so needs no traffic between blocks.
#include "kernels/cuda/expert_ranges.cuh"
#include "kernels/cuda/sorting.cuh"
#include "moekern.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = kSortThreads / kWarpSize;
static_assert(kWarps == sizeof(uint4), "an expert's counts by warp are read as one vector");

struct SortParams : SortJob {
  SortPlan plan;
  PreludeParams prelude;
};

__device__ int thread_index() { return static_cast<int>(threadIdx.x); }

template <class Id>
__device__ void count_ids(const SortParams &params, int span, int split, int *before, int *after) {
  constexpr int kInFlight = 8;
  const int end = min((span + 1) * params.plan.span, params.routes);
  const bool dense = params.ids.stride == params.ids.cols;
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
        ids[i] = params.expert_of(base + i * kSortThreads, end);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (is_expert(ids[i], params.experts)) {
        atomicAdd((base + i * kSortThreads < split ? before : after) + ids[i], 1);
      }
    }
  }
}

// Adds the routes of `span` below `split` to `before`, and the others to `after`.
__device__ void count_span(const SortParams &params, int span, int split, int *before, int *after) {
  if (params.ids.dtype == DType::i64) {
    count_ids<int64_t>(params, span, split, before, after);
  } else {
    count_ids<int32_t>(params, span, split, before, after);
  }
}

// Counts for all blocks the spans that this one can claim. `counts` is zero before and after.
__device__ void publish_spans(const SortParams &params, int *counts) {
  run_claimed_jobs(params.memory.counters->second, params.plan.spans, [&](int span) {
    count_span(params, span, 0, counts, counts);
    __syncthreads();
    for (int expert = thread_index(); expert < params.experts; expert += kSortThreads) {
      params.memory.span_counts[span * params.experts + expert] = counts[expert];
      counts[expert] = 0;
    }
  });
}

__device__ void add_other_spans(const SortParams &params, int own_span, int *before, int *after) {
  if (threadIdx.x == 0) {
    await_jobs(params.memory.counters->second, params.plan.spans);
  }
  __syncthreads();
  for (int expert = thread_index(); expert < params.experts; expert += kSortThreads) {
    int earlier = 0;
    int later = 0;
#pragma unroll
    for (int span = 0; span < kMostSpans; ++span) {
      const int count =
          span < params.plan.spans ? params.memory.span_counts[span * params.experts + expert] : 0;
      earlier += span < own_span ? count : 0;
      later += span > own_span ? count : 0;
    }
    atomicAdd(before + expert, earlier);
    atomicAdd(after + expert, later);
  }
}

// Places the routes from `first` to `end`, a route per thread at a time.
__device__ void place_part(const SortParams &params, int first, int end, int expert,
                           const int *starts, int *placed, uint4 *by_warp) {
  const int warp = warp_index();
  for (int base = first; base < end; base += kSortThreads) {
    const int route = base + thread_index();
    const int next_expert = params.expert_of(route + kSortThreads, end);
    const unsigned same = lanes_with(expert, params.experts);
    const bool leads = expert >= 0 && (same & lanes_below()) == 0;
    if (leads) {
      reinterpret_cast<uint8_t *>(by_warp + expert)[warp] = __popc(same);
    }
    __syncthreads();
    int position = -1;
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

// Writes all of an alignment but its routes. Every sorting block calls it.
__device__ void write_padding(const SortParams &params, const ExpertRanges &ranges) {
  const Alignment &alignment = params.alignment;
  const int padded = ranges.starts[ranges.experts];
  const int thread = static_cast<int>(blockIdx.x) * kSortThreads + thread_index();
  const int64_t threads = int64_t{params.plan.blocks} * kSortThreads;
  if (thread == 0) {
    *alignment.padded_count = padded;
  }
  for (int cell = thread; cell < padded; cell += static_cast<int>(threads)) {
    const int expert = ranges.owner(ranges.starts, cell);
    if (cell - ranges.starts[expert] >= ranges.counts[expert]) {
      alignment.sorted_ids[cell] = params.routes;
    }
    if (cell % alignment.block_size == 0) {
      alignment.block_experts[cell / alignment.block_size] = expert;
    }
  }
  for (int64_t cell = padded + thread; cell < alignment.sorted_length; cell += threads) {
    alignment.sorted_ids[cell] = params.routes;
  }
  for (int64_t block = padded / alignment.block_size + thread; block < alignment.block_count;
       block += threads) {
    alignment.block_experts[block] = -1;
  }
}

size_t sort_shared_bytes(int experts) {
  return experts * (sizeof(uint4) + sizeof(int)) +
         ExpertRanges::shared_words(experts) * sizeof(int);
}

// Returns whether this block goes on to sort, and then only once every token is routed.
__device__ bool route_first(const SortParams &params) {
  const PreludeParams &prelude = params.prelude;
  Rendezvous &routed = params.memory.counters->first;
  const bool sorts = static_cast<int>(blockIdx.x) < params.plan.blocks;
  run_claimed_jobs(routed, prelude.route_jobs, [&](int job) { prelude.route_job(job); });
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

__global__ void __launch_bounds__(kSortThreads, 2)
    sort_routes(const __grid_constant__ SortParams params) {
  extern __shared__ uint4 by_warp[]; // per expert, a byte per warp
  allow_next_kernel();
  if (params.prelude.quantizes_here()) {
    params.prelude.quantize_here();
    return;
  }
  int *before = reinterpret_cast<int *>(by_warp + params.experts);
  const ExpertRanges ranges(params.experts, before + params.experts);
  for (int expert = thread_index(); expert < params.experts; expert += kSortThreads) {
    by_warp[expert] = {};
    before[expert] = ranges.counts[expert] = 0;
  }
  // Blocks past the last part only help with padding.
  const int first = min(static_cast<int>(blockIdx.x) * params.plan.part, params.routes);
  const int end = min(first + params.plan.part, params.routes);
  const int span = first / params.plan.span;
  warm_up(params);
  __syncthreads();
  wait_for_previous_kernel();
  if (params.prelude.route_jobs > 0 && !route_first(params)) {
    leave_all(params, false);
    return;
  }

  const int first_expert = params.expert_of(first + thread_index(), end);
  if (params.plan.spans > 1) {
    publish_spans(params, before);
    count_span(params, span, first, before, ranges.counts);
    add_other_spans(params, span, before, ranges.counts);
  } else {
    count_span(params, 0, first, before, ranges.counts);
  }
  __syncthreads();
  for (int expert = thread_index(); expert < params.experts; expert += kSortThreads) {
    ranges.counts[expert] += before[expert];
  }
  ranges.accumulate(params.alignment.block_size);

  if (params.lists_tiles()) {
    ranges.list_tiles(params.sorted.queue, ranges.starts, params.plan.blocks);
  } else {
    write_padding(params, ranges);
  }
  place_part(params, first, end, first_expert, ranges.starts, before, by_warp);
  leave_all(params, true);
}

void sort(const Prelude &prelude, const Rows &ids, int experts, const Alignment &alignment,
          const SortedRoutes &sorted, const SortMemory &memory, const Stream &stream) {
  const int routes = ids.rows * ids.cols;
  const SortJob job{ids,   Divider(std::max(ids.cols, 1)), experts, routes, alignment, sorted,
                    memory};
  if (launch_small_sort(prelude, job, stream)) {
    return;
  }
  constexpr int kMostRouteJobs = 256; // two blocks fit on an SM
  const SortPlan plan = plan_sort(routes, alignment.sorted_length);
  const SortParams params{job, plan, PreludeParams(prelude, plan.blocks, kMostRouteJobs)};
  launch(sort_routes,
         {.blocks = params.prelude.blocks(kSortThreads),
          .threads = kSortThreads,
          .shared_bytes = sort_shared_bytes(experts)},
         stream, params);
}

} // namespace

void load_align_kernels(Kernels &kernels) {
  load_small_sort_kernel(kernels);
  kernels.load(sort_routes, sort_shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_align(const AlignCall &call, const SortMemory &memory, const Stream &stream) {
  sort({}, call.ids, call.experts, call.alignment, {}, memory, stream);
}

void launch_sort(const Prelude &prelude, const Rows &ids, int experts, const SortedRoutes &sorted,
                 const SortMemory &memory, const Stream &stream) {
  sort(prelude, ids, experts, {.sorted_ids = sorted.routes, .block_size = 1}, sorted, memory,
       stream);
}

} // namespace moekern::cuda
