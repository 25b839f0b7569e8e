// How a warp goes about a routing recipe.
#pragma once

#include "kernels/calls.h"

namespace moekern::cuda {

// The experts that compete for a token: `groups` runs of `group_size` from `first`.
struct Contest {
  uint16_t first = 0;
  uint16_t group_size = 0;
};

// In registers, a warp holds a token's keys in 2^lane_shift lanes for each group, `run` in each.
struct RouterPlan {
  static constexpr int kLongestRun = 16;
  static constexpr int kMostTypes = 8;

  int lane_shift = 0;
  int run = 0;
  bool scores_are_keys = false; // else the logits are, as they stand
  bool needs_sum = false;       // of the softmax: renormalising the largest scores cancels it
  bool has_recipe = false;      // more than softmax or sigmoid, bias, groups and scale
  float even_weight = 0.0F;     // 1 / k
  Contest contests[kMostTypes]; // by token type

  constexpr bool in_registers() const { return run <= kLongestRun; }
};

// Words of shared memory that a warp needs otherwise, aligned to 16 bytes.
constexpr int shared_router_words(int experts) { return 2 * round_up(experts, 32); }

struct RouteJob : RouteCall {
  Rows ranked; // the keys if they are given, else the logits
  RouterPlan plan;
};

// A token's part of a warp that routes several. The first that suits is taken.
struct WarpShare {
  int lanes;
  int keys; // of a lane
  int run;  // as in RouterPlan

  constexpr bool suits(const RouteJob &job) const {
    return job.plan.run == run && job.logits.cols <= lanes * keys && job.routing.top_k <= lanes;
  }
};

inline constexpr std::array kWarpShares = {WarpShare{2, 4, 1},  WarpShare{4, 8, 1},
                                           WarpShare{8, 4, 1},  WarpShare{8, 8, 2},
                                           WarpShare{8, 12, 3}, WarpShare{8, 16, 4}};

// Of routing in a launch of its own.
int tokens_per_warp(const RouteJob &job);

Contest contest_of(const Routing &routing, int experts, int type);

RouterPlan plan_router(const Routing &routing, int experts);

// `plan` is that of the call's routing.
constexpr RouteJob make_route_job(const RouteCall &call, const RouterPlan &plan) {
  RouteJob job{call, call.tokens.keys.present() ? call.tokens.keys : call.logits, plan};
  job.plan.has_recipe = plan.has_recipe || call.tokens.masked_scores.present();
  return job;
}

} // namespace moekern::cuda
