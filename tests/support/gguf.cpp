#include "gguf.h"

#include "inputs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace test {
namespace {

using Block = const uint8_t *;

double f16_at(Block bytes) {
  Table cell(kF16, 1, 1);
  cell.set_raw(0, {bytes, 2});
  return cell.at(0, 0);
}

// Field `index` of those with so many bits. They fill the low bits of `run` bytes, then their next
// bits, and at last go on to the next run.
int field(Block bytes, size_t bits, size_t run, size_t index) {
  const size_t in_run = run * 8 / bits;
  return bytes[index / in_run * run + index % run] >> (index % in_run / run * bits) &
         ((1 << bits) - 1);
}

int five_bits(Block fifth_bits, size_t col) {
  return field(fifth_bits + 4, 4, 16, col) + 16 * field(fifth_bits, 1, 1, col);
}

// Of Q4_K and Q5_K.
double scaled_code(Block block, size_t col, int code) {
  const size_t group = col / 32;
  const auto factor = [&](size_t of_minimum) {
    const int first = block[4 + 4 * of_minimum + group % 4];
    return group < 4 ? first % 64 : first / 64 * 16 + (block[8 + group] >> 4 * of_minimum & 15);
  };
  return f16_at(block) * factor(0) * code - f16_at(block + 2) * factor(1);
}

double iq4_level(Block nibbles, size_t col) {
  constexpr std::array kLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
  return kLevels.at(field(nibbles, 4, 16, col));
}

double q2_k(Block block, size_t col) {
  const int scale = block[col / 16] % 16;
  const int minimum = block[col / 16] / 16;
  return f16_at(block + 80) * scale * field(block + 16, 2, 32, col) - f16_at(block + 82) * minimum;
}

double q3_k(Block block, size_t col) {
  const int scale = field(block + 96, 4, 8, col / 16) + 16 * field(block + 104, 2, 4, col / 16);
  const int code = field(block + 32, 2, 32, col) + 4 * field(block, 1, 32, col);
  return f16_at(block + 108) * (scale - 32) * (code - 4);
}

double q6_k(Block block, size_t col) {
  const int code = field(block, 4, 64, col) + 16 * field(block + 128, 2, 32, col);
  return f16_at(block + 208) * static_cast<int8_t>(block[192 + col / 16]) * (code - 32);
}

double iq4_xs(Block block, size_t col) {
  const int scale = field(block + 4, 4, 1, col / 32) + 16 * field(block + 2, 2, 1, col / 32);
  return f16_at(block) * (scale - 32) * iq4_level(block + 8, col);
}

double mxfp4(Block block, size_t col) {
  return std::ldexp(e2m1(field(block + 1, 4, 16, col)), block[0] - 127);
}

constexpr GgufType kTypes[]{
    {MOEKERN_ENCODING_GGUF_Q4_0, "Q4_0", 32, 18, 0, 0,
     [](Block b, size_t col) { return f16_at(b) * (field(b + 2, 4, 16, col) - 8); }},
    {MOEKERN_ENCODING_GGUF_Q4_1, "Q4_1", 32, 20, 0, -7.5,
     [](Block b, size_t col) { return f16_at(b) * field(b + 4, 4, 16, col) + f16_at(b + 2); }},
    {MOEKERN_ENCODING_GGUF_Q5_0, "Q5_0", 32, 22, 0, 0,
     [](Block b, size_t col) { return f16_at(b) * (five_bits(b + 2, col) - 16); }},
    {MOEKERN_ENCODING_GGUF_Q5_1, "Q5_1", 32, 24, 0, -15.5,
     [](Block b, size_t col) { return f16_at(b) * five_bits(b + 4, col) + f16_at(b + 2); }},
    {MOEKERN_ENCODING_GGUF_Q8_0, "Q8_0", 32, 34, 0, 0,
     [](Block b, size_t col) { return f16_at(b) * static_cast<int8_t>(b[2 + col]); }},
    {MOEKERN_ENCODING_GGUF_Q2_K, "Q2_K", 256, 84, 80, 1.5, q2_k},
    {MOEKERN_ENCODING_GGUF_Q3_K, "Q3_K", 256, 110, 108, 0, q3_k},
    {MOEKERN_ENCODING_GGUF_Q4_K, "Q4_K", 256, 144, 0, 7.5,
     [](Block b, size_t col) { return scaled_code(b, col, field(b + 16, 4, 32, col)); }},
    {MOEKERN_ENCODING_GGUF_Q5_K, "Q5_K", 256, 176, 0, 15.5,
     [](Block b, size_t col) {
       return scaled_code(b, col, field(b + 48, 4, 32, col) + 16 * field(b + 16, 1, 32, col));
     }},
    {MOEKERN_ENCODING_GGUF_Q6_K, "Q6_K", 256, 210, 208, 0, q6_k},
    {MOEKERN_ENCODING_GGUF_IQ4_NL, "IQ4_NL", 32, 18, 0, 0,
     [](Block b, size_t col) { return f16_at(b) * iq4_level(b + 2, col); }},
    {MOEKERN_ENCODING_GGUF_IQ4_XS, "IQ4_XS", 256, 136, 0, 0, iq4_xs},
    {MOEKERN_ENCODING_GGUF_MXFP4, "MXFP4", 32, 17, 0, 0, mxfp4},
};

void set_scale(const GgufType &type, uint8_t *block, double scale) {
  const Table cells =
      type.encoding == MOEKERN_ENCODING_GGUF_MXFP4
          ? Table(kE8m0, 1, 1, {std::abs(scale)})
          : Table(kF16, 1, type.minimum != 0 ? 2 : 1, {scale, scale * type.minimum});
  std::ranges::copy(cells.bytes, block + type.scale_at);
}

} // namespace

std::span<const GgufType> gguf_types() { return kTypes; }

const GgufType *gguf_type(int encoding) {
  const auto *found = std::ranges::find(kTypes, encoding, &GgufType::encoding);
  return found != std::end(kTypes) ? found : nullptr;
}

Table draw_blocks(Random &random, const GgufType &type, size_t cols, double deviation) {
  const size_t count = cols / type.cols;
  Table row(kU8, 1, count * type.bytes);
  std::ranges::generate(row.bytes, [&] { return static_cast<uint8_t>(random.bits()); });
  Bytes sample(row.bytes.data(), row.bytes.data() + 4 * type.bytes);
  for (size_t first = 0; first < sample.size(); first += type.bytes) {
    set_scale(type, &sample[first], 1);
  }
  const Values units = weights_of(type, sample);
  const double unit = std::sqrt(std::inner_product(units.begin(), units.end(), units.begin(), 0.0) /
                                static_cast<double>(units.size()));
  const Table scales = scale_table(random, 1, count, deviation / unit);
  for (size_t block = 0; block < count; ++block) {
    set_scale(type, &row.bytes[block * type.bytes],
              scales.at(0, block) * (block % 3 == 0 ? -1 : 1));
  }
  return row;
}

Values weights_of(const GgufType &type, std::span<const uint8_t> blocks) {
  Values weights(blocks.size() / type.bytes * type.cols);
  for (size_t col = 0; col < weights.size(); ++col) {
    weights[col] = type.weight(&blocks[col / type.cols * type.bytes], col % type.cols);
  }
  return weights;
}

} // namespace test
