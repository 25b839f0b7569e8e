// The decode kernel's plan: all that it places fits, whatever the formats and the batch.
#include "draw.h"

#include "kernels/cuda/experts/decode/plan.h"
#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/layer/scratch.h"

#include <catch2/catch_test_macros.hpp>

namespace moekern::cuda::decode {
namespace {

LayerShape draw_shape(Draw &draw) {
  draw.expands = draw.below(4) == 0;
  constexpr std::array kDequantized{Format{layouts::kMxfp4},
                                    Format{layouts::kNvfp4},
                                    Format{layouts::kInt4, false, true},
                                    Format{layouts::kInt4, true, true},
                                    Format{layouts::kE4m3},
                                    Format{layouts::kPanels4},
                                    Format{layouts::kPanels5},
                                    Format{layouts::kPanels6},
                                    Format{layouts::kPanels8},
                                    Format{layouts::kLossless}};
  LayerShape shape = draw.shape_with_recipes();
  const bool has_blocks = draw.below(4) == 0;
  for (BankShape &bank : shape.banks) {
    for (const int pass : {kGateUp, kDown}) {
      Mainloop &mainloop = bank.mainloops.at(pass);
      if (has_blocks && mainloop != Mainloop::plain) {
        constexpr int kFirst = static_cast<int>(layouts::kFirstOfBlocks);
        mainloop = Mainloop::blocks;
        bank.formats.at(pass) = {static_cast<Layout>(kFirst + draw.below(kLayouts - kFirst))};
        continue;
      }
      bank.formats.at(pass) =
          mainloop == Mainloop::expand       ? Format{layouts::kInt4ForE4m3, false, true}
          : mainloop == Mainloop::dequantize ? kDequantized.at(draw.below(kDequantized.size()))
          : mainloop == Mainloop::e4m3       ? Format{layouts::kE4m3}
                                             : Format{};
    }
  }
  shape.routes_in_registers = shape.logits <= 512;
  shape.router_inputs = shape.hidden;
  shape.router_value_bytes = 2 * draw.size(2);
  return shape;
}

void check_stage(const Plan &plan, const PassPlan &pass, int panels, int columns) {
  CAPTURE(panels, columns);
  const StageShape stage = shape_stage(pass, panels, columns, plan.stage_bytes);
  REQUIRE(stage.bytes <= plan.ring_bytes);
  REQUIRE(stage.steps >= pass.fewest_steps[columns <= kGroup ? 0 : 1]);
  REQUIRE(stage.panel_bytes % 16 == 0);
  REQUIRE((!pass.quantized() || stage.operand_offset % 1024 == 0));
  if (pass.mainloop == Mainloop::blocks) {
    REQUIRE(stage.panel_bytes % pass.chunks().panel_bytes() == 0);
    REQUIRE(columns <= kGroup);
    return;
  }
  if (pass.packed) {
    return;
  }
  REQUIRE(stage.panel_bytes % kLineBytes == 0);
  // Each line has its scale from one lane.
  REQUIRE(stage.operand_offset / kLineBytes <= kInputScales);
}

void check_router(const Plan &plan, const LayerShape &shape) {
  const RouterTiles &tiles = plan.router;
  REQUIRE(tiles.rows <= kRouterRows);
  REQUIRE(tiles.rows * tiles.row_tiles >= shape.logits);
  REQUIRE(tiles.count == tiles.row_tiles * ceil_div(plan.tokens, kGroup));
  REQUIRE(plan.tokens * shape.logits <= Counters::kLogits);
  REQUIRE(tiles.chunk_bytes * shape.router_value_bytes / 2 <= tiles.pitch);
  REQUIRE((tiles.rows + std::min(plan.tokens, kGroup)) * tiles.pitch <= plan.staging_bytes);
}

TEST_CASE("a plan of the decode kernel fits shared memory") {
  Draw draw;
  int plans = 0;
  int routers = 0;
  for (int round = 0; round < 5000; ++round) {
    CAPTURE(round);
    const LayerShape shape = draw_shape(draw);
    const Batch batch{.tokens = draw.size(300), .top_k = draw.size(16), .has_router_input = true};
    const int sms = draw.size(300);
    const Room room = round % 2 == 0 ? Room{sms, kMostSharedBytes} : sm80::decode_room(sms);
    const std::optional<Plan> plan = plan_decode(shape, batch, room);
    if (!plan) {
      continue;
    }
    ++plans;
    REQUIRE(plan->shares <= std::min(room.sms, Counters::kShares));
    REQUIRE(plan->shared_bytes <= room.shared_bytes);
    REQUIRE(plan->weights_offset - plan->counts_offset() >= 4 * shape.experts);
    REQUIRE(plan->experts_offset + 2 * batch.routes() <= plan->shared_bytes);
    REQUIRE((kMmaWarps + 1) * plan->staging_bytes <= plan->ring_bytes);
    // A warp may run the router for another block while the others route.
    REQUIRE(plan->routing_offset >= kFixedBytes + plan->staging_bytes);
    if (plan->router.count > 0) {
      ++routers;
      check_router(*plan, shape);
    }
    for (int index = 0; index < kMostBanks; ++index) {
      for (int kind = 0; kind < kPasses && shape.banks.at(index).present(); ++kind) {
        const PassPlan &pass = plan->passes.at(index).at(kind);
        const int size = 1 << pass.visit_shift;
        REQUIRE((size >= kGroup && size <= room.columns));
        REQUIRE((pass.most_units >= 1 && pass.most_units << pass.unit_shift <= kMmaWarps));
        for (const int columns : {1, draw.size(size), size}) {
          check_stage(*plan, pass, pass.most_units << pass.unit_shift, columns);
          check_stage(*plan, pass, draw.size(pass.most_units) << pass.unit_shift, columns);
        }
      }
    }
  }
  CHECK(plans > 1500);
  CHECK(routers > 1000);
}

TEST_CASE("works are planned ahead only where each route is sure to have an expert") {
  Draw draw;
  int plans = 0;
  for (int round = 0; round < 5000; ++round) {
    CAPTURE(round);
    LayerShape shape = draw_shape(draw);
    shape.routes_to_banks = round % 2 == 0;
    const Batch batch{.tokens = draw.size(20),
                      .top_k = draw.size(8),
                      .has_ids = round % 5 == 0,
                      .has_types = round % 7 == 0};
    const std::optional<Plan> plan = plan_decode(shape, batch, {132, kMostSharedBytes});
    if (plan && plan->by_route) {
      ++plans;
      REQUIRE((shape.routes_to_banks && !batch.has_ids && !batch.has_types));
      REQUIRE_FALSE(shape.banks[1].present());
      REQUIRE(plan->routing_warps < kMmaWarps); // the next one prefetches
    }
  }
  CHECK(plans > 100);
}

TEST_CASE("the decode kernel's scratch suffices for any smaller batch that it takes") {
  Draw draw;
  int plans = 0;
  for (int round = 0; round < 5000; ++round) {
    CAPTURE(round);
    const LayerShape shape = draw_shape(draw);
    const int tokens = draw.size(1000);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    const Batch smaller{draw.size(tokens), draw.size(top_k)};
    if (plan_decode(shape, smaller, {132, kMostSharedBytes})) {
      ++plans;
      const Load load = largest_load(shape, tokens, top_k);
      ScratchCarver given;
      ScratchCarver used;
      carve_decode(given, shape, load.tokens, load.routes);
      carve_decode(used, shape, smaller.tokens, smaller.routes());
      REQUIRE(used.bytes_needed() <= given.bytes_needed());
    }
  }
  CHECK(plans > 2000);
}

} // namespace
} // namespace moekern::cuda::decode
