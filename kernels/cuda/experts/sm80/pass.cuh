// The portable grouped GEMM, on mma.sync and cp.async. No block waits for another.
//
// Tile    see plan.h. Weights are the MMA's rows, and routes its columns.
// Warps   all copy, multiply and store, with a barrier for each stage.
// Memory  a ring of stages, whose place the sums take at the end. In a shape that widens tokens,
//         each thread does so with its own copies, before the barrier. Blocks have two chunks of
//         each row behind the stages.
// Sums    ascending K. Values of 16 bits, dequantised ones too, add inside the tensor core. e4m3
//         starts each step from zero and promotes it to fp32 with its scales. So do expanded
//         weights, but those with a scale for each 32 columns do it for each slice.
#pragma once

#include "kernels/cuda/experts/sm80/multiply.cuh"
#include "kernels/cuda/experts/sm80/store.cuh"

namespace moekern::cuda::sm80 {

template <bool kF16, WeightKind kKind, class Visit>
__device__ __forceinline__ void choose_dequantizer(const Format &format, Visit visit) {
  if constexpr (kKind == WeightKind::widened) {
    visit(E4m3<kF16>());
  } else {
    constexpr uint32_t kOfKind =
        kDequantizedLayouts & layouts_where([](Layout layout) {
          return is_packed(layout) && is_four_bit(layout) == (kKind == WeightKind::packed);
        });
    visit_dequantizer<kF16, false, kOfKind &(kF16 ? kLossyLayouts : ~0U)>(format, visit);
  }
}

// Calls visit(operands) with the way that the pass's weights meet the tensor cores.
template <WeightKind kKind, class Visit>
__device__ __forceinline__ void choose_operands(const Params &params, Visit visit) {
  if constexpr (kKind == WeightKind::e4m3) {
    visit(E4m3Operands());
  } else if constexpr (kKind == WeightKind::expanded) {
    visit_expander(params.pass.format, visit);
  } else if constexpr (kKind == WeightKind::blocks) {
    visit(StepCodes());
  } else if constexpr (!dequantizes(kKind)) {
    visit(HalfOperands<kKind == WeightKind::f16>());
  } else if (params.job.f16) {
    choose_dequantizer<true, kKind>(params.pass.format, visit);
  } else {
    choose_dequantizer<false, kKind>(params.pass.format, visit);
  }
}

// `work` has no more routes than the shape holds.
template <WeightKind kKind, int kVariant>
__device__ __forceinline__ void run_turn(const Params &params, const Work &work, int warp,
                                         char *ring, Target *targets) {
  constexpr Shape kShape = shape_of(kKind, kVariant);
  constexpr int kStages = kShape.stages;
  constexpr int kStageBytes = kShape.stage_bytes();
  const int fills = ceil_div<unsigned>(params.pass.steps, kShape.span);
  const OwnPiece own;
  const WeightLoader<kKind, kVariant> weights(params, work, own, warp);
#pragma unroll 1
  for (int fill = 0; fill < min(kStages - 1, fills); ++fill) {
    weights.copy(ring + fill * kStageBytes, fill, params.pass.format);
  }
  wait_for_previous_kernel();
  const TokenLoader<kKind, kVariant> tokens(params, work, own);
#pragma unroll 1
  for (int fill = 0; fill < kStages - 1; ++fill) {
    tokens.copy(ring + fill * kStageBytes, fill);
    commit_copies();
  }
  if (const int route = static_cast<int>(own_thread()); route < work.count) {
    targets[route] = find_target(params, work, route);
  }

  Sums<kKind, kVariant> sums(warp, work.count);
  packing::Overflow overflow;
  if constexpr (kKind == WeightKind::wide) {
    overflow = weights.overflow();
  }
  float make_up = 1.0F;
  choose_operands<kKind>(
      params, [&](auto operands) __attribute__((always_inline)) {
        using Operands = decltype(operands);
        Format format;
        if constexpr (kIsPacked<Operands>) {
          format = Operands::known(params.pass.format);
          make_up = Operands::kMakeUp;
        }
        int stage = 0;
        int spent = (kStages - 1) * kStageBytes;
#pragma unroll 1
        for (int next = kStages - 1; next < fills + kStages - 1; ++next) {
          wait_for_commits<kStages - 2>();
          if constexpr (shape_of(kKind, kVariant).widens_tokens) {
            tokens.widen(ring + stage);
          }
          // Everyone's part of this stage has landed, and nobody reads the last one.
          __syncthreads();
          // A deep ring can afford to copy late, in the shadow of the MMAs.
          constexpr bool kCopiesLate = kStages > 4;
          if constexpr (kCopiesLate) {
            sums.template add<Operands>(ring + stage, format, overflow);
          }
          weights.copy(ring + spent, next, format);
          tokens.copy(ring + spent, next);
          commit_copies();
          if constexpr (kKind == WeightKind::blocks) {
            sums.add_blocks(ring + stage, weights, next - (kStages - 1), params);
          } else if constexpr (!kCopiesLate) {
            sums.template add<Operands>(ring + stage, format, overflow);
          }
          spent = stage;
          stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
        }
      });
  __syncthreads();
  sums.store(reinterpret_cast<float *>(ring), make_up);
  auto *const terms = reinterpret_cast<RowTerms *>(ring + kShape.terms_offset());
  const Writer<kKind, kVariant> writer(params, work);
  writer.fetch_terms(work, terms);
  __syncthreads();
  writer.write(reinterpret_cast<float *>(ring), terms, targets);
  __syncthreads();
}

// Past L1, since it may be read before the wait.
__device__ inline Tile load_tile(const Tile *tile) {
  const uint4 words = load_fresh_if(true, tile);
  return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z),
          static_cast<TileRole>(words.w)};
}

