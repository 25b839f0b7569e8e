// One warp chooses one token's experts. Each lane keeps a run of keys in registers, so the lowest
// lane wins a tie, and a group is a few neighbouring lanes.
//
// With no groups, a token may have only kLanes of the warp. Each then stands for several lanes, and
// adds their runs, of exactly kRun, in the same order.
#pragma once

#include "kernels/cuda/route/choices.cuh"

namespace moekern::cuda {

template <int kKeys, bool kRecipes, int kLanes = kWarpSize, int kRun = kKeys> class RegisterRouter {
  using Lanes = TokenLanes<kLanes>;
  static constexpr int kRuns = kKeys / kRun; // of a lane

public:
  __device__ RegisterRouter(Scores &scores, const Contest &contest)
      : routing_(scores.routing), scores_(scores), lanes_per_group_(1 << scores.plan.lane_shift),
        group_(Lanes::own() >> scores.plan.lane_shift) {
    const int run = kRuns == 1 ? scores.plan.run : kKeys;
    const int offset = (Lanes::own() & (lanes_per_group_ - 1)) * run;
    first_ = (kRecipes ? contest.first : 0) + group_ * contest.group_size + offset;
    count_ = group_ < routing_.groups ? min(contest.group_size - offset, run) : 0;
  }

  // Lane j gets the j-th choice.
  __device__ int choose(const Rows &logits, int token) {
    float values[kKeys] = {};
    visit_logits(logits, token, [&](const auto *row) { load(row, values); });
    float biases[kKeys] = {};
    if (routing_.bias != nullptr) {
      load(routing_.bias, biases);
    }
    if (kRecipes && scores_.are_given()) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        values[i] = given_key(__fadd_rn(values[i], biases[i]));
      }
    } else {
      turn_into_keys(values, biases);
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      keys_[i] = i < count_ ? to_key(values[i]) : kExcluded;
    }
    if (kRuns == 1 && routing_.top_groups < routing_.groups) {
      exclude_groups();
    }
    return select();
  }

