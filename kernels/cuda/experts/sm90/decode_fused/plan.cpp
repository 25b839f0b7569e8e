#include "kernels/cuda/experts/sm90/decode_fused/plan.h"

#include <algorithm>
#include <span>

namespace moekern::cuda::sm90 {
namespace {

constexpr int kFewestStages = 3;

// More bytes on their way add no bandwidth, but delay the exchange of activations.
constexpr int kGateUpBytesInFlight = 96 * 1024;
constexpr int kDownBytesInFlight = 48 * 1024;

int window_for(int subtiles, int k_bytes, int enough) {
  const int stage_bytes = std::min(subtiles, kStackSubtiles) * kSubtileRows *
                          std::min(k_bytes, kStageSteps * kStepBytes);
  return std::max(ceil_div(enough, stage_bytes), 2);
}

OperandPlan plan_operand(int rows, int channels, int element_bytes, int subtiles, int in_flight) {
  const int stages = ceil_div(channels * element_bytes, kStageSteps * kStepBytes);
  return {.rows = rows,
          .pitch = rows <= 2 ? rows : rows | 1, // odd, it spreads a row's chunks over all banks
          .stages = stages,
          .window = window_for(subtiles, channels * element_bytes, in_flight),
          .row_of_item = Divider(stages * kStageSteps * kStepBytes / element_bytes / 8),
          .channels = channels};
}

PartPlan plan_part(const BankShape &bank, int routes) {
  PartPlan part{};
  part.routes = routes;
  part.pair_rows = bank.gated ? kSubtileRows : 2 * kSubtileRows;
  part.pairs_per_route = bank.width / part.pair_rows;
  part.route_of_pair = Divider(part.pairs_per_route);
  part.places = routes <= kStackSubtiles ? routes : round_up(routes, kStackSubtiles);
  part.run_of_place = Divider(part.places);
  return part;
}

// Gives the operands of one GEMM their places from `start`, and returns where those end.
int place_operands(std::span<PartPlan> parts, OperandPlan PartPlan::*operand, int start) {
  constexpr int kOverrun = 128; // an MMA reads 8 rows, however few there are
  for (PartPlan &part : parts) {
    OperandPlan &placed = part.*operand;
    placed.offset = start;
    placed.scales_offset = start + placed.pitch * placed.steps() * kStepBytes + kOverrun;
    start =
        round_up(placed.scales_offset + placed.rows * placed.steps() * size_of(DType::f32), 128);
  }
  return start;
}

// Lays out what follows the ring from `start`, and returns where that ends.
int place_all(DecodePlan &plan, int start) {
  const std::span parts = std::span(plan.parts).first(plan.part_count);
  int end = std::max(place_operands(parts.first(plan.input_count), &PartPlan::input, start),
                     place_operands(parts, &PartPlan::activations, start));
  parts.back().input = parts[plan.input_count - 1].input;
  for (int index = 0; index < plan.part_count; ++index) {
    const int rows = index == kSharedPart ? kMostDecodeTokens : parts[index].places;
    parts[index].results_offset = end;
    end += plan.runs * rows * kSubtileRows * size_of(DType::bf16);
  }
  return end;
}

bool suits(const LayerShape &shape, const BankShape &routed, int tokens, int top_k) {
  const BankShape &shared = shape.banks[kSharedBank];
  const Mainloop mainloop = routed.mainloops[kGateUp];
  const auto whole_steps = [&](int channels) {
    return channels * operand_bytes(mainloop) % kStepBytes == 0;
  };
  // Two routes to one expert load it twice, so that must be rare.
  constexpr int kFewestExpertsPerRoute = 5;
  return tokens <= kMostDecodeTokens && tokens * top_k <= kMostDecodeRoutes &&
         (tokens - 1) * top_k * kFewestExpertsPerRoute <= routed.experts &&
         whole_steps(shape.hidden) && whole_steps(routed.width) && whole_steps(shared.width) &&
         mainloop != Mainloop::dequantize && !shape.has(Mainloop::expand) &&
         !shape.has(Mainloop::blocks) && routed.runs_only(mainloop) && routed.first_channel == 0 &&
         shared.first_channel == 0 && (!shared.present() || shared.runs_only(mainloop));
}

} // namespace

std::optional<DecodePlan> plan_decode_fused(const LayerShape &shape, int bank, int tokens,
                                            int top_k, int sms) {
  const std::array banks = {shape.banks[bank], shape.banks[kSharedBank]};
  if (!suits(shape, banks[kRoutedPart], tokens, top_k)) {
    return std::nullopt;
  }
  const int size = operand_bytes(banks[kRoutedPart].mainloops[kGateUp]);
  const int routes = tokens * top_k;
  DecodePlan plan{};
  plan.part_count = banks[kSharedPart].present() ? kDecodeParts : 1;
  plan.input_count =
      banks[kSharedPart].input_of == banks[kRoutedPart].input_of ? 1 : plan.part_count;
  PartPlan &routed = plan.parts[kRoutedPart] = plan_part(banks[kRoutedPart], routes);
  PartPlan &shared = plan.parts[kSharedPart];
  if (plan.part_count > kSharedPart) {
    shared = plan_part(banks[kSharedPart], 1);
    shared.first_activation = routes * banks[kRoutedPart].width;
  }
  // The shared expert gets every block that rounding leaves over, to make the most of its head
  // start.
  const int routed_blocks = std::max(sms * routed.pairs() / (routed.pairs() + shared.pairs()), 1);
  routed.pairs_per_share = ceil_div(routed.pairs(), routed_blocks);
  shared.pairs_per_share =
      std::max(ceil_div(shared.pairs(), std::max(sms - routed.shares(), 1)), 1);
  routed.first_share = shared.shares();
  plan.shares = shared.shares() + routed.shares();
  plan.shares_before_down = shared.shares() + routed.shares() / 5;
  plan.runs = ceil_div(shape.hidden / kSubtileRows, sms);
  plan.blocks =
      std::max(std::min(plan.shares, sms), ceil_div(shape.hidden / kSubtileRows, plan.runs));
  plan.token_of_route = Divider(top_k);
  for (int index = 0; index < plan.part_count; ++index) {
    PartPlan &part = plan.parts[index];
    part.input =
        plan_operand(tokens, shape.hidden, size, 2 * part.pairs_per_share, kGateUpBytesInFlight);
    part.activations = plan_operand(index == kSharedPart ? tokens : routes, banks[index].width,
                                    size, plan.runs * part.routes, kDownBytesInFlight);
  }

  const int outside_ring = place_all(plan, kDecodeFixedBytes);
  plan.ring_stages =
      std::min((kMostSharedBytes - outside_ring) / kDecodeStageBytes, kMostDecodeStages);
  if (plan.ring_stages < kFewestStages) {
    return std::nullopt;
  }
  plan.shared_bytes = place_all(plan, kDecodeFixedBytes + plan.ring_stages * kDecodeStageBytes);
  return plan;
}

size_t decode_activations(const LayerShape &shape, int bank, int tokens, int top_k) {
  return static_cast<size_t>(std::min(tokens * top_k, kMostDecodeRoutes)) *
             shape.banks[bank].width +
         static_cast<size_t>(std::min(tokens, kMostDecodeTokens)) * shape.banks[kSharedBank].width;
}

} // namespace moekern::cuda::sm90
