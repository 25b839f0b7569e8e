#include "kernels/cuda/sm90/strips_plan.h"

#include <algorithm>
#include <cmath>

namespace moekern::cuda::sm90 {
namespace {

bool suits(const LayerShape &shape, int tokens, int top_k, int sms) {
  const BankShape &routed = shape.banks[0];
  const BankShape &shared = shape.banks[kSharedBank];
  return routed.method == Method::expanded && routed.experts == shape.experts &&
         (!shared.present() || (shared.method == Method::expanded && sms > 1)) &&
         tokens <= kMostStripTokens && tokens * top_k <= kMostStripRoutes;
}

// In proportion to the rows that are likely to be read.
int blocks_for_shared(const LayerShape &shape, int tokens, int top_k, int sms) {
  const auto experts = static_cast<float>(shape.experts);
  const auto routes = static_cast<float>(tokens * top_k);
  const float visits =
      std::max(-experts * std::expm1(-routes / experts), routes / kMostVisitRoutes);
  const float routed = visits * static_cast<float>(shape.banks[0].width);
  const auto shared =
      static_cast<float>(ceil_div(tokens, kMostVisitRoutes) * shape.banks[kSharedBank].width);
  return std::min(static_cast<int>(std::ceil(static_cast<float>(sms) * shared / (shared + routed))),
                  sms - 1);
}

} // namespace

int most_visits_in_share(int routes, int experts, int visit_routes, int blocks) {
  const int visits = std::min(routes, experts + (routes - 1) / visit_routes);
  return std::min(ceil_div(visits, blocks) + 1, visits);
}

std::optional<StripPlan> plan_strips(const LayerShape &shape, int tokens, int top_k, int sms) {
  if (!suits(shape, tokens, top_k, sms)) {
    return std::nullopt;
  }
  const BankShape &shared = shape.banks[kSharedBank];
  StripPlan plan{.blocks = sms,
                 .shared_blocks =
                     shared.present() ? blocks_for_shared(shape, tokens, top_k, sms) : 0,
                 .visit_routes = std::min(tokens, kMostVisitRoutes),
                 .mask_words = ceil_div(tokens * top_k, 32)};
  const auto activations_bytes = [&](const BankShape &bank, int routes, int blocks) {
    return int64_t{most_visits_in_share(routes, bank.experts, plan.visit_routes, blocks)} *
           plan.visit_routes * resident_pitch(bank.first_channel + bank.width);
  };
  const int64_t rows_bytes =
      std::max({int64_t{tokens} * resident_pitch(shape.hidden),
                activations_bytes(shape.banks[0], tokens * top_k, sms - plan.shared_blocks),
                shared.present() ? activations_bytes(shared, tokens, plan.shared_blocks) : 0});
  const int masks_bytes = round_up(shape.experts * plan.mask_words * size_of(DType::i32), 16);
  if (kStripFixedBytes + kStripWarps * kFewestSlots * kMostChunkBytes + rows_bytes + masks_bytes >
      kMostSharedBytes) {
    return std::nullopt;
  }
  plan.shared_bytes = kMostSharedBytes;
  plan.masks_offset = plan.shared_bytes - masks_bytes;
  plan.rows_offset = plan.masks_offset - static_cast<int>(rows_bytes);
  return plan;
}

} // namespace moekern::cuda::sm90
