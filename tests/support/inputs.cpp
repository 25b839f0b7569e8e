#include "inputs.h"

#include "stages.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

namespace test {
namespace {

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

ScaleBlock block_of(const ExpertStyle &style, const Coding &coding, ScaleBlock if_mixed) {
  switch (coding.encoding) {
  case MOEKERN_ENCODING_PLAIN:
  case MOEKERN_ENCODING_SCALED:
    return style.scaling == Scaling::mixed      ? if_mixed
           : style.scaling == Scaling::tensor   ? ScaleBlock{kWhole, kWhole}
           : style.scaling == Scaling::channels ? ScaleBlock{1, kWhole}
                                                : ScaleBlock{};
  case MOEKERN_ENCODING_MXFP4:
  case MOEKERN_ENCODING_MXFP8:
    return {1, 32};
  case MOEKERN_ENCODING_NVFP4:
    return {1, 16};
  default:
    return {1, coding.group};
  }
}

Storage storage_of(int format, const ExpertStyle &style, ScaleBlock if_mixed, bool is_down) {
  const Coding &coding = is_down && style.down_coding ? *style.down_coding : style.coding;
  const bool by_format = coding.encoding == MOEKERN_ENCODING_PLAIN;
  if (by_format && format != kE4m3) {
    return {.dtype = format, .operand = format};
  }
  if (coding.encoding == MOEKERN_ENCODING_LOSSLESS) {
    return {.encoding = coding.encoding};
  }
  const bool scaled = by_format || coding.encoding == MOEKERN_ENCODING_SCALED;
  const bool quantizes =
      scaled && (is_down ? storage_of(format, style, if_mixed, false).operand == kE4m3
                         : coding.quantization != MOEKERN_QUANTIZATION_NONE);
  return {.encoding = scaled ? MOEKERN_ENCODING_SCALED : coding.encoding,
          .dtype = scaled || coding.encoding == MOEKERN_ENCODING_MXFP8 ? kE4m3
                   : coding.is_signed                                  ? kI8
                                                                       : kU8,
          .operand = quantizes || coding.for_e4m3 ? kE4m3 : activation_dtype(format),
          .block = block_of(style, coding, if_mixed),
          .scale_dtype = coding.scale_dtype,
          .has_zero_points = coding.zero_points,
          .globals = coding.globals,
          .first_row = !scaled   ? 0
                       : is_down ? coding.first_input
                                 : coding.first_channel,
          .first_col = is_down ? coding.first_channel : coding.first_input,
          .eight_bit_inputs = coding.eight_bit_inputs,
          .packs_blocks = coding.packs_blocks};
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

Table table_from(Random &random, const Table &pool, size_t rows, size_t cols) {
  Table table(pool.dtype, rows, cols);
  const size_t size = size_of(pool.dtype);
  (size == 1 ? draw_from<1> : size == 2 ? draw_from<2> : draw_from<4>)(pool, random, table);
  return table;
}

Table normal_table(Random &random, int dtype, size_t rows, size_t cols, double deviation) {
  Table pool(dtype, 1, std::min<size_t>(4 * rows * cols, 8192));
  for (size_t index = 0; index < pool.cols; ++index) {
    pool.set(0, index, random.normal() * deviation);
  }
  return table_from(random, pool, rows, cols);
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

Experts::Experts(Random &random, const Shape &shape, int format, const ExpertStyle &chosen)
    : style(chosen), gate(random, storage_of(format, style, {kWhole, kWhole}, false), shape.experts,
                          shape.width, shape.hidden, style.bias),
      up(random, storage_of(format, style, {kGroup, kWhole}, false), shape.experts, shape.width,
         shape.hidden, style.bias),
      down(random, storage_of(format, style, {kWhole, kGroup}, true), shape.experts, shape.hidden,
           shape.width, style.bias) {
  if (quantizes() && style.static_input) {
    input_scale = Table(kF32, 1, 1, {kLoud / 150 * (1 + random.uniform())});
  }
  if (down.operand == kE4m3 && style.static_down_input) {
    down_input_scale = Table(kF32, 1, 1, {kLoud * kLoud / 100 * (1 + random.uniform())});
  }
}

int Experts::down_quantization() const {
  const int chosen = style.coding.quantization;
  return chosen == MOEKERN_QUANTIZATION_POWER_OF_TWO ? chosen : MOEKERN_QUANTIZATION_GROUPS;
}

void Experts::suit(const Device &device) {
  for (Weights *matrix : {&gate, &up, &down}) {
    matrix->suit(device.kernels());
  }
  if (up.is_refitted() || down.is_refitted()) {
    const Bank bank(device, *this);
    for (const auto &[weights, matrix] :
         {std::pair{&gate, bank.gate}, {&up, bank.up}, {&down, bank.down}}) {
      if (weights->is_refitted() && (weights != &gate || style.gated)) {
        weights->take_rounded(read_back(device, matrix, *weights));
      }
    }
  }
}

bool Experts::has_plain_twin() const { return up.has_plain_twin() && down.has_plain_twin(); }

Experts Experts::plain_twin() const {
  Experts twin = *this;
  if (has_plain_twin()) {
    twin.style.coding = {};
    twin.style.down_coding.reset();
    for (Weights *matrix : {&twin.gate, &twin.up, &twin.down}) {
      *matrix = matrix->plain_twin();
    }
  }
  return twin;
}

Batch Batch::select(const Indices &tokens) const {
  return {input.select(tokens),        logits.select(tokens),
          ids.select(tokens),          weights.select(tokens),
          input_scales.select(tokens), router_input.select(tokens),
          routing.select(tokens),      half};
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
