// How each block of the decode kernel gets the routes of all tokens, and counts them by expert.
#pragma once

#include "kernels/cuda/experts/decode/router.cuh"
#include "kernels/cuda/route/in_registers.cuh"
#include "kernels/cuda/route/in_shared.cuh"

namespace moekern::cuda::decode {

// Run by the MMA warps. While they run the router, another warp rehearses a token: that brings the
// routing's code and tables into the caches.
class RouteLister {
public:
  __device__ RouteLister(const Job &job, Shared &shared, int warp)
      : job_(job), plan_(job.plan), routing_(job.route), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() const {
    if (plan_.routing_warps == 0) {
      read_routes(warp_);
    } else if (warp_ >= plan_.routing_warps && !rehearses()) {
      shared_.chosen.arrive_as_warp();
    } else {
      float *own =
          rehearses() ? &shared_.ups[0][0].x
                      : shared_.array_at<float>(plan_.routing_offset + warp_ * plan_.routing_bytes);
#pragma unroll 1
      for (int token = rehearses() ? plan_.tokens - 1 : warp_; token < plan_.tokens;
           token += plan_.routing_warps) {
        route_token(token, own);
      }
    }
    if (rehearses()) {
      return;
    }
    if (!plan_.combines) {
      shared_.chosen.wait(0);
      store_positions();
    }
    shared_.weighed.arrive_as_warp();
  }

private:
  __device__ bool rehearses() const { return warp_ >= kMmaWarps; }

  // See HeadStart. A lane has the expert of a route.
  __device__ void start_ahead(int expert) const {
    if constexpr (kArchitecture >= kHopper) {
      const HeadStart &start = job_.head_start;
      const bool wanted = is_expert(expert, start.experts);
      const int routes = max(__popc(__ballot_sync(kAllLanes, wanted)), 1);
      const int bytes = min(quotient(start.bytes, routes) & -128, start.stride);
      if (wanted && bytes > 0) {
        sm90::prefetch_to_l2(
            start.data + expert * start.expert_stride + int64_t{blockIdx.x} * start.stride, bytes);
      }
      __syncwarp();
    }
  }

  // An atomic behind a branch would cost all later code its uniform registers.
  __device__ int list(bool wanted, int route, int64_t id) const {
    int *unused = shared_.unused + lane_index();
    const int resolved = job_.meaning.resolve(id);
    const int expert = wanted ? resolved : kNoExpert;
    if (wanted) {
      shared_.experts(plan_)[route] = static_cast<int16_t>(expert);
    }
    const unsigned rank = atomicAdd(expert >= 0 ? shared_.counts(plan_) + expert : unused, 1);
    atomicAdd(expert >= 0 && (rank & ((1 << plan_.visit_shift) - 1)) == 0
                  ? shared_.visits + expert / kWarpSize
                  : unused,
              1);
    return expert;
  }

  __device__ void read_routes(int warp) const {
#pragma unroll 1
    for (int first = warp * kWarpSize; first < plan_.routes(); first += kMmaThreads) {
      const int route = min(first + lane_index(), plan_.routes() - 1);
      const int token = quotient(route, plan_.top_k);
      const int slot = route - token * plan_.top_k;
      const float weight = routing_.weights.row<float>(token)[slot];
      list(route == first + lane_index(), route, routing_.ids.index(token, slot));
      shared_.weights(plan_)[route] = weight;
    }
    shared_.chosen.arrive_as_warp();
  }

  // The planner needs only the experts, and is told of them before the weights are worked out.
  __device__ __forceinline__ void route_token(int token, float *own) const {
    Rows logits = routing_.logits;
    if (plan_.router.count > 0) {
      if (!rehearses()) {
        collect_logits(job_, token, own);
      }
      logits = {own, DType::f32, logits.rows, logits.cols, 0};
    }
    const Rows ranked = routing_.tokens.keys.present() ? routing_.ranked : logits;
    Choices<> choices(routing_, token, logits, ranked);
    choices.choose(routing_.plan.contests, [&](Scores &scores, const Contest &contest) {
      auto *keys = reinterpret_cast<uint32_t *>(own + round_up(logits.cols, 4));
      return routing_.plan.in_registers()
                 ? rank_in_registers<true>(scores, contest, ranked, token)
                 : SharedRouter(scores, contest, keys).choose(ranked, token);
    });
    const int id = choices.id();
    const int route = token * plan_.top_k + lane_index();
    const int expert = list(choices.has_slot() && !rehearses(), route, id);
    if (rehearses()) {
      return;
    }
    if (token + plan_.routing_warps >= plan_.tokens) {
      shared_.chosen.arrive_as_warp();
    }
    if (token < job_.head_start.tokens) {
      start_ahead(expert);
    }
    const float weight = choices.weigh();
    if (choices.has_slot()) {
      shared_.weights(plan_)[route] = weight;
    }
    shared_.claimed.wait(0);
    if (uniform(shared_.records)) {
      choices.store(id, weight);
    }
    __syncwarp();
  }

  __device__ void store_positions() const {
    shared_.claimed.wait(0);
#pragma unroll 1
    for (int route = thread_index(); shared_.records && route < plan_.routes();
         route += kMmaThreads) {
      const int expert = shared_.experts(plan_)[route];
      job_.positions[route] = expert >= 0 ? route : expert;
    }
    __syncwarp();
  }

  const Job &job_;
  const Plan &plan_;
  const RouteJob &routing_;
  Shared &shared_;
  int warp_;
};

} // namespace moekern::cuda::decode
