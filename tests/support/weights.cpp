#include "weights.h"

#include "inputs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

namespace test {
namespace {

constexpr size_t kWindows = 32768;
constexpr double kE4m3Deviation = 100; // puts the largest of a block near 448, as checkpoints do
constexpr double kE2m1Deviation = 2.9;
constexpr double kInt4Deviation = 5.5;
constexpr double kInt8Deviation = 74;
constexpr double kNvfp4Scale = 64; // typical of a block, under a global scale
constexpr size_t kDistinctScales = 97;
constexpr double kFourBitScaleLimit = 0x1p34;
constexpr std::array<size_t, 8> kAwqOrder{0, 2, 4, 6, 1, 3, 5, 7};

bool is_fp4(int encoding) {
  return encoding == MOEKERN_ENCODING_MXFP4 || encoding == MOEKERN_ENCODING_NVFP4;
}

Table code_table(Random &random, size_t rows, size_t cols, size_t codes = 16, int dtype = kU8) {
  Table table(dtype, rows, cols);
  std::ranges::generate(table.bytes, [&] { return static_cast<uint8_t>(random.below(codes)); });
  return table;
}

// What each byte means, where an int4 code has its zero point in the high half.
Values meanings_of_bytes(const Storage &storage) {
  Table bytes(kE4m3, 1, 256);
  for (size_t byte = 0; byte < bytes.cols; ++byte) {
    bytes.bytes[byte] = static_cast<uint8_t>(byte);
  }
  Values meanings = bytes.values();
  for (int byte = 0; byte < 256 && storage.is_four_bit(); ++byte) {
    const int difference = byte % 16 - byte / 16;
    meanings[byte] = is_fp4(storage.encoding) ? e2m1(byte) : difference;
  }
  return meanings;
}

Table converted(const Table &table, int dtype) {
  return {dtype, table.rows, table.cols, table.values()};
}

// Of each expert's `rows` rows, `height` from `top` on; and of those, `width` cells from `left` on.
Table cut(const Table &table, size_t rows, size_t top, size_t height, size_t left, size_t width) {
  if (!table.present()) {
    return {};
  }
  Table part(table.dtype, table.rows / rows * height, width);
  for (size_t row = 0; row < part.rows; ++row) {
    part.set_raw(row, table.raw(row / height * rows + top + row % height)
                          .subspan(left * size_of(table.dtype), part.row_bytes()));
  }
  return part;
}

// For each expert, `lines` rows of `count` four-bit codes, from the low end of each byte and word.
template <class Code>
Table packed_codes(int dtype, size_t experts, size_t lines, size_t count, Code code) {
  Table table(dtype, experts * lines, count / 2 / size_of(dtype));
  uint8_t *byte = table.bytes.data();
  for (size_t expert = 0; expert < experts; ++expert) {
    for (size_t line = 0; line < lines; ++line) {
      for (size_t index = 0; index < count; index += 2) {
        *byte++ = code(expert, line, index) % 16 + code(expert, line, index + 1) % 16 * 16;
      }
    }
  }
  return table;
}

Table transposed(const Table &table, size_t experts) {
  const size_t rows = table.rows / experts;
  const size_t size = size_of(table.dtype);
  Table result(table.dtype, experts * table.cols, rows);
  for (size_t row = 0; row < table.rows; ++row) {
    for (size_t col = 0; col < table.cols; ++col) {
      std::memcpy(&result.raw(row / rows * table.cols + col)[row % rows * size],
                  &table.raw(row)[col * size], size);
    }
  }
  return result;
}

} // namespace

Weights::Pool::Pool(Table table, int encoding) : stored(std::move(table)) {
  decoded.reserve(stored.rows * stored.cols);
  for (size_t row = 0; row < stored.rows; ++row) {
    const GgufType *type = gguf_type(encoding);
    Values values = type != nullptr ? weights_of(*type, stored.raw(row)) : stored.row(row);
    if (is_fp4(encoding)) {
      std::ranges::transform(stored.raw(row), values.begin(), e2m1);
    }
    decoded.insert(decoded.end(), values.begin(), values.end());
  }
}

Weights::Weights(Random &random, const Storage &storage, size_t expert_count, size_t row_count,
                 size_t col_count, int bias_dtype)
    : Storage(storage), experts(expert_count), rows(row_count), cols(col_count) {
  const uint64_t seed = random.bits();
  for (size_t expert = 0; expert < experts; ++expert) {
    seeds_.push_back(seed + expert * rows);
  }
  const double deviation = 1 / std::sqrt(static_cast<double>(cols));
  const bool is_int8 = encoding == MOEKERN_ENCODING_INT8;
  const bool scaled = dtype == kE4m3 || is_int8;
  const double unscaled = is_int8 ? kInt8Deviation : scaled ? kE4m3Deviation : deviation;
  const size_t length = kWindows + cols;
  pool_ = std::make_shared<Pool>(gguf() != nullptr ? draw_blocks(random, *gguf(), length, deviation)
                                 : is_four_bit()   ? code_table(random, 1, length)
                                 : is_int8         ? code_table(random, 1, length, 256, dtype)
                                           : normal_table(random, dtype, 1, length, unscaled),
                                 encoding);
  if (scaled) {
    scales = converted(
        scale_table(random, experts * row_blocks(), groups().size(), deviation / unscaled),
        scale_dtype);
  } else if (is_four_bit()) {
    draw_four_bit_scales(random, deviation);
  }
  if (bias_dtype != MOEKERN_DTYPE_NONE) {
    bias = normal_table(random, bias_dtype, experts, rows);
  }
  rounded_ = round_to_operand(false);
}

void Weights::draw_four_bit_scales(Random &random, double deviation) {
  double typical = deviation / (is_int4() ? kInt4Deviation : kE2m1Deviation);
  if (globals != GlobalScales::none) {
    global_scales = scale_table(random, 1, experts, typical / kNvfp4Scale);
    typical = kNvfp4Scale;
  }
  if (globals == GlobalScales::powers_of_two) {
    global_scales = converted(converted(global_scales, kE8m0), kF32);
  }
  const bool is_mxfp4 = encoding == MOEKERN_ENCODING_MXFP4;
  Table distinct = scale_table(random, 1, kDistinctScales, typical);
  for (size_t index = 0; index < distinct.cols && !is_mxfp4; index += 4) {
    distinct.set(0, index, -distinct.at(0, index));
  }
  scales = table_from(random, converted(distinct, is_mxfp4 ? kE8m0 : scale_dtype), experts * rows,
                      groups().size());
  if (has_zero_points) {
    zero_points = code_table(random, scales.rows, scales.cols);
  }
}

size_t Weights::scale_row(size_t expert, size_t row) const {
  return expert * row_blocks() + (first_row + row) / block.rows;
}

size_t Weights::window(size_t expert, size_t row) const {
  const size_t step = gguf() != nullptr ? gguf()->cols : 1;
  return pool_->stored.rows == 1 ? Random(seeds_[expert] + row).below(kWindows) / step * step
                                 : (expert * rows + row) * cols;
}

std::span<const uint8_t> Weights::raw(size_t expert, size_t row) const {
  return {&pool_->stored.bytes[bytes_of(window(expert, row))], bytes_of(cols)};
}

size_t Weights::bytes_of(size_t weights) const {
  return gguf() != nullptr ? weights / gguf()->cols * gguf()->bytes : weights * size_of(dtype);
}

const float *Weights::unscaled(size_t expert, size_t row) const {
  return &pool_->decoded[window(expert, row)];
}

double Weights::zero_point(size_t expert, size_t row, size_t group) const {
  if (encoding == MOEKERN_ENCODING_INT8) {
    return dtype == kU8 ? 128 : 0;
  }
  return zero_points.present() ? zero_points.raw(expert * rows + row)[group] : is_int4() ? 8 : 0;
}

double Weights::scale(size_t expert, size_t row, size_t group) const {
  if (!scales.present() || is_per_channel()) {
    return 1;
  }
  const double value = scales.at(scale_row(expert, row), group);
  return is_four_bit() && std::abs(value) >= kFourBitScaleLimit ? std::nan("") : value;
}

double Weights::factor(size_t expert, size_t row) const {
  return is_per_channel()          ? scales.at(scale_row(expert, row), 0)
         : global_scales.present() ? global_scales.at(0, expert)
                                   : 1;
}

const float *Weights::rounded(size_t expert, size_t row) const {
  return rounded_ ? &rounded_->decoded[(expert * rows + row) * cols] : nullptr;
}

std::shared_ptr<const Weights::Pool> Weights::round_to_operand(bool with_factors) const {
  if (dtype == operand || operand == kE4m3 || is_in_integer_blocks()) {
    return {};
  }
  const Values meanings = meanings_of_bytes(*this);
  // Rounding is slow and scales repeat, so each one's products are rounded once.
  std::unordered_map<uint64_t, Table> products;
  const auto products_of = [&](double multiplier) -> const Table & {
    Table &table = products[std::bit_cast<uint64_t>(multiplier)];
    if (!table.present()) {
      table = Table(operand, 1, meanings.size());
      for (size_t byte = 0; byte < table.cols; ++byte) {
        table.set(0, byte, static_cast<float>(meanings[byte] * multiplier));
      }
    }
    return table;
  };
  const std::vector<Group> along_k = groups();
  Table values(operand, experts * rows, cols);
  for (size_t line = 0; line < values.rows; ++line) {
    const size_t expert = line / rows;
    const size_t row = line % rows;
    const uint8_t *codes = raw(expert, row).data();
    uint8_t *cells = values.raw(line).data();
    const double outer = with_factors ? factor(expert, row) : 1;
    for (const Group &group : along_k) {
      const auto zero = static_cast<size_t>(zero_point(expert, row, group.index));
      const uint8_t *results =
          &products_of(scale(expert, row, group.index) * outer).bytes[zero * 16 * 2];
      for (size_t col = group.first; col < group.last; ++col) {
        std::memcpy(cells + 2 * col, results + size_t{2} * codes[col], 2);
      }
    }
  }
  return std::make_shared<Pool>(std::move(values), MOEKERN_ENCODING_PLAIN);
}

void Weights::assign(Table values) {
  pool_ = std::make_shared<Pool>(std::move(values), encoding);
  rounded_ = round_to_operand(false);
}

void Weights::suit(std::string_view kernels) {
  const auto starts_a_block = [](const Group &group) { return group.first % kGroup == 0; };
  if (kernels == "sm_90a" && is_int4() && scale_dtype == kF16 && operand == kBf16 &&
      std::ranges::all_of(groups(), starts_a_block)) {
    forget_rounding();
  }
  if (packs_blocks ? !is_refitted()
                   : is_in_integer_blocks() && kernels.find("sm_") != std::string_view::npos) {
    // A GPU's offsets, which are 256 steps or more, must be exact in fp32.
    const std::array with_minimums{MOEKERN_ENCODING_GGUF_Q4_1, MOEKERN_ENCODING_GGUF_Q5_1,
                                   MOEKERN_ENCODING_GGUF_Q2_K, MOEKERN_ENCODING_GGUF_Q4_K,
                                   MOEKERN_ENCODING_GGUF_Q5_K};
    rounds_as_plain_ =
        gguf() != nullptr ? std::ranges::count(with_minimums, encoding) == 0 : scale_dtype != kF32;
    Table values(operand, experts * rows, cols);
    for (size_t line = 0; line < values.rows; ++line) {
      const size_t expert = line / rows;
      const size_t row = line % rows;
      const float *codes = unscaled(expert, row);
      for (const auto &[index, first, last] : groups()) {
        const double zero = zero_point(expert, row, index);
        const double step = scale(expert, row, index);
        for (size_t col = first; col < last; ++col) {
          values.set(line, col, (codes[col] - zero) * step);
        }
      }
    }
    rounded_ = std::make_shared<Pool>(std::move(values), MOEKERN_ENCODING_PLAIN);
  }
}

void Weights::take_rounded(const Table &columns) {
  rounded_ = std::make_shared<Pool>(transposed(columns, experts), MOEKERN_ENCODING_PLAIN);
  rounds_as_plain_ = true;
}

bool Weights::has_plain_twin() const {
  return is_lossless() ||
         (rounded_ && (!is_in_integer_blocks() || rounds_as_plain_) &&
          globals != GlobalScales::any && (!is_per_channel() || scale_dtype == kE8m0));
}

Weights Weights::plain_twin() const {
  Weights twin = *this;
  static_cast<Storage &>(twin) = {.dtype = operand, .operand = operand};
  twin.scales = twin.zero_points = twin.global_scales = {};
  if (!is_lossless()) {
    twin.pool_ = is_per_channel() || global_scales.present() ? round_to_operand(true) : rounded_;
  }
  twin.forget_rounding();
  return twin;
}

Weights Weights::select(const Indices &chosen) const {
  Weights copies = *this;
  copies.experts = chosen.size();
  copies.seeds_.clear();
  Indices scale_rows;
  for (const size_t expert : chosen) {
    copies.seeds_.push_back(seeds_[expert]);
    const Indices own = range(expert * row_blocks(), (expert + 1) * row_blocks());
    scale_rows.insert(scale_rows.end(), own.begin(), own.end());
  }
  copies.scales = scales.select(scale_rows);
  copies.bias = bias.select(chosen);
  return copies;
}

Weights Weights::shard(size_t top, size_t height, size_t left, size_t width) const {
  Weights part = *this;
  part.rows = height;
  part.cols = width;
  part.first_row = block.rows == kWhole ? 0 : top % block.rows;
  part.first_col = block.cols == kWhole ? 0 : left % block.cols;
  for (Table *table : {&part.scales, &part.zero_points}) {
    *table = cut(*table, row_blocks(), top / block.rows, part.row_blocks(), left / block.cols,
                 part.groups().size());
  }
  part.bias = cut(bias, 1, 0, 1, top, height);
  Table values(dtype, experts * height, width);
  for (size_t line = 0; line < values.rows; ++line) {
    values.set_raw(
        line,
        raw(line / height, top + line % height).subspan(left * size_of(dtype), values.row_bytes()));
  }
  part.assign(std::move(values));
  return part;
}

Checkpoint Weights::checkpoint() const {
  std::vector<const uint8_t *> codes(experts * rows);
  for (size_t line = 0; line < codes.size(); ++line) {
    codes[line] = raw(line / rows, line % rows).data();
  }
  const auto code = [&](size_t e, size_t n, size_t c) { return codes[e * rows + n][c]; };
  const auto zero = [&](size_t e, size_t n, size_t group) {
    return static_cast<size_t>(zero_point(e, n, group));
  };
  const bool is_awq = encoding == MOEKERN_ENCODING_AWQ;
  const auto output = [&](size_t n) { return is_awq ? n / 8 * 8 + kAwqOrder[n % 8] : n; };
  const int word = !is_int4() ? kU8 : encoding == MOEKERN_ENCODING_GPTQ_V2 ? kU32 : kI32;

  Checkpoint tensors;
  if (is_fp4(encoding) || encoding == MOEKERN_ENCODING_INT4) {
    tensors = {packed_codes(word, experts, rows, cols, code), scales, {}};
    tensors.scales.dtype = scale_dtype;
    if (has_zero_points) {
      tensors.zero_points = packed_codes(
          word, experts, rows / 8, 8 * scales.cols,
          [&](size_t e, size_t line, size_t at) { return zero(e, 8 * line + at % 8, at / 8); });
    }
    return tensors;
  }
  tensors.values =
      is_awq
          ? packed_codes(word, experts, cols, rows,
                         [&](size_t e, size_t c, size_t at) { return code(e, output(at), c); })
          : packed_codes(word, experts, cols / 8, 8 * rows, [&](size_t e, size_t line, size_t at) {
              return code(e, at / 8, 8 * line + at % 8);
            });
  tensors.scales = transposed(scales, experts);
  if (has_zero_points) {
    tensors.zero_points =
        packed_codes(word, experts, scales.cols, rows,
                     [&](size_t e, size_t group, size_t at) { return zero(e, output(at), group); });
  }
  if (encoding == MOEKERN_ENCODING_GPTQ) {
    constexpr int64_t kOneInEachCode = 0x11111111;
    Table &words = tensors.zero_points;
    for (size_t index = 0; index < words.rows * words.cols; ++index) {
      words.set(0, index, static_cast<int32_t>(std::llround(words.at(0, index)) - kOneInEachCode));
    }
  }
  return tensors;
}

} // namespace test
