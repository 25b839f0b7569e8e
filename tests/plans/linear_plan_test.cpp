#include "draw.h"
#include "kernels/cuda/experts/sm90/linear/plan.h"

#include <catch2/catch_test_macros.hpp>

#include <set>

namespace moekern::cuda::linear {
namespace {

constexpr int kSms = 132;
constexpr int kDraws = 2000;

struct Shape {
  DType weights;
  int tokens;
  int channels;
  int depth;
  bool gated = false;
  bool settled = false;
  DType half = DType::bf16; // of the input, with f32 weights

  // Plans only look at addresses, and null is aligned.
  LinearCall call() const {
    const Matrix matrix{.dtype = weights,
                        .experts = 1,
                        .rows = channels,
                        .cols = depth,
                        .row_stride = depth,
                        .settled = settled};
    const DType input = weights == DType::f32 ? half : weights;
    return {.matrix = matrix,
            .up = gated ? matrix : Matrix{},
            .activation = {},
            .input = {nullptr, input, tokens, depth, depth},
            .output = {nullptr, DType::f32, tokens, channels, channels}};
  }
};

Shape any_shape(Draw &draw) {
  const int multiple = draw.below(4) == 0 ? 1 : kPieceBytes;
  return {std::array{DType::bf16, DType::f16, DType::e4m3, DType::f32}.at(draw.below(4)),
          draw.size(MOEKERN_MAX_TOKENS),
          draw.size(MOEKERN_MAX_WIDTH),
          multiple * draw.size(MOEKERN_MAX_WIDTH / multiple),
          draw.below(2) == 0,
          draw.below(2) == 0,
          draw.below(2) == 0 ? DType::bf16 : DType::f16};
}

Algorithm algorithm_of(const LinearCall &call) {
  return kVariants.at(plan_call(call, kSms).variant).algorithm;
}

TEST_CASE("A dense GEMM's tiles fit their kernel and cover the output once") {
  Draw draw;
  for (int round = 0; round < kDraws; ++round) {
    const Shape shape = any_shape(draw);
    const int sms = draw.size(kSms);
    CAPTURE(shape.weights, shape.tokens, shape.channels, shape.depth, shape.gated, sms);
    const LinearCall call = shape.call();
    const Plan plan = plan_call(call, sms);
    const Variant &variant = kVariants.at(plan.variant);
    const int rows = plan.channels * (shape.gated ? 2 : 1);
    REQUIRE(rows + (variant.algorithm == Algorithm::joint ? plan.tokens : 0) <= variant.rows);
    REQUIRE(plan.tokens <= variant.tokens);
    REQUIRE(variant.takes(operands_of(call)));
    if (variant.algorithm == Algorithm::staged) {
      REQUIRE((shape.settled || in_halves(operands_of(call))));
      REQUIRE(plan.row_bytes % kKtileBytes == 0);
      REQUIRE(plan.staged_pitch >= shape.depth * size_of(shape.weights));
      REQUIRE(plan.token_pitch >= (in_halves(operands_of(call)) ? plan.row_bytes : 0));
      REQUIRE(plan.staged_pitch * rows + plan.token_pitch * plan.tokens <= plan.staged_bytes);
      REQUIRE(plan.staged_bytes <= kMostStagedBytes);
    }

    // Each tile starts where the one before it ends, from the first output to the last.
    const Tile first = plan.tile(0, call.output);
    REQUIRE((first.first_channel == 0 && first.first_token == 0));
    for (const int block : {0, plan.channel_tiles - 1, draw.below(plan.blocks), plan.blocks - 1}) {
      const Tile tile = plan.tile(block, call.output);
      REQUIRE((tile.channels >= 1 && tile.channels <= plan.channels));
      REQUIRE((tile.tokens >= 1 && tile.tokens <= plan.tokens));
      const bool ends_row = tile.first_channel + tile.channels == shape.channels;
      const bool is_last = ends_row && tile.first_token + tile.tokens == shape.tokens;
      REQUIRE(is_last == (block == plan.blocks - 1));
      const Tile next = plan.tile(block + 1, call.output);
      REQUIRE(next.first_channel == (ends_row ? 0 : tile.first_channel + tile.channels));
      REQUIRE((is_last || next.first_token == tile.first_token + (ends_row ? tile.tokens : 0)));
    }
  }
}

TEST_CASE("On wgmma, tiles cover the output once, in the segments of the other kernels") {
  Draw draw;
  for (int round = 0; round < kDraws / 4; ++round) {
    const DType type = round % 2 == 0 ? DType::bf16 : DType::e4m3;
    const Shape shape{type, 32 + draw.size(5000), draw.size(3000), 16 * draw.size(1000),
                      draw.below(2) == 0};
    CAPTURE(type, shape.tokens, shape.channels, shape.depth, shape.gated);
    const LinearCall call = shape.call();
    const sm90::LinearPlan plan =
        sm90::plan_linear(call, draw.size(kSms), Plan{}.cycles).value_or(sm90::LinearPlan{});
    const sm90::LinearCluster &cluster = plan.cluster;
    const sm90::LinearVariant &variant = sm90::kLinearVariants.at(plan.variant);
    REQUIRE(plan.segment_steps * sm90::linear_step_bytes(type) ==
            plan_call(call, kSms).segment_bytes);
    REQUIRE(plan.block_segments * cluster.splits * plan.segment_steps >= plan.steps);
    REQUIRE(variant.takes(type));
    REQUIRE(plan.blocks % cluster.size() == 0);
    REQUIRE((cluster.splits == 1 || (plan.blocks == plan.works() && variant.can_split())));
    REQUIRE(plan.stages >= 2);
    const int parts = cluster.splits == 1 ? 0 : plan.segments * variant.tokens * variant.rows;
    REQUIRE(plan.stages * variant.stage_bytes(type) + parts * 4 / cluster.splits +
                sm90::kLinearRingAlignment <=
            plan.shared_bytes);
    REQUIRE(plan.shared_bytes * plan.resident <= sm90::kLinearSharedBytes);
    std::set<std::pair<int, int>> corners;
    int64_t outputs = 0;
    bool shares = true;
    for (int work = 0; work < plan.works(); ++work) {
      const Tile tile = plan.tile(work, call.output);
      const Tile first = plan.tile(work / cluster.size() * cluster.size(), call.output);
      shares &= tile.first_channel == first.first_channel + work % cluster.width * plan.channels &&
                tile.first_token == first.first_token;
      if (corners.emplace(tile.first_channel / plan.channels, tile.first_token / plan.tokens)
              .second) {
        outputs += int64_t{tile.channels} * tile.tokens;
      }
    }
    REQUIRE(shares);
    REQUIRE(std::ssize(corners) == int64_t{plan.columns} * cluster.width * plan.rows);
    REQUIRE(outputs == int64_t{shape.tokens} * shape.channels);
  }
}

TEST_CASE("wgmma takes many tokens of aligned operands, but not f32 weights") {
  const auto takes = [](const Shape &shape) {
    return sm90::plan_linear(shape.call(), kSms, plan_call(shape.call(), kSms).cycles).has_value();
  };
  CHECK(takes({DType::bf16, 4096, 256, 7168}));
  CHECK(takes({DType::f16, 4096, 1024, 5120, true}));
  CHECK(!takes({DType::bf16, 8, 256, 7168}));
  CHECK(!takes({DType::bf16, 4096, 256, 7164}));
  CHECK(!takes({DType::f32, 4096, 256, 7168}));
  CHECK(takes({DType::e4m3, 4096, 256, 7168}));
  CHECK(!takes({DType::e4m3, 16, 256, 7168}));
}

TEST_CASE("On wgmma, a router splits its few tiles, and shares the tokens of its many") {
  const auto cluster_of = [](int tokens) {
    const LinearCall call = Shape{DType::bf16, tokens, 256, 7168}.call();
    return sm90::plan_linear(call, kSms, Plan{}.cycles).value_or(sm90::LinearPlan{}).cluster;
  };
  CHECK(cluster_of(64).splits == 8);
  CHECK(cluster_of(16384).width == 2);
}

TEST_CASE("A dense GEMM's segments depend on K and the dtype alone") {
  Draw draw;
  for (int round = 0; round < kDraws; ++round) {
    const Shape shape = any_shape(draw);
    CAPTURE(shape.weights, shape.depth);
    const LinearCall call = shape.call();
    const Plan plan = plan_call(call, kSms);
    REQUIRE(plan.row_bytes == shape.depth * size_of(call.input.dtype));
    REQUIRE(plan.segment_bytes % kKtileBytes == 0);
    REQUIRE(plan.segment_bytes * kMostSegments >= plan.row_bytes);

    Shape other = any_shape(draw);
    other.weights = shape.weights;
    other.depth = shape.depth;
    LinearCall other_call = other.call();
    other_call.input.stride += draw.below(2);
    REQUIRE(plan_call(other_call, draw.size(kSms)).segment_bytes == plan.segment_bytes);
  }
}

TEST_CASE("A dense GEMM gathers elements exactly if some row is not whole aligned pieces") {
  alignas(kPieceBytes) std::array<char, kPieceBytes> memory{};
  for (const int tokens : {1, 4096}) {
    const LinearCall aligned = Shape{DType::bf16, tokens, 256, 520, true}.call();
    CHECK(algorithm_of(aligned) != Algorithm::gathered);
    std::array<LinearCall, 7> calls{};
    calls.fill(aligned);
    calls[0].input.data = &memory[8];
    calls[1].matrix.data = &memory[8];
    calls[2].up.data = &memory[8];
    calls[3].input.stride += 4;
    calls[4].matrix.row_stride += 4;
    calls[5].up.row_stride += 4;
    calls[6].input.cols = calls[6].matrix.cols = calls[6].up.cols = 516;
    for (const LinearCall &call : calls) {
      CHECK(algorithm_of(call) == Algorithm::gathered);
    }
  }
}

TEST_CASE("A decoding step's dense GEMMs take one wave, and stage or prefetch every row") {
  for (int tokens = 1; tokens <= 8; ++tokens) {
    for (Shape shape :
         {Shape{DType::bf16, tokens, 128, 5120}, Shape{DType::e4m3, tokens, 896, 5120},
          Shape{DType::e4m3, tokens, 1024, 5120, true}}) {
      CAPTURE(tokens, shape.channels);
      const Plan plan = plan_call(shape.call(), kSms);
      CHECK(kVariants.at(plan.variant).tokens == 8);
      CHECK(plan.blocks <= kSms);
      CHECK(plan.prefetching_blocks == plan.channel_tiles * plan.prefetch_step);
      CHECK(plan.prefetching_blocks <= plan.blocks);
      shape.settled = true;
      CHECK(algorithm_of(shape.call()) == Algorithm::staged);
      // The next launch's copies then land on other SMs.
      CHECK(plan_call(shape.call(), kSms).blocks <= kSms / 2);
    }
  }
}

TEST_CASE("A dense GEMM prefetches only what L2 can hold") {
  const Plan plan = plan_call(Shape{DType::bf16, 1, 65536, 8192}.call(), kSms);
  const int64_t bytes = int64_t{plan.prefetching_blocks} * plan.channels * plan.row_bytes;
  CHECK(plan.prefetch_step == 1);
  CHECK((bytes > 8 << 20 && bytes < 25 << 20));
}

TEST_CASE("A router keeps the GPU busy at every batch size, with large tiles for large batches") {
  for (int tokens = 16; tokens <= 16384; tokens *= 2) {
    CAPTURE(tokens);
    const LinearCall call = Shape{DType::bf16, tokens, 256, 7168}.call();
    // About half of the SMs is enough: more tiles would each read the operands again.
    CHECK(plan_call(call, kSms).blocks > kSms / 3);
    CHECK((tokens < 4096 || algorithm_of(call) == Algorithm::tiled));
  }
}

} // namespace
} // namespace moekern::cuda::linear