private:
  // Returns whether it could. It pays where a warp reads several rows.
  template <class T> __device__ bool load_by_fours(const T *row, T (&loaded)[kKeys]) const {
    if constexpr (kRuns > 1) {
      struct alignas(4 * sizeof(T)) Four {
        T values[4];
      };
      static_assert(kKeys % 4 == 0);
      if (count_ % 4 == 0 && reinterpret_cast<uintptr_t>(row) % sizeof(Four) == 0) {
#pragma unroll
        for (int first = 0; first < kKeys; first += 4) {
          const Four four =
              first < count_ ? *reinterpret_cast<const Four *>(row + first_ + first) : Four{};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            loaded[first + i] = four.values[i];
          }
        }
        return true;
      }
    }
    return false;
  }

  template <class T> __device__ void load(const T *row, float (&values)[kKeys]) const {
    T loaded[kKeys] = {};
    if (!load_by_fours(row, loaded)) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        if (i < count_) {
          loaded[i] = row[first_ + i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      values[i] = loaded[i];
    }
  }

  // The runs' sums are added in pairs, as those of lanes are.
  template <int kCount> __device__ float sum_runs(const float *logits) const {
    if constexpr (kCount > 1) {
      return __fadd_rn(sum_runs<kCount / 2>(logits),
                       sum_runs<kCount / 2>(logits + kCount / 2 * kRun));
    } else {
      float sum = 0.0F;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        sum = __fadd_rn(sum, scores_.softmax(logits[i]));
      }
      return sum;
    }
  }

  __device__ void sum_scores(const float (&logits)[kKeys]) {
    float largest = -INFINITY;
#pragma unroll
    for (const float logit : logits) {
      largest = fmaxf(largest, logit);
    }
    scores_.largest_logit = from_key(Lanes::largest(to_key(largest)));
    scores_.inverse_sum = approximate_reciprocal(Lanes::sum(sum_runs<kRuns>(logits)));
  }

  __device__ void turn_into_keys(float (&logits)[kKeys], const float (&biases)[kKeys]) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      logits[i] = i < count_ ? scores_.scaled<kRecipes>(logits[i]) : -INFINITY;
    }
    if (scores_.plan.needs_sum) {
      sum_scores(logits);
    }
    if (!scores_.plan.scores_are_keys) {
      return;
    }
    const auto add_scores = [&](auto score) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        logits[i] = __fadd_rn(score(logits[i]), biases[i]);
      }
    };
    if (kRecipes && routing_.ranks_by_logit) {
      add_scores([](float logit) { return logit; });
    } else if (scores_.is_softmax()) {
      add_scores([&](float logit) { return scores_.softmax(logit); });
    } else if (kRecipes && scores_.is_softplus()) {
      add_scores([](float logit) { return Scores::sqrt_softplus(logit); });
    } else {
      add_scores([](float logit) { return Scores::sigmoid(logit); });
    }
  }

  __device__ void exclude_groups() {
    TopTwo top;
#pragma unroll
    for (const uint32_t key : keys_) {
      top.add(key);
    }
    top.merge(lanes_per_group_);
    const uint32_t own = top.group_key(routing_.group_rank);
    int place = 0;
#pragma unroll 4
    for (int group = 0; group < routing_.groups; ++group) {
      const uint32_t other = __shfl_sync(kAllLanes, own, group * lanes_per_group_);
      place += other > own || (other == own && group < group_) ? 1 : 0;
    }
#pragma unroll
    for (uint32_t &key : keys_) {
      key = place < routing_.top_groups ? key : kExcluded;
    }
  }

  __device__ int select() {
    int chosen = 0;
    uint32_t largest = kExcluded;
#pragma unroll 1
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      uint32_t best = kExcluded;
#pragma unroll
      for (const uint32_t key : keys_) {
        best = max(best, key);
      }
      const uint32_t winning = Lanes::largest(best);
      int index = kKeys - 1;
#pragma unroll
      for (int i = kKeys - 2; i >= 0; --i) {
        index = keys_[i] == best ? i : index;
      }
      const int expert = Lanes::least(best == winning ? first_ + index : INT_MAX);
      const int taken = expert - first_;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        keys_[i] = i == taken ? kExcluded : keys_[i];
      }
      chosen = Lanes::own() == slot ? expert : chosen;
      largest = max(largest, winning);
    }
    if (!scores_.plan.needs_sum) {
      scores_.largest_logit = from_key(largest);
    }
    return chosen;
  }

  const Routing &routing_;
  Scores &scores_;
  int lanes_per_group_;
  int group_;
  int first_;
  int count_;
  uint32_t keys_[kKeys];
};

template <bool kRecipes, int kKeys = 2>
__device__ int rank_in_registers(Scores &scores, const Contest &contest, const Rows &ranked,
                                 int token) {
  if constexpr (kKeys < RouterPlan::kLongestRun) {
    if (scores.plan.run > kKeys) {
      return rank_in_registers<kRecipes, 2 * kKeys>(scores, contest, ranked, token);
    }
  }
  return RegisterRouter<kKeys, kRecipes>(scores, contest).choose(ranked, token);
}

// For plans that fit in registers.
template <bool kRecipes>
__device__ void choose_in_registers(Choices<kRecipes> &choices, const RouteJob &job, int token) {
  choices.choose(job.plan.contests, [&](Scores &scores, const Contest &contest) {
    return rank_in_registers<kRecipes>(scores, contest, job.ranked, token);
  });
}

template <bool kRecipes> __device__ void route_in_registers(const RouteJob &job, int token) {
  Choices<kRecipes> choices(job, token);
  choose_in_registers(choices, job, token);
  choices.store(choices.id(), choices.weigh());
}

} // namespace moekern::cuda
