#include "draw.h"
#include "kernels/cuda/experts/sm80/plan.h"

#include <catch2/catch_message.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <set>

namespace moekern::cuda::sm80 {
namespace {

constexpr int kSms = 132;

Pass pass_of(int channels, bool gated, bool finds_scales) {
  static float scale = 0.0F;
  return {.output = {.scales = finds_scales ? &scale : nullptr, .scale_row_stride = 1},
          .channels = channels,
          .gated = gated};
}

Load load_of(int routes, int experts) {
  return {routes, experts, most_tiles(routes, experts), most_tiles(routes, experts)};
}

TEST_CASE("a portable stage has one place for each piece, and ldmatrix meets no bank twice") {
  std::set<int> places;
  for (int piece = 0; piece < kStepPieces; ++piece) {
    std::set<int> banks;
    for (int row = 0; row < kGroup; ++row) {
      places.insert(swizzled(row, piece));
      banks.insert(swizzled(row, piece) % 128 / kPieceBytes);
      CHECK(static_cast<int>(at_slice(swizzled(row, piece % 2), piece / 2)) ==
            swizzled(row, piece));
      CHECK(static_cast<int>(at_slice(swizzled(row, piece % 4), piece / 4 * 2)) ==
            swizzled(row, piece));
      CHECK(swizzled(row + kGroup, piece) == swizzled(row, piece) + kGroup * kStepBytes);
    }
    CHECK(banks.size() == kGroup);
  }
  CHECK(places.size() == size_t{kGroup} * kStepPieces);
  CHECK(*places.rbegin() < kGroup * kStepBytes);
}

TEST_CASE("a chunk of blocks fits its row with any skew, and eight rows meet no bank twice",
          "[blocks]") {
  for (int index = static_cast<int>(layouts::kFirstOfBlocks); index < kLayouts; ++index) {
    const IntegerBlocks blocks = blocks_of(kLayoutRows.at(index));
    CAPTURE(kLayoutRows.at(index).name);
    for (const Chunks &chunks : {chunks_of(blocks), gemm_chunks_of(blocks)}) {
      CHECK(chunks.steps * packing::kStepCols % blocks.cols == 0);
      for (int block = 0; block < kPieceBytes; ++block) {
        CHECK(2 * (block * blocks.bytes % kPieceBytes) + chunks.bytes <= chunks.pitch);
      }
      CHECK(chunks.pitch % (2 * kPieceBytes) == kPieceBytes);
    }
    CHECK(chunks_of(blocks).pitch <= kMostPitch);
    CHECK(gemm_chunks_of(blocks).pitch <= kMostGemmPitch);
    for (int variant = 0; variant < kVariants; ++variant) {
      CHECK(blocks_shape_of(variant).stages <= gemm_chunks_of(blocks).steps + 1);
    }
  }
}

void check_division(const Shape &shape) {
  const int rows_at_once = shape.threads() / kStepPieces;
  CHECK(shape.box_rows % rows_at_once == 0);
  CHECK(shape.routes % rows_at_once == 0);
  CHECK(shape.box_rows % (shape.row_warps * kGroup) == 0);
  CHECK(shape.routes % (shape.route_warps * kGroup) == 0);
  CHECK(kScaleBlock % shape.box_rows == 0); // so a box has one scale
  CHECK(std::max(shape.routes, shape.route_scales() + shape.box_scales()) <= shape.threads());
  if (has_panels(shape.kind) || promotes(shape.kind)) {
    CHECK(shape.row_warps % 2 == 0); // so a warp's panels lie in one box
  }
  if (has_panels(shape.kind) && !promotes(shape.kind)) {
    CHECK((shape.span == 1 || shape.span % 2 == 0));
  } else {
    CHECK(shape.span == (shape.kind == WeightKind::widened ? 2 : 1));
  }
  if (shape.holds_weights) { // two panels, for two groups at a time
    CHECK(shape.row_groups() % 2 == 0);
    CHECK(shape.routes % (2 * shape.route_warps * kGroup) == 0);
  }
  if (shape.widens_tokens) {
    CHECK(shape.route_warps == 1);
    CHECK(rows_at_once % kGroup == 0);
    CHECK(shape.routes_offset() + (widened_row(shape.routes - 1) + kGroup + 1) * kStepBytes ==
          shape.scales_offset());
  }
}

TEST_CASE("every portable shape divides among its threads, and fits any GPU") {
  constexpr int kTargetBytes = 12; // static, for each route
  const int architecture = GENERATE(80, 89, 90, 100, 120);
  for (const WeightKind kind : kWeightKinds) {
    for (int variant = 0; variant < kVariants; ++variant) {
      CAPTURE(architecture, kind, variant);
      const Shape shape = shape_of(kind, variant, architecture);
      check_division(shape);
      CHECK(shape.stage_bytes() % kStepBytes == 0);
      CHECK(shape.shared_bytes(MOEKERN_MAX_WIDTH) + shape.routes * kTargetBytes <=
            kPortableSharedBytes);
      CHECK_FALSE((shape.widens_tokens && multiplies_e4m3(architecture)));
      if (shape.widens_tokens) {
        CHECK(shape.threads() * shape.resident == 256); // two warps for each scheduler
      }
      // Plans do not know the architecture.
      CHECK(shape.box_rows == shape_of(kind, variant).box_rows);
      CHECK(shape.routes == shape_of(kind, variant).routes);
    }
  }
}

TEST_CASE("a portable plan covers its channels, and spills only what it has room for") {
  Draw draw;
  int spilling = 0;
  for (int round = 0; round < 5000; ++round) {
    const LayerShape layer = draw.shape();
    const BankShape &bank = layer.banks[0];
    const WeightKind kind = kWeightKinds.at(draw.below(kWeightKinds.size()));
    const bool finds_scales = promotes(kind) && draw.below(2) == 0;
    const int first_row =
        shape_of(kind, kThin).box_scales() > 0 ? 16 * draw.below(kScaleBlock / 16) : 0;
    Pass pass = pass_of(first_row + bank.width, draw.below(2) == 0, finds_scales);
    pass.first_row = first_row;
    const Load load = load_of(draw.size(kMostChunkTokens * MOEKERN_MAX_TOP_K), bank.experts);
    const int sms = draw.size(kSms);
    const bool spares_sms = draw.below(2) == 0;
    const Plan plan = plan_pass(pass, kind, load, sms, spares_sms);
    const int channels = shape_of(kind, plan.variant).channels(pass.gated);
    CAPTURE(round);
    REQUIRE(has_variant(kind, plan.variant));
    REQUIRE(plan.first_channel % channels == 0); // so no box straddles two scale blocks
    REQUIRE((plan.first_channel <= first_row && first_row < plan.first_channel + channels));
    REQUIRE(plan.first_channel + plan.columns * channels >= pass.channels);
    REQUIRE(int64_t{kMostTiles} * plan.columns + plan.blocks <= std::numeric_limits<int>::max());
    REQUIRE(plan.first_channel + (plan.columns - 1) * channels < pass.channels);
    REQUIRE((plan.blocks >= 1 && (!spares_sms || plan.blocks <= sms)));
    REQUIRE(plan.spills == (finds_scales && channels < kScaleBlock));
    if (plan.spills) {
      ++spilling;
      ScratchCarver carver;
      carve_spill(carver, load.routes, bank.width);
      REQUIRE(carver.bytes_needed() >= sizeof(float) * load.routes * bank.width);
      REQUIRE(load.listed * ceil_div(pass.channels, kScaleBlock) <= Counters::kArrivals);
    }
  }
  CHECK(spilling > 100);
}

TEST_CASE("portable tiles are narrow for one token, and grow with an expert's routes") {
  const auto plan_for = [](int tokens) {
    return plan_pass(pass_of(256, true, true), WeightKind::e4m3, load_of(8 * tokens, 256), kSms,
                     false);
  };
  CHECK(plan_for(1).variant == kSliver);
  CHECK(plan_for(1).blocks == 128);
  CHECK(plan_for(64).variant == kThin);
  CHECK(plan_for(512).variant == kLow);
  CHECK(plan_for(1024).variant == kMiddling);
  CHECK(plan_for(4096).variant == kLargest);
}

TEST_CASE("packed weights get a warp for each panel at one token, and hold more routes later") {
  const auto plan_for = [](int tokens) {
    return plan_pass(pass_of(2880, true, false), WeightKind::packed, load_of(4 * tokens, 128), kSms,
                     false);
  };
  CHECK(plan_for(1).variant == kSliver);
  CHECK(plan_for(1).blocks == 4 * 2880 / packing::kPanelRows);
  CHECK(plan_for(64).variant == kThin);
  CHECK(plan_for(512).variant == kMiddling);
  CHECK(plan_for(4096).variant == kLargest);
}

TEST_CASE("four-bit weights for e4m3 get a kernel of their own at every size", "[four-bit-e4m3]") {
  const auto plan_for = [](int tokens) {
    Pass pass = pass_of(768, true, true);
    pass.mainloop = Mainloop::expand;
    return plan_pass(pass, kind_of(pass, false), load_of(8 * tokens, 128), kSms, false);
  };
  CHECK(plan_for(1).kind == WeightKind::expanded);
  CHECK(plan_for(1).variant == kSliver);
  CHECK(plan_for(64).variant == kThin);
  CHECK(plan_for(64).spills);
  CHECK(plan_for(512).variant == kLargest);
  CHECK_FALSE(plan_for(512).spills);
}

} // namespace
} // namespace moekern::cuda::sm80
