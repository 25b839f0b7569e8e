// One warp chooses one token's experts, by the rules of moekern_routing.
#pragma once

#include "kernels/cuda/arithmetic.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace moekern::cuda {

// Lane j holds the token's j-th choice.
struct Choice {
  int expert;
  float weight;
};

class TokenRouter {
public:
  // Words of shared memory that a warp needs, aligned to 16 bytes.
  static constexpr int shared_words(int experts) {
    return 2 * round_up(experts, kWarpSize) + kWarpSize;
  }

  __device__ TokenRouter(const Routing &routing, int experts, uint32_t *shared)
      : routing_(routing), experts_(experts), lane_(lane_index()), exchange_(shared),
        keys_(shared + kWarpSize), spare_(keys_ + round_up(experts, kWarpSize)) {}

  __device__ Choice choose(const Rows &logits, int token) {
    if (logits.dtype == DType::f32) {
      return choose(logits.row<float>(token));
    }
    return logits.dtype == DType::bf16 ? choose(logits.row<__nv_bfloat16>(token))
                                       : choose(logits.row<__half>(token));
  }

private:
  static constexpr uint32_t kExcluded = 0;

  // An unsigned integer that sorts as the float does, and above kExcluded.
  __device__ static uint32_t to_key(float value) {
    const uint32_t bits = __float_as_uint(__fadd_rn(fmaxf(value, -INFINITY), 0.0F));
    return bits ^ (static_cast<uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
  }
  __device__ static float from_key(uint32_t key) {
    return __uint_as_float(key ^ (static_cast<uint32_t>(static_cast<int>(~key) >> 31) | 0x80000000U));
  }

  __device__ static float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  template <class Logit> __device__ Choice choose(const Logit *logits) {
    const int expert = select(load_keys(logits));
    return {expert, weigh(finite_logit(static_cast<float>(logits[expert])))};
  }

  // Returns the largest key of this lane, which owns every 32nd expert.
  template <class Logit> __device__ uint32_t load_keys(const Logit *logits) {
    constexpr int kInFlight = 8;
    uint32_t best = kExcluded;
    for (int base = lane_; base < experts_; base += kInFlight * kWarpSize) {
      Logit loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = logits[min(base + i * kWarpSize, experts_ - 1)];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i * kWarpSize < experts_) {
          const uint32_t key = to_key(finite_logit(static_cast<float>(loaded[i])));
          keys_[base + i * kWarpSize] = key;
          best = max(best, key);
        }
      }
    }
    return best;
  }

  __device__ float score(float logit) const {
    return routing_.score == Score::softmax
               ? __fmul_rn(expf(__fsub_rn(logit, largest_logit_)), inverse_sum_)
               : approximate_reciprocal(__fadd_rn(1.0F, expf(-logit)));
  }

  __device__ int select(uint32_t best) {
    const bool keyed_by_score = routing_.bias != nullptr || routing_.groups > 1;
    if (routing_.score == Score::softmax) {
      largest_logit_ = from_key(__reduce_max_sync(kAllLanes, best));
      // Renormalising the largest scores cancels their denominator.
      if (keyed_by_score || !routing_.renormalize) {
        float sum = 0.0F;
#pragma unroll 4
        for (int expert = lane_; expert < experts_; expert += kWarpSize) {
          sum = __fadd_rn(sum, score(from_key(keys_[expert])));
        }
        inverse_sum_ = approximate_reciprocal(warp_sum(sum));
      }
    }
    if (keyed_by_score) {
      best = key_by_score();
    }
    if (routing_.top_groups < routing_.groups) {
      best = exclude_groups();
    }
    return rank(list_candidates(threshold(best)));
  }

  __device__ uint32_t key_by_score() const {
    uint32_t best = kExcluded;
#pragma unroll 8
    for (int expert = lane_; expert < experts_; expert += kWarpSize) {
      const float bias = routing_.bias != nullptr ? __ldg(routing_.bias + expert) : 0.0F;
      const uint32_t key = to_key(__fadd_rn(score(from_key(keys_[expert])), bias));
      keys_[expert] = key;
      best = max(best, key);
    }
    return best;
  }

  // How many of the first `count` keys come before the one at `index`.
  __device__ static int place_of(const uint32_t *keys, int count, int index) {
    const uint32_t key = keys[index];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
      place += keys[other] > key || (keys[other] == key && other < index) ? 1 : 0;
    }
    return place;
  }

  // Leaves each group's key in spare_. Few groups get several lanes each.
  __device__ void score_groups(int size) const {
    const int groups = routing_.groups;
    const int shift = max(__clz(groups - 1) - 27, 0);
    const int lanes = 1 << shift;
    for (int base = 0; base < groups; base += kWarpSize) {
      const int group = base + (lane_ >> shift);
      uint32_t first = kExcluded;
      uint32_t second = kExcluded;
      if (group < groups) {
#pragma unroll 8
        for (int member = lane_ & (lanes - 1); member < size; member += lanes) {
          const uint32_t key = keys_[group * size + member];
          second = max(second, min(first, key));
          first = max(first, key);
        }
      }
      for (int distance = 1; distance < lanes; distance *= 2) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, first, distance);
        second = max(max(second, __shfl_xor_sync(kAllLanes, second, distance)), min(first, other));
        first = max(first, other);
      }
      if (group < groups && (lane_ & (lanes - 1)) == 0) {
        spare_[group] = routing_.group_rank == GroupRank::max || size == 1
                            ? first
                            : to_key(__fadd_rn(from_key(first), from_key(second)));
      }
    }
  }

  __device__ uint32_t exclude_groups() const {
    const int groups = routing_.groups;
    const int size = experts_ / groups;
    __syncwarp();
    score_groups(size);
    __syncwarp();
    for (int base = 0; base < groups; base += kWarpSize) {
      const bool kept =
          base + lane_ < groups && place_of(spare_, groups, base + lane_) < routing_.top_groups;
      const unsigned kept_groups = __ballot_sync(kAllLanes, kept);
      const float inverse_size = approximate_reciprocal(static_cast<float>(size));
      const int members = min(groups - base, kWarpSize) * size;
#pragma unroll 4
      for (int member = lane_; member < members; member += kWarpSize) {
        const int group = static_cast<int>((static_cast<float>(member) + 0.5F) * inverse_size);
        if ((kept_groups >> group & 1) == 0) {
          keys_[base * size + member] = kExcluded;
        }
      }
    }
    __syncwarp();
    uint32_t best = kExcluded;
#pragma unroll 8
    for (int expert = lane_; expert < experts_; expert += kWarpSize) {
      best = max(best, keys_[expert]);
    }
    return best;
  }

  // The k-th largest of the lanes' best keys: at least k keys reach it, and seldom many more.
  __device__ uint32_t threshold(uint32_t best) const {
    exchange_[lane_] = best;
    __syncwarp();
    int above = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize / 4; ++i) {
      const uint4 other = reinterpret_cast<const uint4 *>(exchange_)[i];
      above += (other.x > best) + (other.y > best) + (other.z > best) + (other.w > best);
    }
    return __reduce_min_sync(kAllLanes, above < routing_.top_k ? best : ~0U);
  }

  // Packs the keys that can win into keys_, and their experts into spare_. Of those equal to the
  // threshold only the first k can, which keeps a row of NaN as cheap as any other.
  __device__ int list_candidates(uint32_t least) const {
    int count = 0;
    int equal = 0;
    uint32_t next = lane_ < experts_ ? keys_[lane_] : kExcluded;
    for (int expert = lane_; expert - lane_ < experts_; expert += kWarpSize) {
      const uint32_t key = next;
      next = expert + kWarpSize < experts_ ? keys_[expert + kWarpSize] : kExcluded;
      const bool listed = key > least || (key == least && key != kExcluded && equal < routing_.top_k);
      const unsigned listing = __ballot_sync(kAllLanes, listed);
      equal += __popc(__ballot_sync(kAllLanes, key == least));
      __syncwarp();
      if (listed) {
        const int index = count + __popc(listing & lanes_below());
        keys_[index] = key;
        spare_[index] = expert;
      }
      count += __popc(listing);
    }
    __syncwarp();
    return count;
  }

  __device__ int rank(int candidates) const {
    for (int index = lane_; index < candidates; index += kWarpSize) {
      const int place = place_of(keys_, candidates, index);
      if (place < routing_.top_k) {
        exchange_[place] = spare_[index];
      }
    }
    __syncwarp();
    return static_cast<int>(exchange_[min(lane_, routing_.top_k - 1)]);
  }

  __device__ float weigh(float logit) const {
    float weight = lane_ < routing_.top_k ? score(logit) : 0.0F;
    if (routing_.renormalize) {
      weight = __fdividef(weight, __fadd_rn(warp_sum(weight), kRenormalizeEpsilon));
    }
    return __fmul_rn(weight, routing_.scale);
  }

  const Routing &routing_;
  int experts_;
  int lane_;
  uint32_t *exchange_; // a word per lane
  uint32_t *keys_;
  uint32_t *spare_;
  float largest_logit_ = 0.0F;
  float inverse_sum_ = 1.0F;
};

} // namespace moekern::cuda
