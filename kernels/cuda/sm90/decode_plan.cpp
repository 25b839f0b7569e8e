#include "kernels/cuda/sm90/decode_plan.h"

#include <algorithm>

namespace moekern::cuda::sm90 {
namespace {

constexpr int kFewestStages = 3;

// More bytes on their way add no bandwidth, but delay the exchange of activations.
constexpr int kGateUpBytesInFlight = 96 * 1024;
constexpr int kDownBytesInFlight = 48 * 1024;

int window_for(int strips, int k_bytes, int enough) {
  const int stage_bytes =
      std::min(strips, kStackStrips) * kStripRows * std::min(k_bytes, kStageSteps * kStepBytes);
  return std::max(ceil_div(enough, stage_bytes), 2);
}

OperandPlan plan_operand(int rows, int k_bytes, int element_bytes, int strips, int in_flight) {
  const int stages = ceil_div(k_bytes, kStageSteps * kStepBytes);
  // An odd pitch spreads a row's chunks over all banks.
  return {rows, rows <= 2 ? rows : rows | 1, stages, window_for(strips, k_bytes, in_flight),
          Divider(stages * kStageSteps * kStepBytes / element_bytes / 8)};
}

int bytes_of(const OperandPlan &operand) {
  constexpr int kOverrun = 128; // an MMA reads 8 rows, however few there are
  return operand.pitch * operand.steps() * kStepBytes + kOverrun;
}

} // namespace

std::optional<DecodePlan> plan_decode(const LayerShape &shape, int tokens, int top_k, int sms) {
  const int size = size_of(shape.weights);
  if (tokens > kMostDecodeTokens || tokens * top_k > kMostDecodeRoutes ||
      shape.hidden * size % kStepBytes != 0 || shape.width * size % kStepBytes != 0) {
    return std::nullopt;
  }
  // Two routes to one expert load it twice, so that must be rare.
  constexpr int kFewestExpertsPerRoute = 5;
  const int routes = tokens * top_k;
  if ((routes - top_k) * kFewestExpertsPerRoute > shape.experts) {
    return std::nullopt;
  }
  DecodePlan plan{};
  plan.strips_per_route = shape.width / kStripRows;
  plan.route_of_strip = Divider(plan.strips_per_route);
  plan.strips_per_share = ceil_div(routes * plan.strips_per_route, sms);
  plan.shares = ceil_div(routes * plan.strips_per_route, plan.strips_per_share);
  plan.shares_before_down = plan.shares / 5;
  plan.runs = ceil_div(shape.hidden / kStripRows, sms);
  plan.places = routes <= kStackStrips ? routes : round_up(routes, kStackStrips);
  plan.run_of_place = Divider(plan.places);
  plan.blocks = std::max(plan.shares, ceil_div(shape.hidden / kStripRows, plan.runs));
  plan.token_of_route = Divider(top_k);
  plan.input = plan_operand(tokens, shape.hidden * size, size, 2 * plan.strips_per_share,
                            kGateUpBytesInFlight);
  plan.activations =
      plan_operand(routes, shape.width * size, size, plan.runs * routes, kDownBytesInFlight);

  const int operand_bytes = std::max(bytes_of(plan.input), bytes_of(plan.activations));
  const int scale_bytes = size_of(DType::f32) * std::max(kMostDecodeTokens * plan.input.steps(),
                                                         plan.places * plan.activations.steps());
  const int result_bytes = plan.runs * plan.places * kStripRows * size_of(DType::bf16);
  const int outside_ring = kDecodeFixedBytes + operand_bytes + scale_bytes + result_bytes;
  plan.ring_stages =
      std::min((kMostSharedBytes - outside_ring) / kDecodeStageBytes, kMostDecodeStages);
  if (plan.ring_stages < kFewestStages) {
    return std::nullopt;
  }
  plan.shared_bytes = outside_ring + plan.ring_stages * kDecodeStageBytes;
  plan.results_offset = plan.shared_bytes - result_bytes;
  plan.scales_offset = plan.results_offset - scale_bytes;
  return plan;
}

} // namespace moekern::cuda::sm90
