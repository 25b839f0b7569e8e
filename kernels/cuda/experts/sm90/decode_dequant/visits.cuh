// How each block of the dequantising decode kernel gets from logits to the same list of visits,
// with no sort. A visit is an expert with up to 8 of its routes.
#pragma once

#include "kernels/cuda/experts/sm90/decode_dequant/shared.cuh"
#include "kernels/cuda/route/in_registers.cuh"

namespace moekern::cuda::sm90 {

// One warp's token. The first loads wait for its experts, but not for their weights.
class TokenRouter {
public:
  __device__ TokenRouter(const DequantJob &job, DequantShared &shared, int token)
      : job_(job), routing_(job.route), shared_(shared), choices_(job.route, token), token_(token) {
  }

  // The masks start as zeros.
  __device__ void choose() {
    int64_t id = kNoExpert;
    if (routing_.logits.present()) {
      choose_in_registers(choices_, routing_, token_);
      id = id_ = choices_.id();
    } else if (choices_.has_slot()) {
      id = routing_.ids.index(token_, lane_index());
    }
    if (choices_.has_slot()) {
      const int expert = job_.meaning.resolve(id);
      shared_.experts[route()] = static_cast<int16_t>(expert);
      shared_.tokens[route()] = static_cast<uint8_t>(token_);
      if (expert >= 0) {
        atomicOr(shared_.mask(job_.plan, expert) + route() / 32, 1U << route() % 32);
      }
    }
  }

  // The first block also stores the routes, for combine.
  __device__ void weigh() const {
    const Pass(&passes)[2] = job_.banks[kRoutedPart].passes;
    const bool stores = blockIdx.x == 0;
    if (!stores && passes[kGateUp].weighing == Weighing::none && !passes[kDown].weighs_outputs()) {
      return;
    }
    float weight = 1.0F;
    if (routing_.logits.present()) {
      weight = choices_.weigh();
      if (stores) {
        choices_.store(id_, weight);
      }
    } else if (choices_.has_slot()) {
      weight = routing_.weights.row<float>(token_)[lane_index()];
    }
    if (choices_.has_slot()) {
      shared_.weights[route()] = weight;
      if (const int expert = shared_.experts[route()]; stores) {
        job_.positions[route()] = expert >= 0 ? static_cast<int>(route()) : expert;
      }
    }
  }

private:
  __device__ unsigned route() const { return token_ * routing_.routing.top_k + lane_index(); }

  const DequantJob &job_;
  const RouteJob &routing_;
  DequantShared &shared_;
  Choices<> choices_;
  int token_;
  int id_ = kNoExpert;
};

// The whole block calls it, after a barrier, and gets the number of visits. A thread takes a route.
__device__ inline int list_visits(const DequantJob &job, DequantShared &shared) {
  const DequantPlan &plan = job.plan;
  const int route = static_cast<int>(threadIdx.x);
  const int warp = route / kWarpSize;
  const int expert = route < job.route.ids.rows * job.route.ids.cols ? shared.experts[route] : -1;
  const uint32_t *mask = shared.mask(plan, max(expert, 0));
  unsigned earlier = 0;
#pragma unroll 1
  for (int word = 0; word <= warp && expert >= 0; ++word) {
    earlier += __popc(mask[word] & (word < warp ? ~0U : lanes_below()));
  }
  const bool leads = expert >= 0 && (earlier & (plan.visit_routes() - 1)) == 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  if (warp < kMostDequantRoutes / kWarpSize && lane_index() == 0) {
    shared.warp_visits[warp] = __popc(leaders);
  }
  __syncthreads();
  const int count = lane_index() < plan.mask_words ? shared.warp_visits[lane_index()] : 0;
  const int before = __reduce_add_sync(kAllLanes, lane_index() < warp ? count : 0);
  if (leads) {
    shared.leaders[before + __popc(leaders & lanes_below())] = static_cast<uint8_t>(route);
  }
  const int visits = __reduce_add_sync(kAllLanes, count);
  __syncthreads();
  return visits;
}

// Fills in the visits' columns, which the first loads of weights need not wait for.
__device__ inline void list_columns(const DequantJob &job, DequantShared &shared, int visits) {
  if (static_cast<int>(threadIdx.x) >= visits) {
    return;
  }
  const int leader = shared.leaders[threadIdx.x];
  const uint32_t *mask = shared.mask(job.plan, shared.experts[leader]);
  uint8_t *columns = shared.columns[threadIdx.x];
  *reinterpret_cast<uint2 *>(columns) = {leader * 0x01010101U, leader * 0x01010101U};
  int word = leader / 32;
  uint32_t bits = mask[word] & ~1U << leader % 32;
#pragma unroll 1
  for (int column = 1; column < job.plan.visit_routes();) {
    if (bits != 0) {
      columns[column++] = static_cast<uint8_t>(word * 32 + __ffs(bits) - 1);
      bits &= bits - 1;
    } else if (++word < job.plan.mask_words) {
      bits = mask[word];
    } else {
      return;
    }
  }
}

// Negative if the column has none.
__device__ inline int route_in(const DequantJob &job, const DequantShared &shared, int part,
                               int visit, int column) {
  if (part == kSharedPart) {
    const int token = visit * kMostVisitRoutes + column;
    return token < job.route.ids.rows ? token : -1;
  }
  const int found = shared.columns[visit][column];
  return column == 0 || found != shared.leaders[visit] ? found : -1;
}

} // namespace moekern::cuda::sm90
