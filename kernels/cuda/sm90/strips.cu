// Routing and both GEMMs of expanded weights in one launch, for a few tokens. All blocks take equal
// shares of gate/up, meet, and take equal shares of down, whose weights load during the meeting.
//
// Warps   one routes each token; then 0-11 multiply a strip of 16 rows each, and 12-15 load.
// Memory  a ring of stages, and the rows that the strips meet: see StripPlan.
// Sums    as in gemm_kernel.cuh, bit for bit.
#include "kernels/cuda/shared_gate.cuh"
#include "kernels/cuda/sm90/guess.cuh"
#include "kernels/cuda/sm90/strips_load.cuh"
#include "kernels/cuda/sm90/strips_multiply.cuh"

namespace moekern::cuda::sm90 {
namespace {

constexpr int kWarps = kStripThreads / kWarpSize;
static_assert(kMostStripTokens <= kWarps);

__device__ void prepare(const StripParams &params, StripShared &shared) {
  const StripPlan &plan = params.plan;
  if (threadIdx.x < kStripShareSlots) {
    shared.posted[threadIdx.x].init(1);
    if (threadIdx.x < kMostStripStages) {
      shared.full[threadIdx.x].init(kLoaderWarps);
      shared.empty[threadIdx.x].init(kStripMmaWarps);
    }
    if (threadIdx.x == 0) {
      shared.routed.init(1);
      shared.half_met.init(1);
    }
    fence_barrier_init();
  }
  warm_up<kStripThreads>(params, sizeof(StripJob));
  // Or they would queue behind the guessed weights. A block takes a token.
  if (const Rows &logits = params.route.logits; static_cast<int>(blockIdx.x) < logits.rows) {
    const int size = size_of(logits.dtype);
    for (int byte = static_cast<int>(threadIdx.x) * 32; byte < logits.cols * size;
         byte += kStripThreads * 32) {
      prefetch_value(static_cast<const char *>(logits.data) + blockIdx.x * logits.stride * size +
                     byte);
    }
  }
  for (int byte = plan.masks_offset + static_cast<int>(threadIdx.x) * 16; byte < plan.shared_bytes;
       byte += kStripThreads * 16) {
    *reinterpret_cast<uint4 *>(shared.at(byte)) = {};
  }
  __syncthreads();
}

__device__ __forceinline__ void multiply_shares(const StripParams &params, StripShared &shared,
                                                int warp) {
  Rendezvous &rendezvous = params.counters->first;
  // Of the warp that is the last to get a strip.
  const bool speaks = threadIdx.x == kStripMmaThreads - 1;
  int left_earlier = 0;
  StripMultiplier multiplier(params, shared, warp);
  sync_threads(kRoutesReady, kStripThreads); // for the columns and the weights
#pragma unroll 1
  for (unsigned posts = 0;; ++posts) {
    const StripShare share = shared.await_share(posts);
    multiplier.run(share, [&] {
      // combine reads the routes once any one thread of each block has allowed it, and that makes
      // nothing visible. This covers all that came before kRoutesReady, and the meeting hides it.
      if (blockIdx.x == 0 && threadIdx.x == 0) {
        __threadfence();
      }
      if (speaks) {
        await_jobs(rendezvous, params.plan.blocks / 2);
        shared.half_met.arrive();
        await_jobs(rendezvous, params.plan.blocks);
        left_earlier = start_leaving(rendezvous);
      }
      sync_threads(kAmongStripWarps, kStripMmaThreads);
      allow_next_kernel(); // not before, or it would sit on the SMs that max_sms keeps free
    });
    if (share.pass == kPlain) {
      break;
    }
    sync_threads(kAmongStripWarps, kStripMmaThreads);
    if (speaks) {
      finish_jobs(rendezvous, 1);
    }
  }
  if (speaks) {
    reset_if_last(rendezvous, left_earlier, params.plan.blocks);
  }
}

// The registers that are left let the blocks of combine wait beside these.
__global__ void __maxnreg__(96) multiply_strips(const __grid_constant__ StripParams params) {
  extern __shared__ StripShared strip_shared[];
  StripShared &shared = strip_shared[0];
  const int tokens = params.route.ids.rows;
  const int warp = warp_index();
  prepare(params, shared);
  if (warp == kWarps - 1 && warp >= tokens && lane_index() == 0) {
    prefetch_guess(params.guess, shared.routed);
  }
  __syncwarp();
  wait_for_previous_kernel();

  ChunkLoader loader(params, shared, warp - kStripMmaWarps);
  const int claimed = loader.claim();
  TokenRouter router(params, shared, warp);
  if (warp < tokens) {
    router.choose();
  }
  if (threadIdx.x == 0) {
    shared.routed.arrive();
  }
  __syncthreads();
  if (warp >= kStripMmaWarps) {
    loader.start_ahead();
  }
  const int visits = list_visits(params, shared);
  if (warp < tokens) {
    router.weigh();
  }
  const bool gates_early = params.banks[kSharedPart].passes[kPlain].weighs_outputs();
  if (warp < kStripMmaWarps) {
    list_columns(params, shared, visits);
    if (gates_early && static_cast<int>(blockIdx.x) < params.plan.parts[kRoutedPart].first_block) {
#pragma unroll 1
      for (int token = warp; token < tokens; token += kStripMmaWarps) {
        weigh_shared_expert(
            {params.shared_gate.input, params.shared_gate.gate, shared.shared_weights}, token);
      }
    }
    multiply_shares(params, shared, warp);
    return;
  }
  arrive_threads(kRoutesReady, kStripThreads);
  loader.run(claimed, visits);
  if (warp == kWarps - 1 && params.shared_gate.gate != nullptr && !gates_early) {
    for (int token = static_cast<int>(blockIdx.x); token < tokens; token += params.plan.blocks) {
      weigh_shared_expert(params.shared_gate, token);
    }
  }
}

} // namespace

void load_strip_kernel(Kernels &kernels) { kernels.load(multiply_strips, kMostSharedBytes); }

void launch_strips(const StripParams &params, const Stream &stream) {
  launch(multiply_strips,
         {.blocks = params.plan.blocks,
          .threads = kStripThreads,
          .shared_bytes = static_cast<size_t>(params.plan.shared_bytes)},
         stream, params);
}

} // namespace moekern::cuda::sm90
