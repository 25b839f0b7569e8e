// Routing on its own: a warp takes a token.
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

// Returns this warp's token, once the kernel may start.
__device__ int begin(const RouteJob &job) {
  allow_next_kernel();
  const int token = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  warm_up(job);
  wait_for_previous_kernel();
  return token;
}

template <bool kRecipes>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    route_few_experts(const __grid_constant__ RouteJob job) {
  if (const int token = begin(job); token < job.logits.rows) {
    route_in_registers<kRecipes>(job, token);
  }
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
  kernels.load(route_many_experts<RouteJob>, shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
  kernels.load(route_many_experts<ManyTypesJob>, shared_bytes(MOEKERN_MAX_EXPERTS, kernels));
}

void launch_route(const RouteJob &job, const Stream &stream) {
  const int warps = warps_for(stream.kernels.architecture());
  Grid grid{.blocks = ceil_div(job.logits.rows, warps), .threads = warps * kWarpSize};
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
