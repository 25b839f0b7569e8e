// Routing on its own: a warp takes a token.
#include "kernels/cuda/route_in_registers.cuh"
#include "kernels/cuda/route_in_shared.cuh"
#include "kernels/cuda/stages.h"
#include "moekern.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = 4;

size_t shared_bytes(int experts) {
  return sizeof(uint32_t) * kWarps * SharedRouter::shared_words(experts);
}

struct RouteParams : RouteCall {
  RouterPlan plan;
};

template <bool kInRegisters>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route(const __grid_constant__ RouteParams params) {
  extern __shared__ __align__(16) uint32_t routing_shared[];
  allow_next_kernel();
  const int warp = warp_index();
  const int token = static_cast<int>(blockIdx.x) * kWarps + warp;
  warm_up(params);
  wait_for_previous_kernel();
  if (token >= params.logits.rows) {
    return;
  }
  if constexpr (kInRegisters) {
    route_in_registers(params, params.plan, token);
  } else {
    const int experts = params.logits.cols;
    Scores scores{params.routing};
    SharedRouter router(scores, experts,
                        routing_shared + warp * SharedRouter::shared_words(experts));
    store_choices(params, token, router.choose(params.logits, token), scores);
  }
}

} // namespace

void load_route_kernels(Kernels &kernels) {
  kernels.load(route<true>);
  kernels.load(route<false>, shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_route(const RouteCall &call, const Stream &stream) {
  const RouterPlan plan = plan_router(call.logits.cols, call.routing.groups);
  launch(plan.in_registers() ? route<true> : route<false>,
         {.blocks = ceil_div(call.logits.rows, kWarps),
          .threads = kWarps * kWarpSize,
          .shared_bytes = plan.in_registers() ? 0 : shared_bytes(call.logits.cols)},
         stream, {call, plan});
}

} // namespace moekern::cuda
