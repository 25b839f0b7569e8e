// The stages that work a row at a time: quantize and combine.
#include "support/oracle.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

std::vector<int> float_dtypes(const Device &device) {
  return device.is_cuda() ? std::vector{kBf16, kF16} : std::vector{kBf16, kF16, kF32};
}

// Gives the groups of the first rows sizes from zero, through the smallest scale, to huge.
void vary_magnitudes(Random &random, Table &table) {
  const Values factors{0, 1e-30, 1e-11, 1e-3, 1, 1000, table.dtype == kF16 ? 1e4 : 1e30};
  for (size_t row = 0; row < std::min<size_t>(table.rows, 64); ++row) {
    double factor = 1;
    for (size_t col = 0; col < table.cols; ++col) {
      factor = col % kGroup == 0 ? factors[random.below(factors.size())] : factor;
      table.set(row, col, table.at(row, col) * factor);
    }
  }
}

TEST_ON_EVERY_BACKEND(quantizes, "quantize rounds each group to nearest",
                      "[quantize][formats][memcheck]") {
  const std::vector<std::pair<size_t, size_t>> shapes{
      {0, 128},    {1, 16},   {70, 48},  {9, 128},
      {33, 576},   {5, 2880}, {3, 7168}, {2, MOEKERN_MAX_WIDTH},
      {70'000, 16}};
  for (const auto &[rows, cols] : shapes) {
    for (const int dtype : float_dtypes(device)) {
      DYNAMIC_SECTION(rows << " by " << cols << " in " << name_of(dtype)) {
        Random random(rows + cols);
        Table input = normal_table(random, dtype, rows, cols);
        vary_magnitudes(random, input);
        const Indices order = random.permutation(rows);
        for (const int mode : {MOEKERN_QUANTIZATION_GROUPS, MOEKERN_QUANTIZATION_POWER_OF_TWO,
                               MOEKERN_QUANTIZATION_TOKENS}) {
          CAPTURE(mode);
          const Activations dense = quantize(device, input, {}, false, mode);
          REQUIRE(obeys_quantize(input, dense));
          const Activations other = quantize(device, input.select(order), {}, true, mode);
          REQUIRE(same_bits("shuffled values", other.values, dense.values.select(order)));
          REQUIRE(same_bits("shuffled scales", other.scales, dense.scales.select(order)));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(every_code, "quantize keeps every e4m3 number",
                      "[quantize][formats][memcheck]") {
  Table codes(kE4m3, 2, kGroup);
  for (size_t code = 0; code < codes.bytes.size(); ++code) {
    codes.bytes[code] = static_cast<uint8_t>(code % kGroup == 0x7F ? code - 1 : code); // not NaN
  }
  // The largest is 448, whose scale is a power of two as it stands.
  for (const int mode : {MOEKERN_QUANTIZATION_GROUPS, MOEKERN_QUANTIZATION_POWER_OF_TWO,
                         MOEKERN_QUANTIZATION_TOKENS}) {
    for (const int dtype : float_dtypes(device)) {
      CAPTURE(mode, name_of(dtype));
      const Table input(dtype, 2, kGroup, codes.values());
      CHECK(same_bits("values", quantize(device, input, {}, false, mode).values, codes));
    }
  }
}

TEST_ON_EVERY_BACKEND(static_scale, "quantize takes a static scale",
                      "[quantize][formats][memcheck]") {
  // From nearly all values saturated to nearly all subnormal.
  for (const double scale : {1e-4, 0.0037, 0.75, 130.0}) {
    for (const int dtype : float_dtypes(device)) {
      DYNAMIC_SECTION(scale << " in " << name_of(dtype)) {
        Random random("static scale");
        const Table factor(kF32, 1, 1, {scale});
        Table input = normal_table(random, dtype, 70, 400);
        input.set(3, 5, INFINITY);
        input.set(3, 399, -1e38);
        const Activations dense = quantize(device, input, factor);
        CHECK(obeys_quantize(input, dense));
        input.set(69, 130, NAN);
        Table got = quantize(device, input, factor, true).values;
        CHECK(std::isnan(got.at(69, 130)));
        got.set(69, 130, dense.values.at(69, 130));
        CHECK(same_bits("padded, beside a NaN", got, dense.values));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(combines, "combine sums the weighted routes",
                      "[combine][formats][memcheck]") {
  const std::vector<std::pair<Shape, Load>> cases{
      {{0, 8, 2, 64}, Load::uniform},  {{1, 1, 1, 16}, Load::uniform},
      {{37, 8, 2, 48}, Load::wild},    {{5, 128, 8, 2048}, Load::uniform},
      {{130, 60, 5, 576}, Load::wild}, {{7, 4096, 32, 2880}, Load::wild},
      {{6, 8, 3, 704}, Load::none},    {{2, 8, 2, MOEKERN_MAX_WIDTH}, Load::uniform},
      {{70'000, 8, 2, 16}, Load::wild}};
  for (const auto &[shape, load] : cases) {
    for (const int dtype : float_dtypes(device)) {
      DYNAMIC_SECTION(shape.tokens << " by " << shape.hidden << " in " << name_of(dtype)) {
        Random random(shape.hidden);
        const Batch batch = batch_with_ids(random, shape, dtype, load, kI64);
        Table input = normal_table(random, dtype, shape.routes(), shape.hidden);
        Table narrow_ids(kI32, shape.tokens, shape.top_k);
        for (size_t route = 0; route < shape.routes(); ++route) {
          const bool dropped = std::isnan(batch.weights.at(0, route));
          narrow_ids.set(0, route, dropped ? -1 : batch.ids.at(0, route));
          if (dropped) {
            std::ranges::fill(input.raw(route), poison_of(dtype));
          }
        }
        const Terms terms{input, batch.weights, batch.ids, shape.experts};
        const Table sum = combine(device, terms);
        REQUIRE(obeys_combine(terms, sum));
        REQUIRE(same_bits("padded, with i32 ids",
                          combine(device, {input, batch.weights, narrow_ids, shape.experts}, true),
                          sum));
        if (load == Load::uniform) {
          REQUIRE(same_bits("without ids", combine(device, {input, batch.weights}), sum));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(in_order, "combine adds in fp32, in ascending order", "[combine][memcheck]") {
  // Any other order loses the 1 or keeps the 3, and a bf16 sum loses the 1 beside the 512.
  const Values terms{3, 0x1p30, -0x1p30, 512, 1, -512};
  const Table ones(kBf16, terms.size(), 16, Values(terms.size() * 16, 1));
  CHECK(combine(device, {ones, Table(kF32, 1, terms.size(), terms)}).values() == Values(16, 1));

  // The same with an identity expert in the middle, and the last term the shared one.
  const Table one = ones.select({0});
  const Terms mixed{ones.select(range(0, 5)),
                    Table(kF32, 1, 5, terms),
                    Table(kI32, 1, 5, {0, 0, 1, 0, 0}),
                    1,
                    1,
                    one,
                    one,
                    Table(kF32, 1, 1, {terms.back()})};
  CHECK(combine(device, mixed).values() == Values(16, 1));
}

TEST_ON_EVERY_BACKEND(more_terms, "combine adds identity and shared experts",
                      "[combine][formats][memcheck]") {
  // The upper third of each shape's experts are identity ones.
  for (const Shape &shape : std::vector<Shape>{
           {0, 6, 2, 64}, {1, 3, 1, 16}, {37, 9, 3, 208}, {6, 768, 32, 2880}, {3000, 6, 1, 32}}) {
    for (const int dtype : float_dtypes(device)) {
      DYNAMIC_SECTION(shape.tokens << " by " << shape.hidden << " in " << name_of(dtype)) {
        Random random(shape.hidden);
        const Batch batch =
            batch_with_ids(random, shape, dtype, Load::wild, shape.top_k == 1 ? kU32 : kI64);
        Terms terms{normal_table(random, dtype, shape.routes(), shape.hidden),
                    batch.weights,
                    batch.ids,
                    shape.experts / 3 * 2,
                    shape.experts / 3,
                    batch.input};
        for (size_t route = 0; route < shape.routes(); ++route) {
          if (!oracle::is_expert(batch.ids.at(0, route), terms.experts)) {
            std::ranges::fill(terms.input.raw(route), poison_of(dtype));
          }
        }
        CHECK(obeys_combine(terms, combine(device, terms)));
        terms.shared = normal_table(random, dtype, shape.tokens, shape.hidden);
        CHECK(obeys_combine(terms, combine(device, terms, true)));
        terms.shared_weights = normal_table(random, kF32, 1, shape.tokens);
        CHECK(obeys_combine(terms, combine(device, terms, true)));
        const Terms without_ids{.input = normal_table(random, dtype, shape.routes(), shape.hidden),
                                .weights = normal_table(random, kF32, shape.tokens, shape.top_k),
                                .shared = terms.shared,
                                .shared_weights = terms.shared_weights};
        CHECK(obeys_combine(without_ids, combine(device, without_ids)));
      }
    }
  }
}

} // namespace
} // namespace test
