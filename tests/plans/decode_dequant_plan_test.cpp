// The dequantising decode kernel's plan: every unit is taken once, and what a share needs fits.
#include "draw.h"

#include "kernels/cuda/experts/sm90/decode_dequant/plan.h"

#include <catch2/catch_test_macros.hpp>

namespace moekern::cuda::sm90 {
namespace {

constexpr int kMostSms = 160;

// One expert takes all it can, which makes the most visits.
int most_visits(int routes, int experts, int visit_routes) {
  const int lone = std::min(routes, experts) - 1;
  return lone + ceil_div(routes - lone, visit_routes);
}

void check_pass(const DequantPlan &plan, const DequantPart &part, int pass, int visits, int rows,
                int cols) {
  const UnitPlan &units = part.passes[pass];
  const int count = visits * units.per_visit;
  const int pitch = resident_pitch(ceil_div(cols, packing::kStepCols));
  REQUIRE(units.per_visit * packing::kPanelRows == rows);
  int end = 0;
  bool sound = true;
  for (int block = 0; block < part.blocks; ++block) {
    const UnitRange share = share_of_units(part, count, block);
    sound = sound && share.first == end && share.end >= end &&
            share.end - share.first <= ceil_div(count, part.blocks);
    end = share.end;
    if (share.first < share.end) {
      const int first = units.visit_of_unit(share.first);
      const int last = units.visit_of_unit(share.end - 1);
      sound =
          sound && first == share.first / units.per_visit &&
          last == (share.end - 1) / units.per_visit &&
          plan.rows_offset + (last - first + 1) * plan.visit_routes() * pitch <= plan.masks_offset;
    }
  }
  REQUIRE(sound);
  REQUIRE(end == count);
}

void check_part(const DequantPlan &plan, const DequantPart &part, int hidden, const BankShape &bank,
                int visits) {
  REQUIRE(part.blocks >= 1);
  check_pass(plan, part, 0, visits, bank.width, hidden);
  check_pass(plan, part, 1, visits, hidden, bank.first_channel + bank.width);
}

TEST_CASE("a plan of decode_dequant covers both GEMMs and fits shared memory") {
  constexpr std::array kFormats = {Format{layouts::kE4m3}, Format{layouts::kMxfp4},
                                   Format{.layout = layouts::kInt4, .zero_points = true}};
  Draw draw;
  std::array<int, 2> planned{};
  for (int round = 0; round < 60'000; ++round) {
    LayerShape shape = draw.shape_with_recipes();
    const Format format = kFormats.at(draw.below(kFormats.size()));
    for (BankShape &bank : shape.banks) {
      bank.formats.fill({layouts::kMxfp4}); // the smallest
    }
    shape.banks[0].formats.at(round % kPasses) = format;
    const int tokens = draw.size(2 * kMostDequantTokens);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    const int sms = draw.size(kMostSms);
    const std::optional<DequantPlan> plan = plan_decode_dequant(shape, tokens, top_k, sms);
    if (!plan) {
      continue;
    }
    CAPTURE(round, tokens, top_k, sms);
    const int routes = tokens * top_k;
    const BankShape &shared = shape.banks[kSharedBank];
    REQUIRE(routes <= std::min(kMostDequantRoutes, 32 * plan->mask_words));
    REQUIRE(plan->visit_routes() >= std::min(tokens, kMostVisitRoutes));
    REQUIRE(plan->stages >= 2);
    REQUIRE(plan->rows_offset >=
            kDequantFixedBytes + plan->stages * kDequantMmaWarps * ktile_bytes(format));
    REQUIRE((plan->rows_offset % 16 == 0 && plan->masks_offset % 16 == 0));
    REQUIRE(plan->masks_offset + 4 * plan->mask_words * shape.experts <= plan->shared_bytes);
    REQUIRE(plan->shared_bytes <= kMostSharedBytes);
    REQUIRE(plan->parts[0].first_block == plan->parts[1].blocks);
    REQUIRE(plan->parts[0].blocks + plan->parts[1].blocks == sms);

    const int most = most_visits(routes, shape.experts, plan->visit_routes());
    for (const int visits : {0, draw.size(most), most}) {
      check_part(*plan, plan->parts[0], shape.hidden, shape.banks[0], visits);
    }
    if (shared.present()) {
      check_part(*plan, plan->parts[1], shape.hidden, shared, ceil_div(tokens, kMostVisitRoutes));
    }
    ++planned.at(shared.present() ? 1 : 0);
  }
  CHECK(planned[0] > 100);
  CHECK(planned[1] > 100);
}

TEST_CASE("rounds take each unit once, and only one leaves the schedulers unequal") {
  constexpr int kFirst = 7;
  for (const auto &[warps_per_unit, long_down] : {std::pair{1, false}, {2, false}, {1, true}}) {
    for (int units = 0; units < 100; ++units) {
      CAPTURE(warps_per_unit, long_down, units);
      int taken = 0;
      int rounds = 0;
      Rounds round({kFirst, kFirst + units}, warps_per_unit == 2, long_down);
      CHECK((round.size == 0) == (units == 0));
      for (; !round.is_over(); round.advance(), ++rounds) {
        const int warps = round.size * warps_per_unit;
        REQUIRE(round.first == kFirst + taken);
        REQUIRE(warps <= kDequantMmaWarps);
        REQUIRE((warps > 4 || round.size == units));
        REQUIRE(((long_down ? round.is_last() : rounds == 0) || warps % 4 == 0));
        taken += round.size;
        REQUIRE(round.is_last() == (taken == units));
      }
      CHECK(taken == units);
      CHECK(rounds == ceil_div(units * warps_per_unit, kDequantMmaWarps));
    }
  }
}

} // namespace
} // namespace moekern::cuda::sm90
