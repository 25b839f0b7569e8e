// A layer in one launch, for few tokens: the router, routing, both GEMMs of every bank in any
// format, and the weighted sum. Blocks meet at no barrier. Each waits only for the values that it
// needs, which are blank until another has stored them.
//
// Warps   0-15 run the router, route, and multiply a panel each; 16 and 17 load weights; 18-21
//         prepare the block's shares, and load input; 22 plans the works; 23 places their stages.
//         0-21 then combine.
// Start   if each route is a visit, all but the loads themselves is set up while the router runs.
// Memory  a ring of stages of any size, which the routing uses first: see Plan and StageShape.
// Sums    as in the kernel set's own GEMM, bit for bit.
//
// ptxas keeps values in uniform registers only while it can prove that warps stay together, and
// the kernel spills without them. So loops end on votes, and a branch that parts the lanes holds no
// shuffle, atomic or value that later steers the warp.
#pragma once

#include "kernels/cuda/experts/decode/allocator.cuh"
#include "kernels/cuda/experts/decode/combine.cuh"
#include "kernels/cuda/experts/decode/load_input.cuh"
#include "kernels/cuda/experts/decode/load_weights.cuh"
#include "kernels/cuda/experts/decode/planner.cuh"
#include "kernels/cuda/experts/decode/rounds.cuh"
#include "kernels/cuda/experts/decode/routes.cuh"
#include "kernels/cuda/experts/decode/shares.cuh"
#include "kernels/cuda/experts/sm90/prefetch.cuh"

namespace moekern::cuda::decode {

constexpr int kOthers = kWarps - kMmaWarps;

// By the warps that do not multiply. Lanes would initialise their barriers in turn, and slowly.
__device__ inline void initialize(const Params &params, Shared &shared, int index) {
  static_assert(kWorkSlots == kStageSlots);
#pragma unroll
  for (int first = 0; first < kStageSlots; first += kOthers) {
    if (lane_index() == 0) {
      shared.works[first + index].posted.init(1);
      shared.works[first + index].retired.init(kWarps - 1);
      shared.allocated[first + index].init(1);
      shared.full[first + index].init(3 * kWarpSize + 1);
      shared.empty[first + index].init(kMmaWarps);
    }
  }
  if (index == 0 && lane_index() == 0) {
    shared.claimed.init(1);
    shared.prepared.init(1);
    shared.chosen.init(kMmaWarps);
    shared.weighed.init(kMmaWarps);
  }
  if (index == 1) {
    shared.visits[lane_index()] = 0;
  }
  // The first use of each line of the parameters would wait for memory.
  constexpr int kLineWords = 32;
  uint32_t words = 0;
#pragma unroll
  for (int line = 0; (line + kOthers) * kLineWords * 4 <= sizeof(Params); line += kOthers) {
    words |= reinterpret_cast<const uint32_t *>(&params)[(line + index) * kLineWords];
  }
  const int word = params.plan.counts_offset() + (index * kWarpSize + lane_index()) * 16;
  if (word < params.plan.weights_offset) {
    *shared.array_at<uint4>(word) = {};
  }
  static_assert(kOthers * kWarpSize * 4 >= kMostExperts);
  if (words == 0x9E3779B9U) {
    __nanosleep(1); // harmless, and keeps the reads from being removed
  }
  __syncwarp();
  arrive_threads(kInitialized, kThreads);
  sync_threads(kAmongOthers, kOthers * kWarpSize);
}

// Memory idles until the experts are chosen, except while the router's weights come.
__device__ inline void prefetch_guesses(const Job &job, Shared &shared) {
  if constexpr (kArchitecture >= kHopper) {
#pragma unroll 1
    for (const WeightGuess &guess : job.guesses) {
      sm90::prefetch_guess(guess, shared.chosen);
    }
  }
}

template <class Set>
__global__ void __launch_bounds__(kThreads, 1) decode(const __grid_constant__ Params params) {
  extern __shared__ Shared decode_memory[];
  Shared &shared = decode_memory[0];
  const int warp = warp_index();
  const int block = static_cast<int>(blockIdx.x);
  const int tiles = params.router.tiles.count;
  const bool by_route = params.plan.by_route;
  if (warp < kMmaWarps) {
    if (block < tiles) {
      RouterTile(params, block).prefetch_row(warp);
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int tile = block; tile < tiles; tile += static_cast<int>(gridDim.x)) {
      RouterTile(params, tile).run_together(shared, warp, [&] {
        sync_threads(tile == block ? kInitialized : kAmongMmaWarps,
                     tile == block ? kThreads : kMmaThreads);
      });
    }
    if (block >= tiles) {
      sync_threads(kInitialized, kThreads);
    }
    if (warp == kMmaWarps - 1 && tiles > 0 && !by_route) {
      arrive_threads(kRouterLoaded, 2 * kWarpSize);
    }
  } else {
    initialize(params, shared, warp - kMmaWarps);
    if (warp != kAllocator || tiles > 0) {
      wait_for_previous_kernel();
    }
  }

  if (warp < kMmaWarps || (warp == kAllocator && tiles > 0 && params.route.plan.in_registers())) {
    RouteLister(params, shared, warp).run();
  }

  if (warp == kPlanner) {
    Planner(params, shared).run();
    shared.chosen.wait(0); // the logits are read
    leave_counters(params);
    return;
  }
  if (warp == (by_route ? params.plan.routing_warps : kAllocator)) { // one that has time
    if (tiles > 0 && !by_route) {
      sync_threads(kRouterLoaded, 2 * kWarpSize);
    }
    prefetch_guesses(params, shared);
  }
  if (warp == kAllocator) {
    Allocator(params.plan, shared).run();
    if (!params.plan.combines) {
      shared.weighed.wait(0);
      __threadfence(); // combine's kernel reads the routes before it waits
    }
    allow_next_kernel(); // not before, or it would sit on the SMs that max_sms keeps free
    return;
  }
  if (warp < kMmaWarps) {
    PanelWorker<Set>(params, shared, warp).run();
  } else if (warp < kFirstInputLoader) {
    WeightLoader<Set>(params, shared, warp - kMmaWarps).run();
  } else {
    ShareKeeper(params, shared, warp - kFirstInputLoader).run();
    load_input(params, shared, warp - kFirstInputLoader);
  }
  if (params.plan.combines) {
    combine_shares(params, shared, warp);
  }
}

} // namespace moekern::cuda::decode
