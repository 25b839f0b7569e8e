#include "inputs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

namespace test {
namespace {

constexpr size_t kWindows = 32768;
constexpr double kE4m3Deviation = 100; // puts the largest of a block near 448, as checkpoints do

template <size_t kSize> void draw_from(const Table &pool, Random &random, Table &table) {
  Random local(random.bits());
  const uint8_t *source = pool.bytes.data();
  const size_t choices = pool.cols;
  uint8_t *const end = table.bytes.data() + table.bytes.size();
  for (uint8_t *cell = table.bytes.data(); cell != end; cell += kSize) {
    std::memcpy(cell, source + ((local.bits() >> 32) * choices >> 32) * kSize, kSize);
  }
}

double no_expert(Random &random, size_t experts, int dtype) {
  const auto count = static_cast<double>(experts);
  // The last four are for i64 alone: cut to 32 bits, they would name an expert.
  const std::array ids{-1.0,    -1.0,       count,  count + 1,  -2.0,    65536.0,
                       -0x1p31, 0x1p31 - 1, 0x1p32, 0x1p40 + 1, -0x1p32, -0x1p63};
  return ids.at(random.below(ids.size() - (dtype == kI64 ? 0 : 4)));
}

Values staircase(Random &random, const Shape &shape) {
  Values sorted;
  for (size_t expert = 0; expert + 1 < shape.experts; ++expert) {
    const size_t shortfall = std::array<size_t, 3>{0, 7, 1}.at(expert % 3);
    sorted.insert(sorted.end(), 8 * (expert + 1) - shortfall, static_cast<double>(expert));
  }
  sorted.resize(shape.routes(), static_cast<double>(shape.experts - 1));
  Values ids;
  for (const size_t index : random.permutation(sorted.size())) {
    ids.push_back(sorted[index]);
  }
  return ids;
}

double draw_id(Random &random, const Shape &shape, Load load, size_t route, int dtype) {
  const auto experts = static_cast<double>(shape.experts);
  if (load == Load::none ||
      (load == Load::wild && (route / shape.top_k % 5 == 1 || random.below(3) == 0))) {
    return no_expert(random, shape.experts, dtype);
  }
  switch (load) {
  case Load::skewed:
    return std::floor(std::pow(random.uniform(), 6) * experts);
  case Load::same:
    return experts - 1 - static_cast<double>(route % shape.top_k % shape.experts);
  case Load::single:
    return experts - 1;
  default:
    return static_cast<double>(random.below(shape.experts));
  }
}

} // namespace

Random::Random(std::string_view seed) : state_(0) {
  for (const char letter : seed) {
    state_ = bits() + static_cast<uint8_t>(letter);
  }
}

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

Indices Random::permutation(size_t count) {
  Indices order = range(0, count);
  for (size_t left = count; left > 1; --left) {
    std::swap(order[left - 1], order[below(left)]);
  }
  return order;
}

Table normal_table(Random &random, int dtype, size_t rows, size_t cols, double deviation) {
  Table pool(dtype, 1, std::min<size_t>(4 * rows * cols, 8192));
  for (size_t index = 0; index < pool.cols; ++index) {
    pool.set(0, index, random.normal() * deviation);
  }
  Table table(dtype, rows, cols);
  const size_t size = size_of(dtype);
  (size == 1 ? draw_from<1> : size == 2 ? draw_from<2> : draw_from<4>)(pool, random, table);
  return table;
}

Table scale_table(Random &random, size_t rows, size_t cols, double typical) {
  Values scales(rows * cols);
  std::ranges::generate(scales, [&] { return typical * std::exp2(3 * random.uniform() - 2); });
  return {kF32, rows, cols, scales};
}

Table make_ids(Random &random, const Shape &shape, Load load, int dtype) {
  if (load == Load::staircase) {
    return {dtype, shape.tokens, shape.top_k, staircase(random, shape)};
  }
  Table ids(dtype, shape.tokens, shape.top_k);
  for (size_t route = 0; route < shape.routes(); ++route) {
    ids.set(0, route, draw_id(random, shape, load, route, dtype));
  }
  return ids;
}

Weights::Weights(Random &random, int element, size_t expert_count, size_t row_count,
                 size_t col_count)
    : dtype(element), experts(expert_count), rows(row_count), cols(col_count),
      seed_(random.bits()) {
  const double deviation = 1 / std::sqrt(static_cast<double>(cols));
  const bool scaled = dtype == kE4m3;
  pool_ = normal_table(random, dtype, 1, kWindows + cols, scaled ? kE4m3Deviation : deviation);
  decoded_pool_ = pool_.values();
  if (scaled) {
    scales = scale_table(random, experts * blocks_of(rows, kGroup), blocks_of(cols, kGroup),
                         deviation / kE4m3Deviation);
  }
}

size_t Weights::window(size_t expert, size_t row) const {
  return Random(seed_ + expert * rows + row).below(kWindows);
}

std::span<const uint8_t> Weights::raw(size_t expert, size_t row) const {
  return pool_.raw(0).subspan(window(expert, row) * size_of(dtype), cols * size_of(dtype));
}

std::span<const double> Weights::unscaled(size_t expert, size_t row) const {
  return {&decoded_pool_[window(expert, row)], cols};
}

Experts::Experts(Random &random, const Shape &shape, int format)
    : gate(random, format, shape.experts, shape.width, shape.hidden),
      up(random, format, shape.experts, shape.width, shape.hidden),
      down(random, format, shape.experts, shape.hidden, shape.width) {}

Batch batch_with_logits(Random &random, const Shape &shape, int format, int logits_dtype) {
  return {.input = normal_table(random, activation_dtype(format), shape.tokens, shape.hidden),
          .logits = normal_table(random, logits_dtype, shape.tokens, shape.experts)};
}

Batch batch_with_ids(Random &random, const Shape &shape, int format, Load load, int ids_dtype) {
  Batch batch{.input = normal_table(random, activation_dtype(format), shape.tokens, shape.hidden),
              .ids = make_ids(random, shape, load, ids_dtype),
              .weights = Table(kF32, shape.tokens, shape.top_k)};
  for (size_t route = 0; route < shape.routes(); ++route) {
    const double id = batch.ids.at(0, route);
    if (id >= 0 && id < static_cast<double>(shape.experts)) {
      // One sign for a token, or a repeated id could cancel and leave nothing but rounding error.
      const double sign = route / shape.top_k % 8 == 3 ? -1 : 1;
      batch.weights.set(0, route, sign * (0.25 + random.uniform()));
    }
  }
  return batch;
}

} // namespace test
