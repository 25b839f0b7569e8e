// Routing and both GEMMs of dequantised weights in one launch, for a few tokens. All blocks take
// equal shares of gate/up, pass a grid barrier, and take equal shares of down, whose weights load
// meanwhile.
//
// Warps   one routes each token; then 0-11 multiply a panel of 16 rows each, and 12-15 load.
// Memory  a ring of stages, and the rows that the panels meet: see DequantPlan.
// Sums    as in gemm/kernel.cuh, bit for bit.
#include "kernels/cuda/experts/sm90/decode_dequant/load.cuh"
#include "kernels/cuda/experts/sm90/decode_dequant/multiply.cuh"
#include "kernels/cuda/experts/sm90/prefetch.cuh"
#include "kernels/cuda/route/shared_gate.cuh"

namespace moekern::cuda::sm90 {
namespace {

constexpr int kWarps = kDequantThreads / kWarpSize;
static_assert(kMostDequantTokens <= kWarps);

__device__ void prepare(const DequantParams &params, DequantShared &shared) {
  const DequantPlan &plan = params.plan;
  if (threadIdx.x < kDequantShareSlots) {
    shared.posted[threadIdx.x].init(1);
    if (threadIdx.x < kMostDequantStages) {
      shared.full[threadIdx.x].init(kLoaderWarps);
      shared.empty[threadIdx.x].init(kDequantMmaWarps);
    }
    if (threadIdx.x == 0) {
      shared.routed.init(1);
      shared.some_arrived.init(1);
    }
    fence_barrier_init();
  }
  warm_up<kDequantThreads>(params, sizeof(DequantJob));
  // Or they would queue behind the guessed weights. A block takes a token.
  if (const Rows &logits = params.route.logits; static_cast<int>(blockIdx.x) < logits.rows) {
    const int size = size_of(logits.dtype);
    for (int byte = static_cast<int>(threadIdx.x) * 32; byte < logits.cols * size;
         byte += kDequantThreads * 32) {
      prefetch_value(static_cast<const char *>(logits.data) + blockIdx.x * logits.stride * size +
                     byte);
    }
  }
  for (int byte = plan.masks_offset + static_cast<int>(threadIdx.x) * 16; byte < plan.shared_bytes;
       byte += kDequantThreads * 16) {
    *reinterpret_cast<uint4 *>(shared.at(byte)) = {};
  }
  __syncthreads();
}

__device__ __forceinline__ void multiply_shares(const DequantParams &params, DequantShared &shared,
                                                int warp) {
  GridBarrier &grid_barrier = params.counters->first;
  // Of the warp that is the last to get a panel.
  const bool speaks = threadIdx.x == kDequantMmaThreads - 1;
  int left_earlier = 0;
  PanelMultiplier multiplier(params, shared, warp);
  sync_threads(kRoutesReady, kDequantThreads); // for the columns and the weights
#pragma unroll 1
  for (unsigned posts = 0;; ++posts) {
    const DequantShare share = shared.await_share(posts);
    multiplier.run(share, [&] {
      // combine reads the routes once any one thread of each block has allowed it, and that makes
      // nothing visible. This covers all that came before kRoutesReady, and the grid barrier hides
      // it.
      if (blockIdx.x == 0 && threadIdx.x == 0) {
        __threadfence();
      }
      if (speaks) {
        await_jobs(grid_barrier, params.plan.blocks / 4);
        shared.some_arrived.arrive();
        await_jobs(grid_barrier, params.plan.blocks);
        left_earlier = start_leaving(grid_barrier);
      }
      sync_threads(kAmongDequantWarps, kDequantMmaThreads);
      allow_next_kernel(); // not before, or it would sit on the SMs that max_sms keeps free
    });
    if (share.pass == kDown) {
      break;
    }
    sync_threads(kAmongDequantWarps, kDequantMmaThreads);
    if (speaks) {
      finish_jobs(grid_barrier, 1);
    }
  }
  if (speaks) {
    reset_if_last(grid_barrier, left_earlier, params.plan.blocks);
  }
}

// The registers that are left let the blocks of combine wait beside these.
__global__ void __maxnreg__(96) decode_dequant(const __grid_constant__ DequantParams params) {
  extern __shared__ DequantShared dequant_shared[];
  DequantShared &shared = dequant_shared[0];
  const int tokens = params.route.ids.rows;
  const int warp = warp_index();
  prepare(params, shared);
  if (warp == kWarps - 1 && warp >= tokens) {
    prefetch_guess(params.guess, shared.routed);
  }
  wait_for_previous_kernel();

  KtileLoader loader(params, shared, warp - kDequantMmaWarps);
  const int claimed = loader.claim();
  TokenRouter router(params, shared, warp);
  if (warp < tokens) {
    router.choose();
  }
  if (threadIdx.x == 0) {
    shared.routed.arrive();
  }
  __syncthreads();
  if (warp >= kDequantMmaWarps) {
    loader.start_ahead();
  }
  const int visits = list_visits(params, shared);
  if (warp < tokens) {
    router.weigh();
  }
  const bool gates_early = params.banks[kSharedPart].passes[kDown].weighs_outputs();
  if (warp < kDequantMmaWarps) {
    list_columns(params, shared, visits);
    if (gates_early && static_cast<int>(blockIdx.x) < params.plan.parts[kRoutedPart].first_block) {
#pragma unroll 1
      for (int token = warp; token < tokens; token += kDequantMmaWarps) {
        weigh_shared_expert(
            {params.shared_gate.input, params.shared_gate.gate, shared.shared_weights}, token);
      }
    }
    multiply_shares(params, shared, warp);
    return;
  }
  arrive_threads(kRoutesReady, kDequantThreads);
  loader.run(claimed, visits);
  if (warp == kWarps - 1 && params.shared_gate.gate != nullptr && !gates_early) {
    for (int token = static_cast<int>(blockIdx.x); token < tokens; token += params.plan.blocks) {
      weigh_shared_expert(params.shared_gate, token);
    }
  }
}

} // namespace

void load_decode_dequant_kernel(Kernels &kernels) {
  kernels.load(decode_dequant, kMostSharedBytes);
}

void launch_decode_dequant(const DequantParams &params, const Stream &stream) {
  launch(decode_dequant,
         {.blocks = params.plan.blocks,
          .threads = kDequantThreads,
          .shared_bytes = static_cast<size_t>(params.plan.shared_bytes)},
         stream, params);
}

} // namespace moekern::cuda::sm90
