// How near packed int8 and GGUF weights come to their exact values.
#include "codings.h"
#include "reads_back.h"
#include "support/option_names.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

constexpr size_t kSide = 256;

Table exact_columns(const Weights &weights, int dtype) {
  Values cells;
  for (size_t col = 0; col < weights.cols; ++col) {
    std::ranges::copy(column_of(weights, col), std::back_inserter(cells));
  }
  return {dtype, weights.cols, weights.rows, cells};
}

double distance(const Table &first, const Table &second) {
  double squares = 0;
  const Values others = second.values();
  for (size_t index = 0; const double value : first.values()) {
    squares += std::pow(value - others[index++], 2);
  }
  return std::sqrt(squares);
}

TEST_ON_EVERY_BACKEND(accuracy, "packing adds little to the rounding of int8 and GGUF weights",
                      "[gemm][formats][blocks][packed-blocks]") {
  for (const auto &[name, style] : kPackedBlockStyles) {
    for (const int half : {kBf16, kF16}) {
      DYNAMIC_SECTION(name << " in " << name_of(half)) {
        Random random(name);
        const Experts experts(random, {0, 1, 0, kSide, kSide}, half, style);
        const Table exact = exact_columns(experts.up, kF32);
        const Table got = read_back(device, Bank(device, experts).up, experts.up);
        // The layer's bound leaves bf16 a fifth more than one rounding, and f16 as much.
        CHECK(distance(got, exact) <=
              (half == kBf16 ? 1.1 : 0.5) * distance(exact_columns(experts.up, kBf16), exact));
      }
    }
  }
}

// Every block of row n has this f16 scale, and for Q4_1 this minimum.
Experts with_heads(int encoding, const std::vector<std::pair<double, double>> &heads) {
  Random random("heads");
  const GgufType &type = *gguf_type(encoding);
  Experts experts(random, {0, 1, 0, kSide, type.cols}, kBf16, packed(gguf(encoding)));
  Table blocks(kU8, experts.up.rows, kSide / type.cols * type.bytes);
  for (size_t row = 0; row < blocks.rows; ++row) {
    blocks.set_raw(row, experts.up.raw(0, row));
    const auto [scale, minimum] = heads[row % heads.size()];
    const Table head(kF16, 1, type.minimum != 0 ? 2 : 1, {scale, minimum});
    for (size_t first = 0; first < blocks.cols; first += type.bytes) {
      std::ranges::copy(head.bytes, &blocks.raw(row)[first + type.scale_at]);
    }
  }
  experts.up.assign(blocks);
  return experts;
}

TEST_ON_EVERY_BACKEND(edges, "packed blocks keep scales and minimums from all of f16's range",
                      "[gemm][formats][blocks][packed-blocks]") {
  constexpr double kLeast = 0x1p-24;
  constexpr double kMost = 65504;
  const std::vector<std::pair<double, double>> heads{
      {0, 0},          {0, -3.3},    {kLeast, 0},     {kLeast, kMost}, {-kLeast, kLeast},
      {kMost, -kMost}, {-kMost, 0},  {kMost, kLeast}, {0.37, 41},      {-0.37, -41},
      {0.37, -0.37},   {0.37, -5.5}, {0.0123, -900},  {NAN, 1},        {INFINITY, 0}};
  for (const int encoding : {MOEKERN_ENCODING_GGUF_Q4_1, MOEKERN_ENCODING_GGUF_Q5_0,
                             MOEKERN_ENCODING_GGUF_Q5_1, MOEKERN_ENCODING_GGUF_Q8_0}) {
    const Experts experts = with_heads(encoding, heads);
    const Table got = read_back(device, Bank(device, experts).up, experts.up);
    WrongCells wrong;
    for (size_t row = 0; row < experts.up.rows; ++row) {
      const double scale = heads[row % heads.size()].first;
      for (size_t col = 0; col < kSide; ++col) {
        const double want = experts.up.unscaled(0, row)[col];
        const double allowed = 0x1p-7 * std::abs(want) + 0x1p-7 * std::abs(scale);
        if (std::isfinite(scale) ? !(std::abs(got.at(col, row) - want) <= allowed)
                                 : !std::isnan(got.at(col, row))) {
          wrong.add(row, col, got.at(col, row), want);
        }
      }
    }
    CHECK(wrong.verdict(gguf_type(encoding)->name));
  }
}

TEST_ON_EVERY_BACKEND(six_bits, "packed Q6_K has zeros, the least scale, and NaN past its limit",
                      "[gemm][formats][blocks][packed-blocks]") {
  // A block's own scales are up to 128 times these.
  const Experts experts =
      with_heads(MOEKERN_ENCODING_GGUF_Q6_K,
                 {{0, 0}, {0x1p-24, 0}, {-0x1p-24, 0}, {0.4997, 0}, {NAN, 0}, {64, 0}});
  const Table got = read_back(device, Bank(device, experts).up, experts.up);
  WrongCells wrong;
  for (size_t row = 0; row < experts.up.rows; ++row) {
    for (size_t col = 0; col < kSide; ++col) {
      const double want = experts.up.unscaled(0, row)[col];
      if (row % 6 >= 4 ? !std::isnan(got.at(col, row))
                       : !(std::abs(got.at(col, row) - want) <= 0x1.4p-8 * std::abs(want))) {
        wrong.add(row, col, got.at(col, row), want);
      }
    }
  }
  CHECK(wrong.verdict("Q6_K"));
}

} // namespace
} // namespace test
