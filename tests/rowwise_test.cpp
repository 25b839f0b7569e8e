// The stages that work a row at a time: quantize and combine.
#include "suite.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

std::vector<int> float_dtypes(const Device &device) {
  return device.is_cuda() ? std::vector{kBf16} : std::vector{kBf16, kF32};
}

Activations quantize(const Device &device, const Table &input, bool padded = false) {
  Activations output(kE4m3, input.rows, input.cols);
  Frame frame(device, padded);
  const PlacedActivations placed = place(frame, output, Role::output);
  const moekern_quantize_args args{
      sizeof args, frame.in(input, Padding::wide), placed.values, placed.scales, {}};
  call(moekern_quantize, device.handle, &args, nullptr);
  frame.finish();
  return output;
}

Table combine(const Device &device, const Table &input, const Table &weights, const Table &ids = {},
              size_t experts = 0, bool padded = false) {
  Table output(input.dtype, weights.rows, input.cols);
  Frame frame(device, padded);
  auto args = sized<moekern_combine_args>();
  args.input = frame.in(input, Padding::wide);
  args.weights = frame.in(weights);
  args.ids = frame.in(ids);
  args.experts = experts;
  args.output = frame.out(output, Padding::wide);
  call(moekern_combine, device.handle, &args, nullptr);
  frame.finish();
  return output;
}

// Gives the groups of the first rows sizes from zero, through the smallest scale, to huge.
void vary_magnitudes(Random &random, Table &table) {
  const Values factors{0, 1e-30, 1e-11, 1e-3, 1, 1000, 1e30};
  for (size_t row = 0; row < std::min<size_t>(table.rows, 64); ++row) {
    double factor = 1;
    for (size_t col = 0; col < table.cols; ++col) {
      factor = col % kGroup == 0 ? factors[random.below(factors.size())] : factor;
      table.set(row, col, table.at(row, col) * factor);
    }
  }
}

TEST_ON_EVERY_BACKEND(quantizes, "quantize rounds each group to nearest", "[quantize][memcheck]") {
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
        const Activations dense = quantize(device, input);
        REQUIRE(obeys_quantize(input, dense));
        const Indices order = random.permutation(rows);
        const Activations other = quantize(device, input.select(order), true);
        REQUIRE(same_bits("shuffled values", other.values, dense.values.select(order)));
        REQUIRE(same_bits("shuffled scales", other.scales, dense.scales.select(order)));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(every_code, "quantize keeps every e4m3 number", "[quantize][memcheck]") {
  Table codes(kE4m3, 2, kGroup);
  for (size_t code = 0; code < codes.bytes.size(); ++code) {
    codes.bytes[code] = static_cast<uint8_t>(code % kGroup == 0x7F ? code - 1 : code); // not NaN
  }
  CHECK(
      same_bits("values", quantize(device, Table(kBf16, 2, kGroup, codes.values())).values, codes));
}

TEST_ON_EVERY_BACKEND(combines, "combine sums the weighted routes", "[combine][memcheck]") {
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
        const Table sum = combine(device, input, batch.weights, batch.ids, shape.experts);
        REQUIRE(obeys_combine(input, batch.weights, batch.ids, shape.experts, sum));
        REQUIRE(same_bits("padded, with i32 ids",
                          combine(device, input, batch.weights, narrow_ids, shape.experts, true),
                          sum));
        if (load == Load::uniform) {
          REQUIRE(same_bits("without ids", combine(device, input, batch.weights), sum));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(in_order, "combine adds in fp32, in ascending order", "[combine][memcheck]") {
  // Any other order loses the 1 or keeps the 3, and a bf16 sum loses the 1 beside the 512.
  const Values terms{3, 0x1p30, -0x1p30, 512, 1, -512};
  const Table ones(kBf16, terms.size(), 16, Values(terms.size() * 16, 1));
  CHECK(combine(device, ones, Table(kF32, 1, terms.size(), terms)).values() == Values(16, 1));
}

} // namespace
} // namespace test
