// Routing and input quantisation: the first blocks route a token per warp, and the others quantise
// up to 1024 channels of a row per warp.
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/route_in_shared.cuh"
#include "kernels/cuda/stages.h"
#include "moekern.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLoadsPerLane = 4;
constexpr int kChannelsPerWarp = kLoadsPerLane * kWarpSize * 8;

size_t shared_bytes(int experts) {
  return sizeof(uint32_t) * kWarps * SharedRouter::shared_words(experts);
}

template <bool kInRegisters>
__device__ void route_token(const RouteCall &call, const RouterPlan &plan, int token, int warp) {
  extern __shared__ __align__(16) uint32_t routing_shared[];
  Scores scores{call.routing};
  const int experts = call.logits.cols;
  const int expert =
      kInRegisters
          ? choose_in_registers(plan, scores, call.logits, token)
          : SharedRouter(scores, experts, routing_shared + warp * SharedRouter::shared_words(experts))
                .choose(call.logits, token);
  const float weight = scores.weigh(call.logits, token, expert);
  const int slot = lane_index();
  if (slot >= call.routing.top_k) {
    return;
  }
  if (call.ids.dtype == DType::i64) {
    call.ids.row<int64_t>(token)[slot] = expert;
  } else {
    call.ids.row<int32_t>(token)[slot] = expert;
  }
  call.weights.row<float>(token)[slot] = weight;
}

__device__ void quantize_channels(const QuantizeCall &call, int row, int first) {
  const auto channel_of = [&](int i) { return first + (i * kWarpSize + lane_index()) * 8; };
  uint4 loaded[kLoadsPerLane] = {};
#pragma unroll
  for (int i = 0; i < kLoadsPerLane; ++i) {
    if (channel_of(i) < call.input.cols) {
      loaded[i] = __ldcs(reinterpret_cast<uint4 *>(call.input.row<uint16_t>(row) + channel_of(i)));
    }
  }
#pragma unroll
  for (int i = 0; i < kLoadsPerLane; ++i) {
    const int channel = channel_of(i);
    float scale;
    const uint2 values = quantize_block(loaded[i], scale);
    if (channel < call.input.cols) {
      *reinterpret_cast<uint2 *>(call.output.row<char>(row) + channel) = values;
      if (channel % kScaleBlock == 0) {
        call.scales.row<float>(row)[channel / kScaleBlock] = scale;
      }
    }
  }
}

struct RouteParams {
  RouteCall route;
  RouterPlan plan;
  QuantizeCall quantize;
};

template <bool kInRegisters>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_and_quantize(const __grid_constant__ RouteParams params) {
  const auto &[route, plan, quantize] = params;
  allow_next_kernel();
  const int warp = warp_index();
  const int job = static_cast<int>(blockIdx.x) * kWarps + warp;
  warm_up(params);
  wait_for_previous_kernel();
  if (job < route.logits.rows) {
    route_token<kInRegisters>(route, plan, job, warp);
    return;
  }
  const int piece = job - route.logits.rows;
  const int pieces_per_row = ceil_div(quantize.input.cols, kChannelsPerWarp);
  if (piece < quantize.input.rows * pieces_per_row) {
    quantize_channels(quantize, piece / pieces_per_row, piece % pieces_per_row * kChannelsPerWarp);
  }
}

} // namespace

void load_route_kernels() {
  load_kernel(route_and_quantize<true>, 0);
  load_kernel(route_and_quantize<false>, shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_route_and_quantize(const RouteCall &route, const QuantizeCall &quantize,
                               const Stream &stream) {
  const int jobs =
      route.logits.rows + quantize.input.rows * ceil_div(quantize.input.cols, kChannelsPerWarp);
  if (jobs > 0) {
    const RouterPlan plan = plan_router(route.logits.cols, route.routing.groups);
    launch(plan.in_registers() ? route_and_quantize<true> : route_and_quantize<false>,
           {.blocks = ceil_div(jobs, kWarps),
            .threads = kWarps * kWarpSize,
            .shared_bytes = plan.in_registers() ? 0 : shared_bytes(route.logits.cols)},
           stream, {route, plan, quantize});
  }
}

} // namespace moekern::cuda
