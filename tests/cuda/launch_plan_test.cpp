#include "draw.h"
#include "kernels/cuda/sm90/decode_plan.h"

#include <catch2/catch_test_macros.hpp>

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
      if (const RouterPlan plan = plan_router(experts, groups); plan.in_registers()) {
        CAPTURE(experts, groups);
        REQUIRE(plan.group_size * groups == experts);
        REQUIRE(groups << plan.lane_shift <= kLanes);
        REQUIRE(plan.run << plan.lane_shift >= plan.group_size);
        ++in_registers;
      }
    }
  }
  CHECK(in_registers > 0);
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
    const GemmPlan plan = plan_gemm(routes, shape.experts, shape.hidden, columns, sms);
    REQUIRE(plan.blocks >= 1);
    REQUIRE(plan.blocks <= sms);
    REQUIRE((!plan.paired || plan.blocks % 2 == 0));
    REQUIRE(plan.band >= 1);
  }
}

using sm90::DecodePlan;
using sm90::kStackStrips;
using sm90::kStripRows;
using sm90::OperandPlan;

void check_decode_work(const DecodePlan &plan, const LayerShape &shape, int routes, int top_k) {
  const int strips = routes * plan.strips_per_route;
  REQUIRE(plan.strips_per_route * kStripRows == shape.width);
  REQUIRE(plan.shares == ceil_div(strips, plan.strips_per_share));
  REQUIRE(divides_exactly(plan.route_of_strip, plan.strips_per_route, strips));
  REQUIRE(divides_exactly(plan.token_of_route, top_k, routes));

  REQUIRE(plan.blocks * plan.runs * kStripRows >= shape.hidden);
  REQUIRE(plan.places >= routes);
  // The routes of a stack must be columns of one MMA.
  REQUIRE((routes <= kStackStrips || plan.places % kStackStrips == 0));
  REQUIRE(divides_exactly(plan.run_of_place, plan.places, plan.runs * plan.places + kStackStrips));
}

void check_operand(const DecodePlan &plan, const OperandPlan &operand, int rows, int channels,
                   DType dtype) {
  const int row_bytes = operand.steps() * kStepBytes;
  const int items = row_bytes / size_of(dtype) / 8;
  REQUIRE(channels * size_of(dtype) % kStepBytes == 0); // the map of strips cannot clip a step
  REQUIRE(row_bytes >= channels * size_of(dtype));
  REQUIRE(operand.rows == rows);
  REQUIRE(operand.pitch >= rows);
  REQUIRE(operand.window >= 1);
  REQUIRE(divides_exactly(operand.row_of_item, items, rows * items));

  const int start = sm90::kDecodeFixedBytes + plan.ring_stages * sm90::kDecodeStageBytes;
  const int rows_read_past_pitch = std::max(round_up(rows, kStackStrips) - operand.pitch, 0);
  REQUIRE(start + operand.pitch * row_bytes + rows_read_past_pitch * 16 <= plan.scales_offset);
  REQUIRE(plan.scales_offset + rows * operand.steps() * size_of(DType::f32) <= plan.results_offset);
}

void check_decode_memory(const DecodePlan &plan) {
  REQUIRE(plan.ring_stages >= 1);
  REQUIRE(plan.ring_stages <= sm90::kMostDecodeStages);
  REQUIRE(plan.scales_offset % 16 == 0);
  REQUIRE(plan.results_offset % 4 == 0);
  REQUIRE(plan.results_offset + plan.runs * plan.places * kStripRows * size_of(DType::bf16) <=
          plan.shared_bytes);
  REQUIRE(plan.shared_bytes <= kMostSharedBytes);
}

TEST_CASE("a decode plan covers both GEMMs and fits shared memory") {
  Draw draw;
  int planned = 0;
  for (int round = 0; round < 40'000; ++round) {
    const LayerShape shape = draw.shape(round % 4 == 0 ? MOEKERN_WIDTH_MULTIPLE : 64);
    const int tokens = draw.size(2 * sm90::kMostDecodeTokens);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    const int sms = draw.size(kMostSms);
    const std::optional<DecodePlan> plan = sm90::plan_decode(shape, tokens, top_k, sms);
    if (!plan) {
      continue;
    }
    ++planned;
    CAPTURE(shape.weights, shape.experts, shape.hidden, shape.width, tokens, top_k, sms);
    REQUIRE(tokens <= sm90::kMostDecodeTokens);
    REQUIRE(tokens * top_k <= sm90::kMostDecodeRoutes);
    REQUIRE(plan->blocks <= sms);
    check_decode_work(*plan, shape, tokens * top_k, top_k);
    check_operand(*plan, plan->input, tokens, shape.hidden, shape.weights);
    check_operand(*plan, plan->activations, tokens * top_k, shape.width, shape.weights);
    check_decode_memory(*plan);
  }
  CHECK(planned > 100);
}

} // namespace
} // namespace moekern::cuda
