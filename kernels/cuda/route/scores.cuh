// What both routers share: sortable keys and scores, by the rules of moekern_routing.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/route/plan.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace moekern::cuda {

constexpr uint32_t kExcluded = 0;

// An unsigned integer that sorts as the float does, and above kExcluded.
__device__ inline uint32_t to_key(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(fmaxf(value, -INFINITY), 0.0F));
  return bits ^ (static_cast<uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

__device__ inline float from_key(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<uint32_t>(static_cast<int>(~key) >> 31) | 0x80000000U));
}

// As finite_logit, in two instructions.
__device__ inline float clamp_logit(float logit) { return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX); }

__device__ inline float given_key(float value) { return isfinite(value) ? value : -INFINITY; }

// Calls `use` with a pointer to the token's logits, of their own type.
template <class Use> __device__ void visit_logits(const Rows &logits, int token, Use use) {
  if (logits.dtype == DType::f32) {
    use(logits.row<float>(token));
  } else if (logits.dtype == DType::bf16) {
    use(logits.row<__nv_bfloat16>(token));
  } else {
    use(logits.row<__half>(token));
  }
}

__device__ inline float load_logit(const Rows &logits, int token, int expert) {
  float logit;
  visit_logits(logits, token, [&](const auto *row) { logit = row[expert]; });
  return logit;
}

// The kLanes neighbouring lanes that route one token. The whole warp calls these.
template <int kLanes> struct TokenLanes {
  __device__ static int own() { return lane_index() % kLanes; }

  __device__ static uint32_t largest(uint32_t key) {
    if constexpr (kLanes == kWarpSize) {
      return __reduce_max_sync(kAllLanes, key);
    } else {
      return merge(key, [](uint32_t a, uint32_t b) { return max(a, b); });
    }
  }
  __device__ static int least(int index) {
    if constexpr (kLanes == kWarpSize) {
      return __reduce_min_sync(kAllLanes, index);
    } else {
      return merge(index, [](int a, int b) { return min(a, b); });
    }
  }
  __device__ static float sum(float value) { return warp_sum<kLanes>(value); }

private:
  template <class T, class Merge> __device__ static T merge(T value, Merge of_two) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value = of_two(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
};

// The two largest keys of a group.
struct TopTwo {
  uint32_t first = kExcluded;
  uint32_t second = kExcluded;

  __device__ void add(uint32_t key) {
    second = max(second, min(first, key));
    first = max(first, key);
  }
  // Merges each aligned run of `lanes` lanes.
  __device__ void merge(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, first, distance);
      second = max(second, __shfl_xor_sync(kAllLanes, second, distance));
      add(other);
    }
  }
  __device__ uint32_t group_key(GroupRank rank) const {
    return rank == GroupRank::max || second == kExcluded
               ? first
               : to_key(__fadd_rn(from_key(first), from_key(second)));
  }
};

// Scores of one token.
struct Scores {
  const Routing &routing;
  const RouterPlan &plan;
  float largest_logit = 0.0F; // or with given scores, the first winner's key
  float inverse_sum = 1.0F;   // of the softmax

  __device__ bool is_softmax() const { return routing.score == Score::softmax; }
  __device__ bool is_softplus() const { return routing.score == Score::sqrt_softplus; }
  __device__ bool are_given() const { return routing.score == Score::given; }

  // Step 1, in two parts.
  template <bool kRecipes> __device__ float scaled(float logit) const {
    return clamp_logit(kRecipes ? __fmul_rn(logit, routing.logit_scale) : logit);
  }
  __device__ bool has_softcap() const { return routing.logit_softcap != 0.0F; }
  __device__ float softcapped(float logit) const {
    return __fmul_rn(routing.logit_softcap, tanhf(__fdividef(logit, routing.logit_softcap)));
  }

  __device__ float softmax(float logit) const {
    return __fmul_rn(expf(__fsub_rn(logit, largest_logit)), inverse_sum);
  }
  __device__ static float sigmoid(float logit) {
    return approximate_reciprocal(__fadd_rn(1.0F, expf(-logit)));
  }
  __device__ static float sqrt_softplus(float logit) {
    return approximate_sqrt(__fadd_rn(fmaxf(logit, 0.0F), log1pf(expf(-fabsf(logit)))));
  }
  // For the functions that need no more than the sum.
  template <bool kRecipes> __device__ float of(float logit) const {
    if (kRecipes && is_softplus()) {
      return sqrt_softplus(logit);
    }
    return is_softmax() ? softmax(logit) : sigmoid(logit);
  }
};

} // namespace moekern::cuda
