// The Hopper grouped GEMM: one persistent kernel for gate/up with the activation, for down, or for
// both, over one bank or several. It is built with and without the branches that recipes need.
//
// Tile    up to 128 routes of one expert by 256 weight rows, in steps of 128 bytes of K.
//         Past 96 routes it is wide, with tokens as the MMA's rows; else narrow, with weights.
//         Dequantised and expanded weights have narrow tiles only, and steps of 128 bytes of the
//         tokens.
// Warps   0-7 multiply and store; 8 draws tiles and loads weights by TMA; 9 prefetches, then
//         sends and publishes finished tiles; 10 and 11 gather token rows by cp.async.
// Memory  4 stages of 48 KB and 32 KB for output: see GemmShared, which also counts arrivals.
// Sums    ascending K. 16-bit products add inside the tensor core; e4m3 starts each step from
//         zero and promotes it to fp32 with its scales.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/dequantize.cuh"
#include "kernels/cuda/experts/sm90/gemm/expand.cuh"
#include "kernels/cuda/experts/sm90/gemm/gather.cuh"
#include "kernels/cuda/experts/sm90/gemm/load.cuh"
#include "kernels/cuda/experts/sm90/gemm/publish.cuh"
#include "kernels/cuda/experts/sm90/gemm/store.cuh"
#include "kernels/cuda/experts/sm90/prefetch.cuh"

