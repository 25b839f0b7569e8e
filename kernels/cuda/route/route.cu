// Routing on its own: a warp takes a token, or in a large batch with few experts, several.
#include "kernels/cuda/route/in_registers.cuh"
#include "kernels/cuda/route/in_shared.cuh"
#include "kernels/cuda/route/route.h"
#include "moekern.h"

#include <mutex>

namespace moekern::cuda {
namespace {

constexpr int warps_for(int architecture) { return is_roomy(architecture) ? 4 : 2; }
constexpr int kWarps = warps_for(kArchitecture); // for device code

size_t shared_bytes(int experts, const Kernels &kernels) {
  return sizeof(uint32_t) * warps_for(kernels.architecture()) * shared_router_words(experts);
}

// For more types than a plan holds. A run allocates nothing, so the table travels in the launch.
struct ManyTypesJob : RouteJob {
  Contest contests[MOEKERN_MAX_EXPERTS];
};

// Returns the warp's number in the grid, once the kernel may start.
__device__ int begin(const RouteJob &job) {
  allow_next_kernel();
  const int warp = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  warm_up(job);
  wait_for_previous_kernel();
  return warp;
}

template <bool kRecipes>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_few_experts(const __grid_constant__ RouteJob job) {
  if (const int token = begin(job); token < job.logits.rows) {
    route_in_registers<kRecipes>(job, token);
  }
}

template <int kIndex = 0> __device__ void route_sharing_warp(const RouteJob &job, int warp) {
  constexpr WarpShare kShare = kWarpShares[kIndex];
  constexpr int kTokens = kWarpSize / kShare.lanes;
  if constexpr (kIndex + 1 < kWarpShares.size()) {
    if (!kShare.suits(job)) {
      return route_sharing_warp<kIndex + 1>(job, warp);
    }
  }
  // Lanes past the last token route that again, but store nothing.
  const int own = warp * kTokens + lane_index() / kShare.lanes;
  const int token = min(own, job.logits.rows - 1);
  Choices<false, kShare.lanes> choices(job, token);
  choices.choose(job.plan.contests, [&](Scores &scores, const Contest &contest) {
    return RegisterRouter<kShare.keys, false, kShare.lanes, kShare.run>(scores, contest)
        .choose(job.ranked, token);
  });
  if (const float weight = choices.weigh(); own == token) {
    choices.store(choices.id(), weight);
  }
}

__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_many_tokens(const __grid_constant__ RouteJob job) {
  route_sharing_warp(job, begin(job));
}

__device__ const Contest *contests_of(const RouteJob &job) { return job.plan.contests; }
__device__ const Contest *contests_of(const ManyTypesJob &job) { return job.contests; }

template <class Job>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_many_experts(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) uint32_t routing_shared[];
  uint32_t *own = routing_shared + warp_index() * shared_router_words(job.logits.cols);
  if (const int token = begin(job); token < job.logits.rows) {
    Choices choices(job, token);
    choices.choose(contests_of(job), [&](Scores &scores, const Contest &contest) {
      return SharedRouter(scores, contest, own).choose(job.ranked, token);
    });
    choices.store(choices.id(), choices.weigh());
  }
}

} // namespace

void load_route_kernels(Kernels &kernels) {
  kernels.load(route_few_experts<false>);
  kernels.load(route_few_experts<true>);
  kernels.load(route_many_tokens);
  kernels.load(route_many_experts<RouteJob>, shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
  kernels.load(route_many_experts<ManyTypesJob>, shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
}

void launch_route(const RouteJob &job, const Stream &stream) {
  const int warps = warps_for(stream.kernels.architecture());
  const int tokens = tokens_per_warp(job);
  Grid grid{.blocks = ceil_div(job.logits.rows, warps * tokens), .threads = warps * kWarpSize};
  if (tokens > 1) {
    launch(route_many_tokens, grid, stream, job);
    return;
  }
  if (job.plan.in_registers()) {
    launch(job.plan.has_recipe ? route_few_experts<true> : route_few_experts<false>, grid, stream,
           job);
    return;
  }
  grid.shared_bytes = shared_bytes(job.logits.cols, stream.kernels);
  if (job.routing.types <= RouterPlan::kMostTypes) {
    launch(route_many_experts<RouteJob>, grid, stream, job);
    return;
  }
  static std::mutex mutex;
  static ManyTypesJob typed; // too large for the caller's stack; the launch copies it
  const std::scoped_lock lock(mutex);
  static_cast<RouteJob &>(typed) = job;
  for (int type = 0; type < job.routing.types; ++type) {
    typed.contests[type] = contest_of(job.routing, job.logits.cols, type);
  }
  launch(route_many_experts<ManyTypesJob>, grid, stream, typed);
}

} // namespace moekern::cuda
