// Routing and input quantisation. A block takes four rows, a warp each, and either routes them or
// quantises 1024 of their channels. The two kinds alternate, since one is bound by arithmetic and
// the other by memory.
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/route_in_shared.cuh"
#include "kernels/cuda/stages.h"
#include "moekern.h"

#include <algorithm>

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
  const int expert = kInRegisters
                         ? choose_in_registers(plan, scores, call.logits, token)
                         : SharedRouter(scores, experts,
                                        routing_shared + warp * SharedRouter::shared_words(experts))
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
  int rows;
  unsigned blocks_per_row;
};

template <bool kInRegisters>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_and_quantize(const __grid_constant__ RouteParams params) {
  allow_next_kernel();
  const int warp = warp_index();
  const int row = static_cast<int>(blockIdx.x / params.blocks_per_row) * kWarps + warp;
  const int piece = static_cast<int>(blockIdx.x % params.blocks_per_row) -
                    (params.route.logits.present() ? 1 : 0);
  warm_up(params);
  wait_for_previous_kernel();
  if (row >= params.rows) {
    return;
  }
  if (piece < 0) {
    route_token<kInRegisters>(params.route, params.plan, row, warp);
  } else {
    quantize_channels(params.quantize, row, piece * kChannelsPerWarp);
  }
}

} // namespace

void load_route_kernels(Kernels &kernels) {
  kernels.load(route_and_quantize<true>);
  kernels.load(route_and_quantize<false>, shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_route_and_quantize(const RouteCall &route, const QuantizeCall &quantize,
                               const Stream &stream) {
  const int rows = std::max(route.logits.rows, quantize.input.rows);
  const int blocks_per_row =
      (route.logits.present() ? 1 : 0) + ceil_div(quantize.input.cols, kChannelsPerWarp);
  if (rows > 0) {
    const RouterPlan plan = plan_router(route.logits.cols, route.routing.groups);
    launch(plan.in_registers() ? route_and_quantize<true> : route_and_quantize<false>,
           {.blocks = ceil_div(rows, kWarps) * blocks_per_row,
            .threads = kWarps * kWarpSize,
            .shared_bytes = plan.in_registers() ? 0 : shared_bytes(route.logits.cols)},
           stream, {route, plan, quantize, rows, static_cast<unsigned>(blocks_per_row)});
  }
}

} // namespace moekern::cuda
