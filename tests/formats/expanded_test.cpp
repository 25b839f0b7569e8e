// Four-bit weights that are packed for e4m3 activations: their scales at the edges, and their bits
// at every height of tile. gemm_test.cpp and layer_test.cpp take them through the usual cases.
#include "codings.h"
#include "reads_back.h"
#include "support/suite.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace test {
namespace {

constexpr size_t kMxfp4Group = 32;
constexpr double kTooSmall = 0x1p-94; // a GPU may lose the digits of such weights
constexpr int kFirstNanScale = 127 + 34;

// The code nearest to `value`, with the sign of `code`. Ties go to the even one.
uint8_t nearest_e2m1(double value, uint8_t code) {
  constexpr std::array<double, 8> kLevels{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const auto badness = [&](int level) {
    return std::pair(std::abs(kLevels.at(level) - std::abs(value)), level % 2);
  };
  return std::ranges::min({0, 1, 2, 3, 4, 5, 6, 7}, {}, badness) + code / 8 * 8;
}

// MXFP4 as the header says that it is packed: a group whose scale is too far below those of its
// block or its row is rounded to the least scale that is not. Groups of zeros do not count.
Weights as_packed(const Weights &given) {
  Weights packed = given;
  Table codes(kU8, given.experts * given.rows, given.cols);
  const std::vector<Group> groups = given.groups();
  for (size_t line = 0; line < codes.rows; ++line) {
    const size_t expert = line / given.rows;
    const size_t row = line % given.rows;
    codes.set_raw(line, given.raw(expert, row));
    const std::span<uint8_t> own = codes.raw(line);
    const std::span<uint8_t> scales = packed.scales.raw(line);
    std::vector<int> of_block(blocks_of(given.cols, kGroup));
    for (const Group &group : groups) {
      const bool counts = scales[group.index] < kFirstNanScale &&
                          std::any_of(&own[group.first], own.data() + group.last,
                                      [](uint8_t code) { return code % 8 != 0; });
      int &largest = of_block[group.first / kGroup];
      largest = std::max(largest, counts ? int{scales[group.index]} : 0);
    }
    for (const Group &group : groups) {
      const int least =
          std::max(of_block[group.first / kGroup] - 11, std::ranges::max(of_block) - 51);
      if (const int drop = least - scales[group.index]; drop > 0) {
        for (size_t col = group.first; col < group.last; ++col) {
          own[col] = nearest_e2m1(std::ldexp(given.unscaled(expert, row)[col], -drop), own[col]);
        }
        scales[group.index] = static_cast<uint8_t>(least);
      }
    }
  }
  packed.assign(codes);
  return packed;
}

// Each block of a row lies one of `block_drops` below the row's top, and each group one of
// `group_drops` below that. An eighth of the groups are zeros, of both signs, under any finite
// scale.
void spread_scales(Random &random, Weights &weights, const Indices &block_drops,
                   const Indices &group_drops) {
  const auto pick = [&](const Indices &drops) { return drops[random.below(drops.size())]; };
  Table codes(kU8, weights.experts * weights.rows, weights.cols);
  for (size_t line = 0; line < codes.rows; ++line) {
    codes.set_raw(line, weights.raw(line / weights.rows, line % weights.rows));
    const size_t top = 120 + random.below(3);
    size_t block_top = top;
    for (const Group &group : weights.groups()) {
      block_top = group.first % kGroup == 0 ? top - pick(block_drops) : block_top;
      const bool zeros = random.below(8) == 0;
      weights.scales.raw(line)[group.index] = static_cast<uint8_t>(
          zeros ? random.below(kFirstNanScale) : block_top - pick(group_drops));
      for (size_t col = group.first; zeros && col < group.last; ++col) {
        codes.raw(line)[col] &= 8U;
      }
    }
  }
  weights.assign(codes);
}

// One rounding to bf16 is all that may show of int4, and nothing of MXFP4.
TEST_ON_EVERY_BACKEND(every_scale, "every code that is packed for e4m3 meets every scale",
                      "[gemm][formats][four-bit-e4m3]") {
  const Styles styles{{"mxfp4", mxfp4()},
                      {"int4, 32, bf16 scales", int4(kInt4, kBf16, 32, kZeroPoints)},
                      {"int4, 128, bf16 scales", int4(kInt4, kBf16, 128, kSymmetric)},
                      {"awq, 32, f16 scales", int4(kAwq, kF16, 32, kZeroPoints)},
                      {"awq, 128, f16 scales", kAwqStyle}};
  for (const auto &[name, style] : styles) {
    DYNAMIC_SECTION(name) {
      Random random("every scale");
      Experts experts(random, {0, 1, 0, 208, 256}, kBf16, for_e4m3(style));
      Weights &weights = experts.up;
      fill_with_every_scale(weights);
      const Bank bank(device, experts);
      if (weights.is_int4()) {
        CHECK(reads_back(device, bank.up, weights, kTooSmall, 0x1p-8));
      } else {
        CHECK(reads_back(device, bank.up, as_packed(weights), kTooSmall));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(whole_rows, "MXFP4 for e4m3 takes a row of any one scale",
                      "[gemm][formats][four-bit-e4m3]") {
  Random random("whole rows");
  Experts experts(random, {0, 1, 0, 192, 256}, kBf16, for_e4m3(mxfp4()));
  for (size_t row = 0; row < experts.up.rows; ++row) {
    std::ranges::fill(experts.up.scales.raw(row), static_cast<uint8_t>(row));
  }
  CHECK(reads_back(device, experts, kTooSmall));
}

TEST_ON_EVERY_BACKEND(exact, "MXFP4 for e4m3 is exact while a block's scales lie within 2^11",
                      "[gemm][formats][four-bit-e4m3]") {
  Random random("exact");
  Experts experts(random, {0, 1, 0, 576, 128}, kBf16, for_e4m3(mxfp4()));
  spread_scales(random, experts.up, {0, 0, 1, 7, 12, 25, 40}, range(0, 12));
  CHECK(reads_back(device, experts, 0));
}

TEST_ON_EVERY_BACKEND(rounded, "MXFP4 for e4m3 rounds a group that lies further down",
                      "[gemm][formats][four-bit-e4m3]") {
  Random random("rounded");
  Experts experts(random, {0, 1, 0, 464, 128}, kBf16, for_e4m3(mxfp4()));
  spread_scales(random, experts.up, {0, 0, 0, 5, 39, 41, 50, 54},
                {0, 0, 0, 11, 12, 13, 14, 15, 16, 20});
  const Bank bank(device, experts);
  CHECK(reads_back(device, bank.up, as_packed(experts.up), 0));
  CHECK_FALSE(reads_back(device, bank.up, experts.up, 0));
}

// A kernel may have a path for rows of one exponent, so the last expert has no others, and the one
// before it a single other row.
TEST_ON_EVERY_BACKEND(spread_sums, "MXFP4 for e4m3 sums blocks of different exponents",
                      "[gemm][formats][four-bit-e4m3]") {
  for (const size_t routes : {1, 9, 70, 270}) {
    CAPTURE(routes);
    Random random(routes);
    const Shape shape{routes, 3, 3, 704, 80};
    Experts experts(random, shape, kBf16, for_e4m3(mxfp4()));
    for (Weights *weights : {&experts.gate, &experts.up}) {
      spread_scales(random, *weights, {0, 0, 2, 13, 30, 45}, {0, 0, 1, 3, 14});
      for (size_t line = shape.width; line < weights->scales.rows; ++line) {
        for (size_t group = 0; group < weights->scales.cols && line != shape.width + 37; ++group) {
          weights->scales.raw(line)[group] = static_cast<uint8_t>(122 - random.below(4));
        }
      }
    }
    const Bank bank(device, experts);
    const Weights up = as_packed(experts.up);
    const Table ids = make_ids(random, shape, Load::same);
    Activations input = draw_activations(random, up, routes);
    Activations alone(kBf16, shape.routes(), shape.width);
    gemm(device, bank.up, nullptr, {}, ids, input, alone);
    CHECK(obeys_gemm(up, nullptr, ids, input, alone));
    Activations gated(kE4m3, shape.routes(), shape.width);
    gemm(device, bank.gate, &bank.up, {}, ids, input, gated);
    CHECK(obeys_gemm(as_packed(experts.gate), &up, ids, input, gated));
  }
}

// Row n has a NaN scale in group n, and its first groups are zeros.
TEST_ON_EVERY_BACKEND(nan_scales, "a NaN scale that is packed for e4m3 spoils its output alone",
                      "[gemm][formats][faults][four-bit-e4m3]") {
  const Styles styles{{"mxfp4", mxfp4()},
                      {"int4, 32", int4(kInt4, kBf16, kMxfp4Group, kSymmetric)},
                      {"gptq, 128", int4(kGptqV2, kF16, 128, kSymmetric)}};
  for (const auto &[name, style] : styles) {
    for (const size_t routes : {2, 140}) {
      CAPTURE(name, routes);
      Random random(name);
      Experts experts(random, {0, 1, 0, 320, 48}, kBf16, for_e4m3(style));
      Weights &weights = experts.up;
      Table codes(kU8, weights.rows, weights.cols);
      for (size_t row = 0; row < weights.rows; ++row) {
        codes.set_raw(row, weights.raw(0, row));
        std::fill_n(codes.raw(row).begin(), kGroup, weights.is_int4() ? 8 : 0);
      }
      weights.assign(codes);
      const Table ids(kI32, routes, 1, Values(routes));
      Activations input = draw_activations(random, weights, routes);
      const auto run = [&] {
        Activations output(kBf16, routes, weights.rows);
        gemm(device, Bank(device, experts).up, nullptr, {}, ids, input, output);
        return output.values;
      };
      Table want = run();
      const size_t size = size_of(weights.scales.dtype);
      for (size_t row = 0; row < weights.scales.cols; ++row) {
        std::fill_n(&weights.scales.raw(row)[row * size], size, 0xFF);
      }
      const Table got = run();
      size_t nans = 0;
      for (size_t route = 0; route < routes; ++route) {
        for (size_t row = 0; row < weights.scales.cols; ++row) {
          nans += std::isnan(got.at(route, row)) ? 1 : 0;
        }
        std::ranges::copy(got.raw(route).first(2 * weights.scales.cols), want.raw(route).begin());
      }
      CHECK(nans == routes * weights.scales.cols);
      CHECK(same_bits("the other outputs", got, want));
    }
  }
}

// Every token goes to the same two experts, so each of those has a route for each token.
TEST_ON_EVERY_BACKEND(heights,
                      "weights for e4m3 give a token the same bits in a tile of any height",
                      "[invariance][formats][four-bit-e4m3]") {
  Indices counts = range(1, 18);
  for (size_t edge = 24; edge <= 264; edge += device.is_cuda() ? 8 : 120) {
    counts.insert(counts.end(), {edge, edge + 1});
  }
  counts.insert(counts.end(), {127, 255, 383, 384, 385});
  const Shape shape{400, 3, 2, 320, 192};
  for (const auto &[name, style] : kExpandedLayoutStyles) {
    DYNAMIC_SECTION(name) {
      Random random(name);
      Experts experts(random, shape, kBf16, style);
      if (!experts.up.is_int4()) {
        spread_scales(random, experts.up, {0, 0, 0, 0, 0, 0, 0, 13}, {0, 1, 2});
      }
      const Bank bank(device, experts);
      const Layer layer(device, {bank, nullptr});
      const Batch batch = batch_with_ids(random, shape, kBf16, Load::same);
      const Table whole = layer.run(batch);
      CHECK(obeys_layer(experts, batch, whole));
      for (const size_t count : counts) {
        const size_t first = count % 2 == 0 ? 0 : shape.tokens - count;
        const Indices tokens = range(first, first + count);
        CHECK(same_bits(text(count, " tokens"), layer.run(batch.select(tokens)),
                        whole.select(tokens)));
      }
    }
  }
}

// Against exact activations, and at a width for which each row has a bound. Zero points lie near
// the codes' mean, as a quantiser's do. Others make weights of low rank, whose rows scatter more.
TEST_ON_EVERY_BACKEND(whole, "a layer of weights for e4m3 keeps to fp8's bounds",
                      "[layer][formats][four-bit-e4m3]") {
  const Shape shape{48, 4, 2, 576, 512};
  for (const auto &[name, style] : kExpandedLayoutStyles) {
    DYNAMIC_SECTION(name) {
      Random random(name);
      Experts experts(random, shape, kBf16, style);
      for (Weights *matrix : {&experts.gate, &experts.up, &experts.down}) {
        for (uint8_t &zero_point : matrix->zero_points.bytes) {
          zero_point = 6 + zero_point % 4;
        }
      }
      const Bank bank(device, experts);
      const Layer layer(device, {bank, nullptr});
      const Batch batch = batch_with_ids(random, shape, kBf16, Load::uniform);
      CHECK(obeys_layer(experts, batch, layer.run(batch)));
      CHECK(layer.plan(batch).find("gemm(expand:") != std::string::npos);
    }
  }
}

} // namespace
} // namespace test
