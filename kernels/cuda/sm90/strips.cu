// Routing and both GEMMs of expanded weights in one launch, for a few tokens. Expanding takes most
// of an SM's issue slots, and only many independent warps can fill those.
//
// Work    all blocks take equal shares of gate/up, meet, and take equal shares of down, whose first
//         weights load during the meeting. A warp multiplies one strip of 16 rows at a time.
// Memory  a ring for each warp, and the rows that the strips meet: see StripPlan.
// Sums    as in gemm_kernel.cuh, bit for bit.
#include "kernels/cuda/activate_values.cuh"
#include "kernels/cuda/rendezvous.cuh"
#include "kernels/cuda/shared_gate.cuh"
#include "kernels/cuda/sm90/strips_stream.cuh"

namespace moekern::cuda::sm90 {
namespace {

// More would only hold up the activations.
constexpr int kSlotsBeforeMeeting = 2;

__device__ int pitch_of(const Pass &pass) {
  return resident_pitch(pass.steps * packing::kStepCols);
}

// Starts the copy of a row of the pass's input to resident row `place`. The whole block calls it.
__device__ void copy_row(const StripPlan &plan, StripShared &shared, const Pass &pass, int row,
                         int place) {
  const int pitch = pitch_of(pass);
  const uint32_t destination = shared_address(shared.at(plan.rows_offset + place * pitch));
#pragma unroll 1
  for (int byte = static_cast<int>(threadIdx.x) * 16; byte < pitch; byte += kStripThreads * 16) {
    copy_16_if(true, destination + byte, pass.input.row(row) + byte,
               pass.input.holds(byte) ? 16 : 0);
  }
}

// Those of the share's visits, each in `visit_routes` places.
__device__ void copy_activations(const StripPlan &plan, StripShared &shared,
                                 const StripShare &share) {
  const int first = share.visit_of(share.first);
#pragma unroll 1
  for (int visit = first; visit * share.units_per_visit < share.end && share.first < share.end;
       ++visit) {
    const int own = share.visits.route(visit, lane_index() % kMostVisitRoutes);
#pragma unroll 1
    for (int column = 0; column < plan.visit_routes; ++column) {
      const int route = __shfl_sync(kAllLanes, own, column);
      if (route < 0) {
        break;
      }
      copy_row(plan, shared, share.pass, route, (visit - first) * plan.visit_routes + column);
    }
  }
}

// The resident row that this lane points load_matrices at. Spare columns repeat the first.
__device__ int own_place(const StripPlan &plan, const StripShare &share, int visit,
                         bool activates) {
  const int wanted = lane_index() % kMostVisitRoutes;
  const int column = share.visits.route(visit, wanted) >= 0 ? wanted : 0;
  return activates ? share.visits.token(share.visits.route(visit, column))
                   : (visit - share.visit_of(share.first)) * plan.visit_routes + column;
}

__device__ __forceinline__ void run_units(const StripParams &params, StripShared &shared,
                                          const GemmBank &bank, const StripShare &share,
                                          StripStream &stream, bool activates, int warp) {
  const Pass &pass = share.pass;
  const int lane = lane_index();
#pragma unroll 1
  for (int unit = share.own_first, round = 0; unit < share.end; unit += share.stride, ++round) {
    const VisitStrip strip(share, unit);
    const RowTerms terms[2] = {
        load_row_terms(share.weights, strip.expert, strip.row + lane / 4),
        load_row_terms(share.weights, strip.expert, strip.row + lane / 4 + 8)};
    const uint32_t tokens = shared_address(shared.at(params.plan.rows_offset)) + lane / 8 * 16 +
                            own_place(params.plan, share, strip.visit, activates) * pitch_of(pass);
    float sums[4] = {};
    visit_policy(pass.format, params.f16,
                 [&]<class Policy>(Policy) { stream.multiply<Policy>(strip, tokens, sums); });

    const int routes[2] = {share.visits.route(strip.visit, lane % 4 * 2),
                           share.visits.route(strip.visit, lane % 4 * 2 + 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] =
          terms[i / 2].adjust(sums[i], pass.weighs ? shared.weights[max(routes[i % 2], 0)] : 1.0F);
    }
    float4 up = {};
    if (pass.gated) {
      float4 &passed = shared.ups[round % 2][warp / 2][lane];
      if (warp % 2 == 1) {
        passed = {sums[0], sums[1], sums[2], sums[3]};
      }
      sync_threads(1 + warp / 2, 2 * kWarpSize);
      if (warp % 2 == 1) {
        continue;
      }
      up = passed;
    }
    if (activates) {
      const float ups[] = {up.x, up.y, up.z, up.w};
      activate_values<4>(bank.activator, pass.gated, sums, ups);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (routes[i % 2] >= 0) {
        const int row = routes[i % 2] + (activates ? 0 : bank.first_output_row);
        reinterpret_cast<uint16_t *>(
            pass.output.row(row))[pass.first_row + strip.row + lane / 4 + i / 2 * 8] =
            Half{params.f16}.pack(sums[i], 0.0F);
      }
    }
  }
}

__device__ void prepare(const StripParams &params, StripShared &shared) {
  const StripPlan &plan = params.plan;
  if (threadIdx.x < kStripWarps * kMostSlots) {
    shared.full[threadIdx.x / kMostSlots][threadIdx.x % kMostSlots].init(1);
    fence_barrier_init();
  }
  for (int byte = plan.masks_offset + static_cast<int>(threadIdx.x) * 16; byte < plan.shared_bytes;
       byte += kStripThreads * 16) {
    *reinterpret_cast<uint4 *>(shared.at(byte)) = {};
  }
  warm_up<kStripThreads>(params, sizeof(StripJob));
  __syncthreads();
}

__global__ void __launch_bounds__(kStripThreads, 1)
    multiply_strips(const __grid_constant__ StripParams params) {
  extern __shared__ StripShared strip_shared[];
  StripShared &shared = strip_shared[0];
  const StripPlan &plan = params.plan;
  const int tokens = params.route.ids.rows;
  const int warp = warp_index();
  const bool claims = threadIdx.x == kStripThreads - 1;
  Rendezvous &rendezvous = params.counters->first;
  prepare(params, shared);
  wait_for_previous_kernel();

  int claimed = claims ? claim_job(rendezvous) : 0;
#pragma unroll 1
  for (int token = warp; token < tokens; token += kStripWarps) {
    route_token(params, shared, token);
  }
  if (claims) {
    shared.share = claimed;
  }
  __syncthreads();
  const int routed_visits = list_visits(params, shared);

  unsigned phases = 0;
#pragma unroll 1
  for (bool first_round = true;; first_round = false) {
    const int number = uniform(shared.share);
    const bool activates = number < plan.blocks;
    const int place = activates ? number : static_cast<int>(blockIdx.x);
    const bool routed = place >= plan.shared_blocks;
    const int part = routed ? kRoutedPart : kSharedPart;
    const Visits visits{shared, routed,
                        routed ? routed_visits : ceil_div(tokens, int{kMostVisitRoutes}), tokens};
    const StripShare share(
        params, part, activates ? kActivated : kPlain, routed ? place - plan.shared_blocks : place,
        routed ? plan.blocks - plan.shared_blocks : plan.shared_blocks, visits, warp);
    if (first_round && activates) {
#pragma unroll 1
      for (int token = 0; token < tokens; ++token) {
        copy_row(plan, shared, share.pass, token, token);
      }
    }
    StripStream stream(plan, shared, share, warp, phases);
    stream.fill(activates ? kMostSlots : kSlotsBeforeMeeting);
    if (first_round) {
      list_columns(params, shared, routed_visits);
      // By now every share is usually claimed, and knowing so saves a round trip under load.
      claimed = claims ? load_relaxed(&rendezvous.claimed) : 0;
    }
    if (!activates) {
      if (claims) {
        await_jobs(rendezvous, plan.blocks);
      }
      __syncthreads();
      allow_next_kernel(); // not before, or it would sit on the SMs that max_sms keeps free
      copy_activations(plan, shared, share);
      stream.fill(kMostSlots);
    }
    wait_for_copies();
    __syncthreads();
    run_units(params, shared, params.banks[part], share, stream, activates, warp);
    if (!activates) {
      break;
    }
    if (claims) {
      shared.share = claimed >= plan.blocks ? claimed : claim_job(rendezvous);
    }
    __syncthreads();
    if (claims) {
      finish_jobs(rendezvous, 1);
    }
  }
  if (params.shared_gate.gate != nullptr) {
    for (int token = static_cast<int>(blockIdx.x) + warp * plan.blocks; token < tokens;
         token += kStripWarps * plan.blocks) {
      weigh_shared_expert(params.shared_gate, token);
    }
  }
  if (claims) {
    leave(rendezvous, plan.blocks);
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
