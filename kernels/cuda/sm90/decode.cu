// A whole layer in one launch, for a few routes. Every block routes the tokens itself, and all
// blocks share each GEMM equally, in strips of 8 weight rows. For down, a block takes the same
// channels of every route, so it can finish their sum alone. The one exchange between blocks, of
// the activations, is hidden behind the loading of down's weights.
//
// Warps   0-3 multiply; 4 loads weights; 5 on route a token each. All but 4 lay out operands.
// Memory  up to 6 stages of 64 rows by 512 bytes, and the operand: see DecodePlan.
// Sums    as in gemm.cu and combine.cu, bit for bit.
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/sm90/decode_load.cuh"
#include "kernels/cuda/sm90/decode_multiply.cuh"

namespace moekern::cuda::sm90 {
namespace {

constexpr int kWorkers = kDecodeThreads - kWarpSize;

__device__ void init_barriers(DecodeShared &shared, bool copies_scales) {
  const int lane = lane_index();
  if (lane < kMostDecodeStages) {
    shared.full[lane].init(copies_scales ? 1 + kWarpSize : 1);
    shared.empty[lane].init(kWarpGroupSize / kWarpSize);
  }
  if (lane < kShareSlots) {
    shared.posted[lane].init(1);
  }
  if (lane == 0) {
    shared.down_may_load.init(1);
  }
  fence_barrier_init();
}

// The loader needs only the ids, so it is told of them before the weights are worked out.
__device__ void route_token(const DecodeParams &params, DecodeShared &shared, int token) {
  const LayerCall &call = params.call;
  const int slot = lane_index();
  const bool has_slot = slot < params.routing.top_k;
  const int route = token * params.routing.top_k + slot;
  Scores scores{params.routing};
  int expert = -1;
  if (call.logits.present()) {
    expert = choose_in_registers(params.router, scores, call.logits, token);
  } else if (has_slot) {
    expert = load_expert(call.ids, token, slot, params.shape.experts);
  }
  if (has_slot) {
    shared.experts[route] = expert;
  }
  __syncwarp();
  arrive_threads(kRouted, (params.plan.input.rows + 1) * kWarpSize);
  float weight = 0.0F;
  if (call.logits.present()) {
    weight = scores.weigh(call.logits, token, expert);
  } else if (has_slot) {
    weight = call.weights.row<float>(token)[slot];
  }
  if (has_slot) {
    shared.weights[route] = weight;
  }
}

// Tells all blocks that this one's shares are stored, and waits for all others. By the MMA warps.
__device__ void exchange(const DecodeParams &params, DecodeShared &shared, int shares) {
  sync_threads(kAmongMmaWarps, kWarpGroupSize);
  if (threadIdx.x == 0) {
    finish_jobs(*params.rendezvous, shares);
    await_jobs(*params.rendezvous, params.plan.shares_before_down);
    shared.down_may_load.arrive();
    await_jobs(*params.rendezvous, params.plan.shares);
  }
  __syncwarp();
}

// A thread of the MMA warps takes two channels of one token.
__device__ void combine(const DecodeParams &params, DecodeShared &shared, const OwnRuns &runs) {
  const DecodePlan &plan = params.plan;
  const int top_k = params.routing.top_k;
  const int token = static_cast<int>(threadIdx.x / 4 % kMostDecodeTokens);
  const int channel = static_cast<int>(threadIdx.x % 4) * 2;
  for (int run = static_cast<int>(threadIdx.x / kWarpSize); run < runs.count; run += 4) {
    if (token >= plan.input.rows) {
      return;
    }
    const uint16_t *results = shared.results(plan) + run * plan.places * kStripRows + channel;
    float2 sums = {};
#pragma unroll 4
    for (int route = token * top_k; route < (token + 1) * top_k; ++route) {
      const uint32_t pair = *reinterpret_cast<const uint32_t *>(results + route * kStripRows);
      const float weight = shared.weights[route];
      const bool present = shared.experts[route] >= 0;
      sums.x = present ? add_route(sums.x, weight, low_bf16(pair)) : sums.x;
      sums.y = present ? add_route(sums.y, weight, high_bf16(pair)) : sums.y;
    }
    *reinterpret_cast<uint32_t *>(params.call.output.row<uint16_t>(token) +
                                  (runs.first + run) * kStripRows + channel) =
        pack_bf16(sums.x, sums.y);
  }
}

template <DType kType>
__device__ void work(const DecodeParams &params, DecodeShared &shared, int warp) {
  using Activation = std::conditional_t<kType == DType::e4m3, float, uint16_t>;
  const DecodePlan &plan = params.plan;
  const int tokens = plan.input.rows;
  const bool multiplies = warp < kLoaderWarp;
  const int worker = static_cast<int>(threadIdx.x) - (multiplies ? 0 : kWarpSize);
  StackMultiplier<kType> multiplier(params, shared, warp);

  if (!multiplies && warp < kFirstRoutingWarp + tokens) {
    route_token(params, shared, warp - kFirstRoutingWarp);
  } else {
    const Rows &input = params.call.input;
    const int threads = kWorkers - tokens * kWarpSize;
    fill_operand<kType>(shared, plan, plan.input, input.row<const uint16_t>(0), input.stride,
                        input.cols, multiplies ? worker : worker - tokens * kWarpSize, threads);
    sync_threads(kInputReady, threads);
  }
  if (multiplies) {
    exchange(params, shared, multiplier.run_gate_up());
  }
  sync_threads(kAmongWorkers, kWorkers);
  allow_next_kernel(); // not before, or it would sit on the SMs that max_sms keeps free
  fill_operand<kType>(shared, plan, plan.activations,
                      static_cast<const Activation *>(params.activations), params.shape.width,
                      params.shape.width, worker, kWorkers);
  sync_threads(kAmongWorkers, kWorkers);
  if (multiplies) {
    const OwnRuns runs(params);
    multiplier.run_down(runs);
    sync_threads(kAmongMmaWarps, kWarpGroupSize);
    combine(params, shared, runs);
  } else if (worker == kWorkers - 1) {
    leave(*params.rendezvous, static_cast<int>(gridDim.x));
  }
}

template <DType kType>
__global__ void __launch_bounds__(kDecodeThreads, 1)
    decode(const __grid_constant__ DecodeParams params) {
  extern __shared__ DecodeShared decode_shared[];
  DecodeShared &shared = decode_shared[0];
  const int warp = warp_index();
  if (warp == kDecodeThreads / kWarpSize - 1) {
    init_barriers(shared, kType == DType::e4m3);
  } else if (warp == kDecodeThreads / kWarpSize - 2 && lane_index() < 3) {
    prefetch_map(params.matrices[lane_index()].map);
  }
  warm_up(params);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp == kLoaderWarp) {
    StripLoader<kType>(params, shared).run();
  } else {
    work<kType>(params, shared, warp);
  }
}

auto kernel_for(DType weights) {
  return weights == DType::e4m3 ? decode<DType::e4m3> : decode<DType::bf16>;
}

} // namespace

void load_decode_kernels(Kernels &kernels) {
  kernels.load(kernel_for(DType::bf16), kMostSharedBytes);
  kernels.load(kernel_for(DType::e4m3), kMostSharedBytes);
}

void launch_decode(const DecodeParams &params, const Stream &stream) {
  launch(kernel_for(params.shape.weights),
         {.blocks = params.plan.blocks,
          .threads = kDecodeThreads,
          .shared_bytes = static_cast<size_t>(params.plan.shared_bytes)},
         stream, params);
}

} // namespace moekern::cuda::sm90
