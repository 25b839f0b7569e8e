// The portable grouped GEMM, on mma.sync and cp.async. No block waits for another.
//
// Tile    see plan.h. Weights are the MMA's rows, and routes its columns.
// Warps   all copy, multiply and store, with a barrier for each step of 128 bytes of K.
// Memory  a ring of stages, whose place the sums take at the end.
// Sums    ascending K. bf16 adds inside the tensor core; e4m3 starts each step from zero and
//         promotes it to fp32 with its scales.
#include "kernels/cuda/sm80/multiply.cuh"
#include "kernels/cuda/sm80/store.cuh"

#include <utility>

namespace moekern::cuda::sm80 {
namespace {

// `work` has no more routes than the shape holds.
template <DType kWeights, int kVariant>
__device__ __forceinline__ void run_turn(const Params &params, const Work &work, int warp,
                                         char *ring, Target *targets) {
  constexpr int kStages = shape_of(kWeights, kVariant).stages;
  constexpr int kStageBytes = shape_of(kWeights, kVariant).stage_bytes();
  const int steps = params.pass.steps;
  Loader<kWeights, kVariant> loader(params, work);
#pragma unroll 1
  for (int step = 0; step < min(kStages - 1, steps); ++step) {
    loader.copy_weights(ring + step * kStageBytes, step);
  }
  wait_for_previous_kernel();
  loader.find_tokens();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    loader.copy_tokens(ring + step * kStageBytes, step);
    commit_copies();
  }
  if (const int route = static_cast<int>(own_thread()); route < work.count) {
    targets[route] = find_target(params, work, route);
  }

  Sums<kWeights, kVariant> sums(warp, work.count);
  int stage = 0;
  int spent = (kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int next = kStages - 1; next < steps + kStages - 1; ++next) {
    wait_for_commits<kStages - 2>();
    __syncthreads(); // everyone's part of this stage has landed, and nobody reads the last one
    // A deep ring can afford to copy late, in the shadow of the MMAs.
    constexpr bool kCopiesLate = kStages > 4;
    if constexpr (kCopiesLate) {
      sums.add(ring + stage);
    }
    loader.copy_weights(ring + spent, next);
    loader.copy_tokens(ring + spent, next);
    commit_copies();
    if constexpr (!kCopiesLate) {
      sums.add(ring + stage);
    }
    spent = stage;
    stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
  __syncthreads();
  sums.store(reinterpret_cast<float *>(ring));
  const Writer<kWeights, kVariant> writer(params, work);
  __syncthreads();
  writer.write(reinterpret_cast<float *>(ring), targets);
  __syncthreads();
}

// Past L1, since it may be read before the wait.
__device__ Tile load_tile(const Tile *tile) {
  const uint4 words = load_fresh_if(true, tile);
  return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z),
          static_cast<TileRole>(words.w)};
}

template <DType kWeights, int kVariant>
__global__ void __launch_bounds__(shape_of(kWeights, kVariant).threads(),
                                  shape_of(kWeights, kVariant).resident)
    multiply_pass(const __grid_constant__ Params params) {
  constexpr Shape kShape = shape_of(kWeights, kVariant);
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
    const Ticket ticket = read_ticket(number, tiles, params.plan.columns, params.band);
    const Tile tile = load_tile(queue.tiles + first_tile + ticket.tile);
    const Share share = share_of(ticket, tile, false, 0);
    const Work work{tile.expert - params.first_expert, share.first, share.count,
                    ticket.column * channels};
#pragma unroll 1
    for (int done = 0; done < work.count; done += kRoutes) {
      run_turn<kWeights, kVariant>(
          params,
          {work.expert, work.first + done, min(work.count - done, kRoutes), work.first_channel},
          warp, stages, targets);
    }
    if (kShape.scaled && kShape.box_rows < kScaleBlock && params.plan.spills) {
      quantize_if_last(params, work, ticket.tile, channels);
    }
  }
  // Even with no work: the next kernel waits for this one alone.
  wait_for_previous_kernel();
}

template <int... kVariant>
auto kernel_of(DType weights, int variant, std::integer_sequence<int, kVariant...>) {
  return (weights == DType::e4m3 ? std::array{multiply_pass<DType::e4m3, kVariant>...}
                                 : std::array{multiply_pass<DType::bf16, kVariant>...})
      .at(variant);
}

auto kernel_of(DType weights, int variant) {
  return kernel_of(weights, variant, std::make_integer_sequence<int, kVariants>());
}

} // namespace

void load_gemm_kernels(Kernels &kernels) {
  for (const DType weights : {DType::bf16, DType::e4m3}) {
    for (int variant = 0; variant < kVariants; ++variant) {
      const Shape shape = shape_of(weights, variant);
      kernels.load(kernel_of(weights, variant), shape.shared_bytes(shape.stages));
    }
  }
}

void launch_pass(const Params &params, DType weights, const Stream &stream) {
  const Shape shape = shape_of(weights, params.plan.variant);
  launch(kernel_of(weights, params.plan.variant),
         {.blocks = params.plan.blocks,
          .threads = shape.threads(),
          .shared_bytes = static_cast<size_t>(shape.shared_bytes(params.pass.steps))},
         stream, params);
}

} // namespace moekern::cuda::sm80
