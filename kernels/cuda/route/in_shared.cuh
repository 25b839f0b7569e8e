// One warp chooses one token's experts, with the keys in shared memory: for more experts, groups
// or token types than the other router takes.
#pragma once

#include "kernels/cuda/route/scores.cuh"

namespace moekern::cuda {

class SharedRouter {
public:
  __device__ SharedRouter(Scores &scores, const Contest &contest, uint32_t *shared)
      : routing_(scores.routing), scores_(scores), first_(contest.first),
        experts_(contest.group_size * routing_.groups), lane_(lane_index()), exchange_(shared),
        keys_(shared + kWarpSize), spare_(keys_ + round_up(experts_, kWarpSize)) {}

  // Lane j gets the j-th choice.
  __device__ int choose(const Rows &logits, int token) {
    uint32_t best = kExcluded;
    visit_logits(logits, token, [&](const auto *row) { best = load_keys(row + first_); });
    scores_.largest_logit = from_key(__reduce_max_sync(kAllLanes, best));
    if (scores_.plan.needs_sum) {
      float sum = 0.0F;
      for (int expert = lane_; expert < experts_; expert += kWarpSize) {
        sum = __fadd_rn(sum, scores_.softmax(from_key(keys_[expert])));
      }
      scores_.inverse_sum = approximate_reciprocal(warp_sum(sum));
    }
    if (scores_.plan.scores_are_keys) {
      best = key_by_score();
    }
    if (routing_.top_groups < routing_.groups) {
      best = exclude_groups();
    }
    if (scores_.are_given()) {
      scores_.largest_logit = from_key(__reduce_max_sync(kAllLanes, best));
    }
    return first_ + rank(list_candidates(threshold(best)));
  }

private:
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
          const auto value = static_cast<float>(loaded[i]);
          const uint32_t key = to_key(scores_.are_given() ? given_key(value) : clamp_logit(value));
          keys_[base + i * kWarpSize] = key;
          best = max(best, key);
        }
      }
    }
    return best;
  }

  __device__ uint32_t key_by_score() const {
    uint32_t best = kExcluded;
#pragma unroll 4
    for (int expert = lane_; expert < experts_; expert += kWarpSize) {
      const float bias = routing_.bias != nullptr ? routing_.bias[first_ + expert] : 0.0F;
      const float value = from_key(keys_[expert]);
      const uint32_t key = to_key(scores_.are_given() ? given_key(__fadd_rn(value, bias))
                                                      : __fadd_rn(scores_.of<true>(value), bias));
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
      TopTwo top;
      for (int member = lane_ & (lanes - 1); group < groups && member < size; member += lanes) {
        top.add(keys_[group * size + member]);
      }
      top.merge(lanes);
      if (group < groups && (lane_ & (lanes - 1)) == 0) {
        spare_[group] = top.group_key(routing_.group_rank);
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
    for (int base = 0; base < experts_; base += kWarpSize) {
      const int expert = base + lane_;
      const uint32_t key = next;
      next = expert + kWarpSize < experts_ ? keys_[expert + kWarpSize] : kExcluded;
      const bool listed =
          key > least || (key == least && key != kExcluded && equal < routing_.top_k);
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

  const Routing &routing_;
  Scores &scores_;
  int first_;
  int experts_; // that compete, which are counted from `first_` in here
  int lane_;
  uint32_t *exchange_; // a word per lane
  uint32_t *keys_;
  uint32_t *spare_;
};

} // namespace moekern::cuda