namespace moekern::cuda::sm90 {

constexpr int kGemmThreads = 3 * kWarpGroupSize;
constexpr int kMostNarrowRoutes = 96;

constexpr bool has_wide_tiles(DType type) { return type != kDequantized && type != kExpanded; }

// Runs the narrowest tile that holds the work's routes.
template <DType kType, int kRoutes = kRouteStep, class Params>
__device__ __forceinline__ void run_narrow(const Params &params, const Work &work, int warp,
                                           StageReader &reader, TileWriter<kType, Params> &writer) {
  constexpr int kMost = has_wide_tiles(kType) ? kMostNarrowRoutes : kTileRoutes;
  const Pass &pass = bank_of(params, work).passes[work.pass];
  if (kRoutes == kMost || work.count <= kRoutes) {
    float sums[2][kRoutes / 2] = {};
    if constexpr (kType == kDequantized) {
      multiply_dequantized(reader, bank_of(params, work), work, params.f16, warp, sums);
    } else if constexpr (kType == kExpanded) {
      multiply_expanded(reader, pass, work.pass == kGateUp, warp, sums);
    } else {
      multiply_narrow<kType>(reader, work.pass == kGateUp, pass.steps, sums);
    }
    reader.release(reader.last_slot(), kRoutes <= kPieceRows || !borrows_stage(work));
    writer.write_narrow(work, sums, reader.last_slot());
  } else if constexpr (kRoutes < kMost) {
    constexpr int kNext = kRoutes < kMostNarrowRoutes ? kRoutes + kRouteStep : kTileRoutes;
    run_narrow<kType, kNext>(params, work, warp, reader, writer);
  }
}

template <DType kType, class Params>
__device__ __forceinline__ void run_tile(const Params &params, const Work &work, int warp,
                                         StageReader &reader, TileWriter<kType, Params> &writer) {
  if constexpr (has_wide_tiles(kType)) {
    if (work.count > kMostNarrowRoutes) {
      float sums[kBoxRows] = {};
      multiply_wide<kType>(reader, bank_of(params, work).passes[work.pass].steps, sums);
      if (work.pass == kDown) {
        writer.write_wide_down(work, sums, reader.last_slot());
      } else {
        reader.release(reader.last_slot());
        writer.write_wide_gate_up(work, sums);
      }
      return;
    }
  }
  run_narrow<kType>(params, work, warp, reader, writer);
}

template <DType kType, class Params>
__device__ __forceinline__ void run_tiles(const Params &params, GemmShared &shared, int warp) {
  StageReader reader(shared, params.plan.paired, warp / 4);
  for (WorkCursor cursor;; cursor.advance()) {
    Work work = await_work(shared, cursor);
    work.pass = uniform(work.pass);
    work.count = uniform(work.count);
    if (work.pass == kNoMoreWork) {
      break;
    }
    if constexpr (kHasRecipes<Params>) {
      work.bank = uniform(work.bank);
      work.gated = uniform(work.gated) != 0;
      if (const GemmBank &bank = bank_of(params, work); bank.passes[work.pass].adjusts) {
        prefetch_terms(bank, work);
      }
    }
    TileWriter<kType, Params> writer(params, shared, warp, cursor);
    run_tile<kType>(params, work, warp, reader, writer);
    if (work.pass == kDown) {
      writer.send_by_route(work, reader.last_slot());
    }
    __syncwarp();
    if (opaque(threadIdx.x) % kWarpSize == 0) { // or the predicate would be held throughout
      if (warp == 0) {
        shared.last_slots[cursor.slot()] = reader.last_slot();
      }
      shared.stored[cursor.slot()].arrive();
    }
  }
}

__device__ inline void init_barriers(GemmShared &shared, bool paired, bool scaled) {
  const int lane = lane_index();
  if (lane < kStages) {
    shared.full[lane].init((scaled ? 2 : 1) + kGatherThreads);
    shared.empty[lane].init(paired ? 2 * kMmaWarps : kMmaWarps);
  }
  if (lane < kWorkSlots) {
    shared.index_sent[lane].init(1);
    shared.posted[lane].init(1);
    shared.stored[lane].init(kMmaWarps);
    shared.retired[lane].init(1);
  }
  fence_barrier_init();
}

template <DType kType, class Params>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_gemm(const __grid_constant__ Params params) {
  extern __shared__ GemmShared gemm_shared[];
  GemmShared &shared = gemm_shared[0];
  const int warp = warp_index();
  const int lane = lane_index();
  if (warp == 0) {
    init_barriers(shared, params.plan.paired, kType == DType::e4m3 || kType == kDequantized);
  } else if (warp == 1 && lane < params.bank_count * kBankMatrices) {
    const int bank = lane / kBankMatrices;
    const int matrix = lane % kBankMatrices;
    if (params.banks[bank].passes[matrix == kDownMatrix ? kDown : kGateUp].columns > 0) {
      prefetch_map(params.maps[bank].of[matrix]);
    }
  }
  warm_up<kGemmThreads>(params, sizeof(GemmJob) + params.bank_count * sizeof(GemmBank));
  sync_cluster();
  if (warp == kMmaWarps + 1) {
    prefetch_guess(params.guess, shared.posted[0]);
  }
  const Overlap overlap = kHasRecipes<Params> ? params.plan.overlap : Overlap::none;
  if (overlap == Overlap::second) {
    __threadfence(); // the first has waited for all that this one reads
  } else {
    wait_for_previous_kernel();
  }
  if (overlap == Overlap::first) {
    allow_next_kernel();
  }

  if (warp < kMmaWarps) {
    grow_registers<216>();
    run_tiles<kType>(params, shared, warp);
  } else {
    shrink_registers<72>();
    if (warp >= kMmaWarps + 2) {
      gather_tokens<kType>(params, shared, threadIdx.x % kGatherThreads);
    } else if (warp == kMmaWarps && lane == 0) {
      WeightLoader<kType, Params>(params, shared).run();
    } else if (lane == 0) {
      publish_tiles(params, shared);
    }
    __syncwarp();
  }
  if (kHasRecipes<Params> && params.plan.overlap == Overlap::second) {
    wait_for_previous_kernel(); // so that the next kernel's wait covers both
  }
  // Only now, or the next kernel would sit on the SMs that max_sms keeps free.
  allow_next_kernel();
  if (params.plan.paired) {
    sync_cluster(); // neither CTA may leave while the other can still signal it
  }
}

using GemmKernel = void (*)(GemmParams);

GemmKernel dequant_gemm();
GemmKernel expand_gemm();

} // namespace moekern::cuda::sm90
