// One warp's way from a token's logits to its ids and weights, around the ranking that either
// router does. Lane j has the token's j-th choice. Without kRecipes the plan must have no recipe.
// Then, if it has no more choices than kLanes, a token may have just so many lanes of the warp.
#pragma once

#include "kernels/cuda/route/scores.cuh"

namespace moekern::cuda {

template <bool kRecipes = true, int kLanes = kWarpSize> class Choices {
  static_assert(kLanes == kWarpSize || !kRecipes);
  using Lanes = TokenLanes<kLanes>;

public:
  __device__ Choices(const RouteJob &job, int token)
      : Choices(job, token, job.logits, job.ranked) {}
  // With other rows in place of the job's.
  __device__ Choices(const RouteJob &job, int token, const Rows &logits, const Rows &ranked)
      : job_(job), routing_(job.routing), logits_(logits), ranked_(ranked),
        token_(token), scores_{job.routing, job.plan} {}

  // `rank(scores, contest)` returns the winners.
  template <class Rank> __device__ void choose(const Contest *contests, Rank rank) {
    contest_ = contests[0];
    if (!has_recipe() || find_contest(contests)) {
      expert_ = rank(scores_, contest_);
      if (has_recipe() && routing_.higher_wins_ties) {
        expert_ = last_of_the_best();
      }
    }
    if (has_recipe() && routing_.token_table.present() && has_slot()) {
      expert_ = expert_in_table(job_, token_, lane_index());
    }
  }

  __device__ bool has_slot() const { return Lanes::own() < routing_.top_k; }

  __device__ int id() const {
    return has_recipe() && routing_.replica_slots.present() && has_expert()
               ? replica_of(routing_, expert_, job_.tokens, token_)
               : expert_;
  }

  __device__ float weigh() const {
    if (has_recipe()) {
      return weigh_by_recipe();
    }
    float weight = 0.0F;
    if (has_slot()) {
      weight = scores_.of<false>(clamp_logit(load_logit(logits_, token_, expert_)));
    }
    return normalize<false>(weight);
  }

  // Once for each token.
  __device__ void store(int chosen, float weight) const {
    if (has_slot()) {
      if (job_.ids.dtype == DType::i64) {
        job_.ids.row<int64_t>(token_)[Lanes::own()] = chosen;
      } else {
        job_.ids.row<int32_t>(token_)[Lanes::own()] = chosen;
      }
      job_.weights.row<float>(token_)[Lanes::own()] = weight;
    }
    record(weight);
  }

private:
  __device__ bool has_recipe() const { return kRecipes && job_.plan.has_recipe; }
  __device__ bool has_expert() const { return has_slot() && expert_ >= 0; }
  __device__ int contest_end() const {
    return contest_.first + contest_.group_size * routing_.groups;
  }

  // Writes the outputs that are not ids or weights.
  __device__ void record(float weight) const {
    if (!has_recipe()) {
      return;
    }
    if (const Rows &load = routing_.load; load.dtype == DType::i64 && has_expert()) {
      atomicAdd(load.row<unsigned long long>(expert_), 1);
    } else if (load.present() && has_expert()) {
      atomicAdd(load.row<unsigned>(expert_), 1);
    }
    if (const Rows &masked = job_.tokens.masked_scores; masked.present()) {
      for (int expert = lane_index(); expert < masked.cols; expert += kWarpSize) {
        masked.row<float>(token_)[expert] = 0.0F;
      }
      __syncwarp();
      if (has_expert()) {
        masked.row<float>(token_)[expert_] = weight;
      }
    }
  }

  // Returns whether there is anything to rank.
  __device__ bool find_contest(const Contest *contests) {
    if (job_.tokens.types.present()) {
      const int64_t type = job_.tokens.types.index(token_);
      if (uniform(is_expert(type, routing_.types) ? 0 : 1) != 0) {
        return false;
      }
      contest_ = contests[uniform(static_cast<int>(type))];
    }
    return !routing_.token_table.present() || job_.plan.needs_sum;
  }

  __device__ int last_of_the_best() const {
    int last = kNoExpert;
    for (int expert = contest_.first + lane_index(); expert < contest_end(); expert += kWarpSize) {
      const float value = load_logit(ranked_, token_, expert);
      const float key = scores_.are_given() ? given_key(value) : clamp_logit(value);
      last = key == scores_.largest_logit ? expert : last;
    }
    return __reduce_max_sync(kAllLanes, last);
  }

  __device__ float sparsemixer_score(float own_logit) const {
    float score = 0.0F;
#pragma unroll 1
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      const float winning = __shfl_sync(kAllLanes, own_logit, slot);
      const int winner = __shfl_sync(kAllLanes, expert_, slot);
      float sum = 0.0F;
#pragma unroll 1
      for (int other = contest_.first + lane_index(); other < contest_end(); other += kWarpSize) {
        const float logit = clamp_logit(load_logit(logits_, token_, other));
        const bool won = slot > 0 && (logit > winning || (logit == winning && other < winner));
        const float gap = __fsub_rn(winning, logit);
        const float reach =
            __fmul_rn(2.0F * routing_.sparsemixer_epsilon, fmaxf(fabsf(logit), winning));
        sum = __fadd_rn(sum, won || gap > reach ? 0.0F : expf(-gap));
      }
      sum = warp_sum(sum);
      score = lane_index() == slot ? approximate_reciprocal(sum) : score;
    }
    return score;
  }

  __device__ float weigh_by_recipe() const {
    const bool scaled = has_expert() && routing_.expert_scales != nullptr;
    const float expert_scale = scaled ? routing_.expert_scales[expert_] : 1.0F;
    const float logit = has_expert() ? load_logit(logits_, token_, expert_) : 0.0F;
    float score;
    if (scores_.are_given()) {
      score = isfinite(logit) ? logit : 0.0F;
    } else if (routing_.score == Score::sparsemixer) {
      score = sparsemixer_score(clamp_logit(logit));
    } else {
      const float scaled_logit = scores_.scaled<true>(logit);
      score =
          scores_.of<true>(scores_.has_softcap() ? scores_.softcapped(scaled_logit) : scaled_logit);
    }
    const float weight = __fmul_rn(normalize<true>(has_expert() ? score : 0.0F), expert_scale);
    const bool even = scores_.are_given() && scores_.largest_logit == -INFINITY;
    return !has_expert() ? 0.0F : even ? job_.plan.even_weight : weight;
  }

  template <bool kByRecipe> __device__ float normalize(float score) const {
    if (routing_.renormalize != Renormalize::off) {
      const float sum = Lanes::sum(score);
      const float divisor = kByRecipe && routing_.renormalize == Renormalize::floored
                                ? fmaxf(sum, routing_.renormalize_epsilon)
                                : __fadd_rn(sum, routing_.renormalize_epsilon);
      // The fast division gives 0 past 2^126, which given scores can reach.
      const float shrink = kByRecipe && fabsf(divisor) > 0x1p126F ? 0.25F : 1.0F;
      score = __fdividef(score * shrink, divisor * shrink);
    }
    return __fmul_rn(score, routing_.scale);
  }

  const RouteJob &job_;
  const Routing &routing_;
  const Rows &logits_;
  const Rows &ranked_;
  int token_;
  Scores scores_;
  Contest contest_;
  int expert_ = kNoExpert;
};

} // namespace moekern::cuda