template <WeightKind kKind, int kVariant>
__global__ void __launch_bounds__(shape_of(kKind, kVariant).threads(),
                                  shape_of(kKind, kVariant).resident)
    multiply_pass(const __grid_constant__ Params params) {
  constexpr Shape kShape = shape_of(kKind, kVariant);
  constexpr int kRoutes = kShape.routes;
  alignas(128) extern __shared__ char stages[];
  __shared__ Target targets[kRoutes];
  const int warp = warp_index();
  warm_up<kShape.threads()>(params);
  if (!params.follows_pass) {
    wait_for_previous_kernel();
  }
  if (!params.spares_sms) { // or the next kernel would sit on them
    allow_next_kernel();
  }
  const TileQueue &queue = params.job.queue;
  const int first_tile = load_relaxed(queue.bounds + params.list) + params.skipped_tiles;
  const int tiles =
      min(max(load_relaxed(queue.bounds + params.list + 1) - first_tile, 0), kMostTiles);
  const int channels = kShape.channels(params.pass.gated);
#pragma unroll 1
  for (int number = blockIdx.x; number < tiles * params.plan.columns; number += gridDim.x) {
    const TileCoord coord = tile_coord(number, tiles, params.plan.columns, params.raster_group);
    const Tile tile = load_tile(queue.tiles + first_tile + coord.tile);
    const Share share = share_of(coord, tile, false, 0);
    const Work work{tile.expert - params.first_expert, share.first, share.count,
                    params.plan.first_channel + coord.column * channels};
#pragma unroll 1
    for (int done = 0; done < work.count; done += kRoutes) {
      run_turn<kKind, kVariant>(
          params,
          {work.expert, work.first + done, min(work.count - done, kRoutes), work.first_channel},
          warp, stages, targets);
    }
    if (promotes(kKind) && kShape.box_rows < kScaleBlock && params.plan.spills) {
      quantize_if_last(params, work, coord.tile, channels);
    }
  }
  // Even with no work: the next kernel waits for this one alone.
  wait_for_previous_kernel();
}

template <WeightKind kKind, int kVariant = 0> Kernel kernel_of(int variant) {
  if constexpr (kVariant == kVariants) {
    return nullptr;
  } else if constexpr (has_variant(kKind, kVariant)) {
    return variant == kVariant ? multiply_pass<kKind, kVariant>
                               : kernel_of<kKind, kVariant + 1>(variant);
  } else {
    return kernel_of<kKind, kVariant + 1>(variant);
  }
}

} // namespace moekern::cuda::sm80
