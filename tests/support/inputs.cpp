#include "inputs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

namespace test {
namespace {

constexpr size_t kWindows = 32768;
constexpr size_t kWhole = MOEKERN_MAX_WIDTH;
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

ScaleBlock block_of(Scaling scaling, ScaleBlock if_mixed) {
  return scaling == Scaling::mixed    ? if_mixed
         : scaling == Scaling::tensor ? ScaleBlock{kWhole, kWhole}
                                      : ScaleBlock{};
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
                 size_t col_count, ScaleBlock scale_block, int bias_dtype)
    : dtype(element), experts(expert_count), rows(row_count), cols(col_count), block(scale_block) {
  const uint64_t seed = random.bits();
  for (size_t expert = 0; expert < experts; ++expert) {
    seeds_.push_back(seed + expert * rows);
  }
  const double deviation = 1 / std::sqrt(static_cast<double>(cols));
  const bool scaled = dtype == kE4m3;
  pool_ = normal_table(random, dtype, 1, kWindows + cols, scaled ? kE4m3Deviation : deviation);
  decoded_pool_ = pool_.values();
  if (scaled) {
    scales = scale_table(random, experts * blocks_of(rows, block.rows), blocks_of(cols, block.cols),
                         deviation / kE4m3Deviation);
  }
  if (bias_dtype != MOEKERN_DTYPE_NONE) {
    bias = normal_table(random, bias_dtype, experts, rows);
  }
}

size_t Weights::window(size_t expert, size_t row) const {
  return Random(seeds_[expert] + row).below(kWindows);
}

std::span<const uint8_t> Weights::raw(size_t expert, size_t row) const {
  return pool_.raw(0).subspan(window(expert, row) * size_of(dtype), cols * size_of(dtype));
}

std::span<const double> Weights::unscaled(size_t expert, size_t row) const {
  return {&decoded_pool_[window(expert, row)], cols};
}

double Weights::scale(size_t expert, size_t row, size_t col) const {
  return scales.present()
             ? scales.at(expert * blocks_of(rows, block.rows) + row / block.rows, col / block.cols)
             : 1;
}

Weights Weights::select(const Indices &chosen) const {
  const size_t row_blocks = blocks_of(rows, block.rows);
  Weights copies = *this;
  copies.experts = chosen.size();
  copies.seeds_.clear();
  Indices scale_rows;
  for (const size_t expert : chosen) {
    copies.seeds_.push_back(seeds_[expert]);
    const Indices own = range(expert * row_blocks, (expert + 1) * row_blocks);
    scale_rows.insert(scale_rows.end(), own.begin(), own.end());
  }
  copies.scales = scales.select(scale_rows);
  copies.bias = bias.select(chosen);
  return copies;
}

Experts::Experts(Random &random, const Shape &shape, int format, const ExpertStyle &chosen)
    : style(chosen), gate(random, format, shape.experts, shape.width, shape.hidden,
                          block_of(style.scaling, {kWhole, kWhole}), style.bias),
      up(random, format, shape.experts, shape.width, shape.hidden,
         block_of(style.scaling, {kGroup, kWhole}), style.bias),
      down(random, format, shape.experts, shape.hidden, shape.width,
           block_of(style.scaling, {kWhole, kGroup}), style.bias) {
  if (format == kE4m3 && style.static_input) {
    input_scale = Table(kF32, 1, 1, {kLoud / 150 * (1 + random.uniform())});
  }
  if (format == kE4m3 && style.static_down_input) {
    down_input_scale = Table(kF32, 1, 1, {kLoud * kLoud / 100 * (1 + random.uniform())});
  }
}

Batch Batch::select(const Indices &tokens) const {
  return {input.select(tokens),   logits.select(tokens),       ids.select(tokens),
          weights.select(tokens), input_scales.select(tokens), router_input.select(tokens),
          routing.select(tokens)};
}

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
