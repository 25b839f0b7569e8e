#include "kernels/cuda/route/plan.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

constexpr int kLanes = 32;

bool has_recipe(const Routing &routing) {
  return (routing.score != Score::softmax && routing.score != Score::sigmoid) ||
         routing.renormalize == Renormalize::floored || routing.higher_wins_ties ||
         routing.ranks_by_logit || routing.logit_scale != 1.0F || routing.logit_softcap != 0.0F ||
         routing.types > 0 || routing.expert_scales != nullptr || routing.token_table.present() ||
         routing.replica_slots.present() || routing.load.present();
}

} // namespace

int tokens_per_warp(const RouteJob &job) {
  // With fewer, the time is that of one warp, which sharing lengthens.
  const int fewest_tokens = job.plan.run == 1 ? 512 : 12288;
  if (job.logits.rows < fewest_tokens || job.plan.has_recipe || job.routing.groups > 1) {
    return 1;
  }
  const auto *share =
      std::ranges::find_if(kWarpShares, [&](const WarpShare &each) { return each.suits(job); });
  return share == kWarpShares.end() ? 1 : kLanes / share->lanes;
}

Contest contest_of(const Routing &routing, int experts, int type) {
  const ExpertRange range = routing.types > 0 ? routing.range_of(type) : ExpertRange{0, experts};
  return {static_cast<uint16_t>(range.first), static_cast<uint16_t>(range.count / routing.groups)};
}

RouterPlan plan_router(const Routing &routing, int experts) {
  RouterPlan plan;
  plan.scores_are_keys = routing.bias != nullptr || routing.groups > 1;
  plan.needs_sum =
      routing.score == Score::softmax &&
      (plan.scores_are_keys || routing.renormalize != Renormalize::sum ||
       routing.renormalize_epsilon != kRenormalizeEpsilon || routing.token_table.present());
  plan.has_recipe = has_recipe(routing);
  plan.even_weight = 1.0F / static_cast<float>(std::max(routing.top_k, 1));
  while (routing.groups << (plan.lane_shift + 1) <= kLanes) {
    ++plan.lane_shift;
  }
  for (int type = 0; type < std::clamp(routing.types, 1, RouterPlan::kMostTypes); ++type) {
    plan.contests[type] = contest_of(routing, experts, type);
    plan.run =
        std::max(plan.run, ceil_div<int>(plan.contests[type].group_size, 1 << plan.lane_shift));
  }
  // A tanh for each register would lengthen every kernel that routes.
  if (routing.groups > kLanes || routing.types > RouterPlan::kMostTypes ||
      routing.logit_softcap != 0.0F) {
    plan.run = std::numeric_limits<int>::max();
  }
  return plan;
}

} // namespace moekern::cuda
