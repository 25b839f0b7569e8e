// The sort for a few routes: one block, with a thread per route and per expert. Its time is the
// latency of its instructions, so it has as few as it can. With a prelude, the block that is last
// to route its tokens does the sort.
#include "kernels/cuda/sort/sorting.cuh"

#include <cub/warp/warp_scan.cuh>

#include <algorithm>

namespace moekern::cuda {
namespace {

constexpr int kFewestThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kMostCells = 16384; // of padded output, which one SM has to write
constexpr int kTileShift = 16;    // the layer's scan counts tiles above this bit, routes below

struct SmallSortParams : SortJob {
  Divider block_of;
  PreludeParams prelude;
};

struct WarpCounts {
  uint4 halves[2];

  __device__ uint8_t &operator[](int warp) { return reinterpret_cast<uint8_t *>(halves)[warp]; }
  __device__ int before(int warp) const {
    return sum_bytes(halves[0], warp) + (warp > 16 ? sum_bytes(halves[1], warp - 16) : 0);
  }
};

struct SmallSortShared {
  WarpCounts by_warp[kMostThreads];
  int counts[kMostThreads];
  int starts[kMostThreads];
  int warp_totals[kWarpSize];
  cub::WarpScan<int>::TempStorage scan;
};

// Routes overwrite some of this after the next barrier.
__device__ void fill_with_padding(const Alignment &alignment, int routes, int tail) {
  for (unsigned cell = threadIdx.x; cell < unsigned(alignment.sorted_length); cell += blockDim.x) {
    alignment.sorted_ids[cell] = routes;
  }
  for (unsigned block = threadIdx.x; block < unsigned(alignment.block_count); block += blockDim.x) {
    alignment.block_experts[block] = tail;
  }
}

// Fills `starts`, and reports the total. The whole block calls it.
template <bool kRecipes>
__device__ void scan_experts(const SmallSortParams &params, SmallSortShared &shared, int warp) {
  const int expert = static_cast<int>(threadIdx.x);
  const bool warp_has_experts = warp * kWarpSize < params.meaning.experts;
  int room = 0;
  int through = 0;
  if (warp_has_experts) {
    const int count = shared.counts[expert];
    const int size = params.alignment.block_size;
    room = params.lists_tiles() ? count | tiles_for(count) << kTileShift
                                : params.block_of(count + size - 1) * size;
    cub::WarpScan<int>(shared.scan).InclusiveSum(room, through);
    if (lane_index() == kWarpSize - 1) {
      shared.warp_totals[warp] = through;
    }
  }
  __syncthreads();
  if (warp_has_experts) {
    through +=
        __reduce_add_sync(kAllLanes, lane_index() < warp ? shared.warp_totals[lane_index()] : 0);
    shared.starts[expert] = through - room;
    if (params.lists_tiles()) {
      params.sorted.queue.close_bank_after<kRecipes>(expert, through >> kTileShift);
    } else if (expert == params.meaning.experts - 1) {
      *params.alignment.padded_count = through;
    }
  }
  __syncthreads();
}

// The route that opens a tile or a block also lists it.
template <bool kRecipes>
__device__ void place(const SmallSortParams &params, const SmallSortShared &shared, int route,
                      int expert, int rank) {
  int start = shared.starts[expert];
  if (params.lists_tiles()) {
    const int tile = (start >> kTileShift) + rank / kTileRoutes;
    start &= (1 << kTileShift) - 1;
    params.sorted.positions[route] = start + rank;
    if (rank % kTileRoutes == 0) {
      params.sorted.queue.tiles[tile] =
          make_tile(expert, start, shared.counts[expert], rank / kTileRoutes);
      params.sorted.queue.finished[tile] = 0;
    }
  } else if (const int block = params.block_of(start + rank);
             block * params.alignment.block_size == start + rank) {
    params.alignment.block_experts[block] = params.block_labels<kRecipes>().of(expert);
  }
  params.alignment.sorted_ids[start + rank] = route;
}

// Routes this block's tokens, and returns whether it is the last to finish, which then sorts.
template <bool kRecipes> __device__ bool route_first(const SmallSortParams &params) {
  const PreludeParams &prelude = params.prelude;
  prelude.route_job<kRecipes>(static_cast<int>(blockIdx.x));
  __syncthreads();
  return prelude.route_jobs == 1 ||
         __syncthreads_or(threadIdx.x == 0 &&
                          leave(params.memory.counters->first, prelude.route_jobs));
}

template <bool kRecipes>
__global__ void __launch_bounds__(kMostThreads)
    sort_few_routes(const __grid_constant__ SmallSortParams params) {
  __shared__ SmallSortShared shared;
  params.begin<kRecipes>();
  warm_up(params);
  if (params.prelude.has_pieces_here()) {
    params.prelude.run_piece<kRecipes>();
    return;
  }
  const int route = static_cast<int>(threadIdx.x);
  const int warp = warp_index();
  shared.by_warp[route] = {};
  shared.counts[route] = 0;
  __syncthreads();
  params.await_ids<kRecipes>();
  if (params.prelude.route_jobs > 0 && !route_first<kRecipes>(params)) {
    return;
  }

  const int expert = params.expert_of<kRecipes>(route, params.routes);
  if (params.lists_tiles()) {
    params.sorted.queue.open<kRecipes>(route);
  } else {
    fill_with_padding(params.alignment, params.routes,
                      params.block_labels<kRecipes>().of_tail(params.meaning.experts));
  }
  int rank = 0;
  if (warp * kWarpSize < params.routes) {
    const unsigned same = lanes_with(expert, params.meaning.experts);
    rank = __popc(same & lanes_below());
    if (expert >= 0 && rank == 0) {
      shared.by_warp[expert][warp] = __popc(same);
      atomicAdd(&shared.counts[expert], __popc(same));
    }
  }
  __syncthreads();
  if (expert >= 0) {
    rank += shared.by_warp[expert].before(warp);
  }
  scan_experts<kRecipes>(params, shared, warp);
  if (expert >= 0) {
    place<kRecipes>(params, shared, route, expert, rank);
  } else if (params.lists_tiles() && route < params.routes) {
    params.sorted.positions[route] = expert;
  }
}

} // namespace

void load_small_sort_kernel(Kernels &kernels) {
  kernels.load(sort_few_routes<false>);
  kernels.load(sort_few_routes<true>);
}

bool launch_small_sort(const Prelude &prelude, const SortJob &job, const Stream &stream) {
  const Alignment &alignment = job.alignment;
  const int cells =
      std::max({alignment.sorted_length, alignment.block_count, alignment.block_size});
  if (std::max(job.routes, job.meaning.experts) > kMostThreads || cells > kMostCells) {
    return false;
  }
  constexpr int kCellsPerThread = kMostCells / kMostThreads;
  constexpr int kMostRouteJobs = 64;
  const PreludeParams before(prelude, 1, kMostRouteJobs);
  const int routing_threads =
      std::min(before.tokens_per_job, prelude.route.logits.rows) * kWarpSize;
  const int threads = round_up(std::max({job.routes, job.meaning.experts, cells / kCellsPerThread,
                                         routing_threads, kFewestThreads}),
                               kWarpSize);
  launch(job.has_recipe() || has_recipe(prelude) ? sort_few_routes<true> : sort_few_routes<false>,
         {.blocks = before.blocks(threads), .threads = threads}, stream,
         {job, Divider(alignment.block_size), before});
  return true;
}

} // namespace moekern::cuda
