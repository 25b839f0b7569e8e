// The weighted sum inside the decode kernel, with the bits of combine.cu. A route's output is ready
// when it is not blank.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/decode/shared.cuh"

namespace moekern::cuda::decode {

// Two channels of a token. The shared expert is the slot after its routes. A whole warp calls it.
__device__ inline void combine_pair(const Job &job, Shared &shared, int token, int channel,
                                    bool wanted) {
  constexpr int kInFlight = 9;
  const Plan &plan = job.plan;
  const Half half{job.f16};
  const int slots = plan.top_k + (job.has_shared ? 1 : 0);
  const auto *outputs = static_cast<const uint16_t *>(job.outputs.data) + channel;
  const int stride = static_cast<int>(job.outputs.stride);
  const uint32_t identity =
      job.meaning.identity_experts > 0
          ? *reinterpret_cast<const uint32_t *>(job.input.row<uint16_t>(token) + channel)
          : 0;
  float2 sums = {};
#pragma unroll 1
  for (int first = 0; first < slots; first += kInFlight) {
    // An absent route adds -0 times zero, which changes no bit.
    uint32_t pairs[kInFlight];
    float weights[kInFlight];
    int offsets[kInFlight];
    unsigned identities = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool routed = first + i < plan.top_k;
      const int row = routed ? token * plan.top_k + first + i : plan.routes() + token;
      const int expert = routed ? shared.experts(plan)[row] : first + i < slots ? 0 : kNoExpert;
      const bool weighs = routed ? job.weighs_terms || expert == kIdentityExpert : !half.f16;
      pairs[i] = expert >= 0 ? kBlank : 0;
      weights[i] = expert == kNoExpert ? -0.0F : weighs ? shared.weights(plan)[row] : 1.0F;
      offsets[i] = row * stride;
      identities |= expert == kIdentityExpert ? 1U << i : 0;
    }
    for (uint32_t largest = kBlank; __any_sync(kAllLanes, largest == kBlank);) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        reload_if(pairs[i] == kBlank, pairs[i], outputs + offsets[i]);
      }
      largest = 0;
#pragma unroll
      for (const uint32_t pair : pairs) {
        largest = max(largest, pair);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t pair = (identities >> i & 1) != 0 ? identity : pairs[i];
      sums = {add_route(sums.x, weights[i], half.low(pair)),
              add_route(sums.y, weights[i], half.high(pair))};
    }
  }
  store_if(wanted, job.output.row<uint16_t>(token) + channel, half.pack(sums.x, sums.y));
}

// Run by the loaders and the MMA warps. The former are done first, and so have the first places.
__device__ __forceinline__ void combine_shares(const Job &job, Shared &shared, int warp) {
  constexpr int kTeam = kWatcher + 1;
  constexpr int kSectorPairs = 8;
  const int pairs = job.output.cols / 2;
  const int total = job.plan.tokens * pairs;
  const int length = ceil_quotient(total / kSectorPairs, job.plan.shares) * kSectorPairs;
  shared.prepared.wait(0);
  shared.weighed.wait(0);
#pragma unroll 1
  for (int index = 0; index < uniform(shared.share_count); ++index) {
    const int start = uniform(shared.shares[index]) * length;
    const int end = min(start + length, total);
#pragma unroll 1
    for (int first =
             start + (warp + (warp < kMmaWarps ? kTeam - kMmaWarps : -kMmaWarps)) * kWarpSize;
         first < end; first += kTeam * kWarpSize) {
      const int pair = min(first + lane_index(), end - 1);
      const int token = quotient(pair, pairs);
      combine_pair(job, shared, token, 2 * (pair - token * pairs), first + lane_index() < end);
    }
  }
}

} // namespace moekern::cuda::decode
