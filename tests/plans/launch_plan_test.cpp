#include "draw.h"
#include "kernels/cuda/experts/passes.h"
#include "kernels/cuda/experts/sm90/decode_fused/plan.h"
#include "kernels/cuda/experts/sm90/plan.h"
#include "kernels/cuda/route/plan.h"
#include "kernels/cuda/sort/plan.h"
#include "kernels/formats/fp8.h"

#include <catch2/catch_test_macros.hpp>

#include <vector>

namespace moekern::cuda {
namespace {

constexpr int kLanes = 32;
constexpr int kMostSms = 144;

// Its quotient never falls as the dividend grows, so the ends of each step settle all between.
bool divides_exactly(const Divider &divide, int divisor, int most) {
  for (int64_t first = 0; first <= most; first += divisor) {
    const int64_t last = std::min<int64_t>(first + divisor - 1, most);
    if (divide(static_cast<int>(first)) != first / divisor ||
        divide(static_cast<int>(last)) != first / divisor) {
      return false;
    }
  }
  return true;
}

TEST_CASE("Divider finds the token of every route") {
  CHECK_FALSE(Divider().present());
  for (int top_k = 1; top_k <= MOEKERN_MAX_TOP_K; ++top_k) {
    CAPTURE(top_k);
    REQUIRE(Divider(top_k).present());
    REQUIRE(divides_exactly(Divider(top_k), top_k, kMostRoutes));
  }
}

TEST_CASE("Divider is exact up to its stated limit") {
  // Smaller divisors have too many steps to try them all.
  for (int divisor = 128; divisor <= MOEKERN_MAX_BLOCK_SIZE; ++divisor) {
    CAPTURE(divisor);
    REQUIRE(divides_exactly(Divider(divisor), divisor, static_cast<int>((1U << 31) / divisor)));
  }
}

TEST_CASE("a router's lanes hold every expert") {
  int in_registers = 0;
  for (int experts = 1; experts <= MOEKERN_MAX_EXPERTS; ++experts) {
    for (int groups = 1; groups <= experts; ++groups) {
      if (experts % groups != 0) {
        continue;
      }
      if (const RouterPlan plan = plan_router({.groups = groups}, experts); plan.in_registers()) {
        CAPTURE(experts, groups);
        REQUIRE(plan.contests[0].group_size * groups == experts);
        REQUIRE(groups << plan.lane_shift <= kLanes);
        REQUIRE(plan.run << plan.lane_shift >= plan.contests[0].group_size);
        ++in_registers;
      }
    }
  }
  CHECK(in_registers > 0);
}

TEST_CASE("a router's lanes hold the longest range of any type") {
  std::vector<moekern_expert_range> ranges = {{4000, 96}, {8, 400}, {0, 4}};
  const auto plan_for = [&] {
    return plan_router(
        {.groups = 4, .types = static_cast<int>(ranges.size()), .type_ranges = ranges.data()},
        MOEKERN_MAX_EXPERTS);
  };
  const RouterPlan plan = plan_for();
  REQUIRE(plan.in_registers());
  CHECK(plan.run << plan.lane_shift >= 100);
  CHECK(plan.contests[0].first == 4000);
  CHECK(plan.contests[1].group_size == 100);
  ranges.resize(RouterPlan::kMostTypes + 1, {0, 4});
  CHECK_FALSE(plan_for().in_registers());
}

TEST_CASE("tokens share a warp only in large batches, where each has lanes for its choices") {
  const auto sharing = [](int tokens, int experts, const Routing &routing) {
    const Rows logits{nullptr, DType::f32, tokens, experts, experts};
    return tokens_per_warp(make_route_job({routing, logits}, plan_router(routing, experts)));
  };
  CHECK(sharing(16384, 8, {.top_k = 2}) == 16);
  CHECK(sharing(16384, 9, {.top_k = 2}) == 8);
  CHECK(sharing(16384, 8, {.top_k = 5}) == 4);
  CHECK(sharing(16384, 128, {.top_k = 8}) == 4);
  CHECK(sharing(64, 8, {.top_k = 2}) == 1);
  CHECK(sharing(16384, 129, {.top_k = 8}) == 1);
  CHECK(sharing(16384, 128, {.top_k = 9}) == 1);
  CHECK(sharing(16384, 8, {.top_k = 2, .groups = 2}) == 1);
  CHECK(sharing(16384, 8, {.top_k = 2, .logit_scale = 2.0F}) == 1);
}

void check_sort(int routes, int cells) {
  CAPTURE(routes, cells);
  const SortPlan plan = plan_sort(routes, cells);
  REQUIRE(plan.blocks >= 1);
  REQUIRE(plan.blocks * plan.part >= routes);
  REQUIRE(plan.spans >= 1);
  REQUIRE(plan.spans <= kMostSpans);
  REQUIRE(plan.spans * plan.span >= routes);
  // A block counts only the span of its first route, so its part must not reach into the next.
  REQUIRE((plan.spans == 1 || plan.span % plan.part == 0));
}

TEST_CASE("a sort's parts and spans cover its routes") {
  check_sort(0, 0);
  Draw draw;
  for (int round = 0; round < 20'000; ++round) {
    const int routes = draw.size(kMostRoutes);
    check_sort(routes, 0);
    check_sort(routes, routes + draw.size(MOEKERN_MAX_EXPERTS * MOEKERN_MAX_BLOCK_SIZE));
  }
}

TEST_CASE("a GEMM keeps to its SMs, in whole pairs") {
  Draw draw;
  for (int round = 0; round < 20'000; ++round) {
    const LayerShape shape = draw.shape();
    const int routes = draw.size(kMostRoutes) - 1;
    const int columns = ceil_div(shape.hidden, tile_channels(round % 2 == 0));
    const int sms = draw.size(kMostSms);
    CAPTURE(routes, shape.experts, shape.hidden, columns, sms);
    const GemmPlan plan = sm90::plan_gemm(shape.banks[0].mainloops[kDown], routes, shape.experts,
                                          shape.hidden, columns, sms);
    REQUIRE(plan.blocks >= 1);
    REQUIRE(plan.blocks <= sms);
    REQUIRE((!plan.paired || plan.blocks % 2 == 0));
    REQUIRE(plan_raster_group(routes, shape.experts) >= 1);
  }
}

using sm90::DecodePlan;
using sm90::kStackSubtiles;
using sm90::kSubtileRows;
using sm90::OperandPlan;
using sm90::PartPlan;

void check_part(const DecodePlan &plan, const PartPlan &part, const BankShape &bank, int routes) {
  REQUIRE(part.routes == routes);
  REQUIRE(part.gated() == bank.gated);
  REQUIRE(part.pairs_per_route * part.pair_rows == bank.width);
  REQUIRE(divides_exactly(part.route_of_pair, part.pairs_per_route, part.pairs()));
  REQUIRE(part.places >= routes);
  // The routes of a stack must be columns of one MMA.
  REQUIRE((routes <= kStackSubtiles || part.places % kStackSubtiles == 0));
  REQUIRE(
      divides_exactly(part.run_of_place, part.places, plan.runs * part.places + kStackSubtiles));
}

// It lies from `start` on. Returns where it ends.
int check_operand(const OperandPlan &operand, int start, int rows, int channels,
                  Mainloop mainloop) {
  const int row_bytes = operand.steps() * kStepBytes;
  const int items = row_bytes / operand_bytes(mainloop) / 8;
  REQUIRE(operand.channels == channels);
  REQUIRE(channels * operand_bytes(mainloop) % kStepBytes ==
          0); // the map of subtiles cannot clip a step
  REQUIRE(row_bytes >= channels * operand_bytes(mainloop));
  REQUIRE(operand.rows == rows);
  REQUIRE(operand.pitch >= rows);
  REQUIRE(operand.window >= 1);
  REQUIRE(divides_exactly(operand.row_of_item, items, rows * items));

  const int rows_read_past_pitch = std::max(round_up(rows, kStackSubtiles) - operand.pitch, 0);
  REQUIRE(operand.offset >= start);
  REQUIRE(operand.offset % 16 == 0);
  REQUIRE(operand.scales_offset % 16 == 0);
  REQUIRE(operand.offset + operand.pitch * row_bytes + rows_read_past_pitch * 16 <=
          operand.scales_offset);
  return operand.scales_offset + rows * operand.steps() * size_of(DType::f32);
}

void check_parts(const DecodePlan &plan, const LayerShape &shape, int tokens, int top_k) {
  const int ring_end = sm90::kDecodeFixedBytes + plan.ring_stages * sm90::kDecodeStageBytes;
  int inputs_end = ring_end;
  int activations_end = ring_end;
  int results_end = plan.parts[0].results_offset;
  int shares = plan.shares;
  size_t activations = 0;
  for (int index = 0; index < plan.part_count; ++index) {
    const bool shared = index == sm90::kSharedPart;
    const PartPlan &part = plan.parts[index];
    const BankShape &bank = shape.banks.at(shared ? kSharedBank : 0);
    const int rows = shared ? tokens : tokens * top_k;
    const Mainloop mainloop = shape.banks[0].mainloops[kGateUp];
    REQUIRE(bank.runs_only(mainloop));
    check_part(plan, part, bank, shared ? 1 : rows);
    const bool borrows = shared && bank.input_of == 0;
    REQUIRE((index >= plan.input_count) == borrows);
    REQUIRE((!borrows || part.input.offset == plan.parts[0].input.offset));
    inputs_end =
        check_operand(part.input, borrows ? ring_end : inputs_end, tokens, shape.hidden, mainloop);
    activations_end = check_operand(part.activations, activations_end, rows, bank.width, mainloop);
    REQUIRE(part.results_offset >= std::max({inputs_end, activations_end, results_end}));
    REQUIRE(part.results_offset % 4 == 0);
    results_end = part.results_offset + plan.runs * (shared ? kStackSubtiles : part.places) *
                                            kSubtileRows * size_of(DType::bf16);
    shares -= ceil_div(part.pairs(), part.pairs_per_share);
    REQUIRE(part.first_share == shares);
    REQUIRE(static_cast<size_t>(part.first_activation) == activations);
    activations += static_cast<size_t>(rows) * bank.width;
  }
  REQUIRE(std::max(inputs_end, activations_end) <= plan.parts[0].results_offset);
  REQUIRE(results_end <= plan.shared_bytes);
  REQUIRE(shares == 0);
  REQUIRE(activations <= sm90::decode_activations(shape, 0, tokens, top_k));
}

TEST_CASE("only a layer that needs it takes the GEMM's build with recipes") {
  const auto needs_recipes = [](const Matrix &matrix, Quantization quantization) {
    const ActivationFormat input{quantization == Quantization::none ? ActivationType::floats
                                                                    : ActivationType::e4m3};
    const Bank bank{matrix, matrix, matrix, {Function::silu}, input, input};
    GemmBank passes = make_passes(bank);
    passes.passes[kGateUp].output = by_position({.quantization = quantization});
    return has_recipe({}, passes);
  };
  const Matrix plain{nullptr, DType::bf16, 1, kScaleBlock, kScaleBlock};
  Matrix scaled{nullptr, DType::e4m3, 1, kScaleBlock, kScaleBlock};
  scaled.format.layout = layouts::kE4m3;
  scaled.scales.dtype = DType::f32;
  CHECK(!needs_recipes(plain, Quantization::none));
  CHECK(!needs_recipes(scaled, Quantization::groups));
  CHECK(!needs_recipes(scaled, Quantization::tokens));
  CHECK(needs_recipes(scaled, Quantization::power_of_two));
  scaled.scales.dtype = DType::e8m0;
  CHECK(needs_recipes(scaled, Quantization::groups));
}

TEST_CASE("a decode plan covers both GEMMs and fits shared memory") {
  Draw draw;
  std::array<int, sm90::kDecodeParts> planned{};
  for (int round = 0; round < 80'000; ++round) {
    const LayerShape shape = draw.shape_with_recipes(round % 4 == 0 ? MOEKERN_WIDTH_MULTIPLE : 64);
    const int tokens = draw.size(2 * sm90::kMostDecodeTokens);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    const int sms = draw.size(kMostSms);
    const std::optional<DecodePlan> plan = sm90::plan_decode_fused(shape, 0, tokens, top_k, sms);
    if (!plan) {
      continue;
    }
    CAPTURE(round, shape.experts, shape.hidden, tokens, top_k, sms);
    REQUIRE(plan->part_count == (shape.banks[kSharedBank].present() ? 2 : 1));
    ++planned.at(plan->part_count - 1);
    REQUIRE(tokens <= sm90::kMostDecodeTokens);
    REQUIRE(tokens * top_k <= sm90::kMostDecodeRoutes);
    REQUIRE(divides_exactly(plan->token_of_route, top_k, tokens * top_k));
    REQUIRE(plan->blocks <= sms);
    REQUIRE(plan->blocks * plan->runs * kSubtileRows >= shape.hidden);
    REQUIRE(plan->ring_stages >= 1);
    REQUIRE(plan->ring_stages <= sm90::kMostDecodeStages);
    REQUIRE(plan->shared_bytes <= kMostSharedBytes);
    check_parts(*plan, shape, tokens, top_k);
  }
  CHECK(std::ranges::min(planned) > 100);
}

} // namespace
} // namespace moekern::cuda
