#include "table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace test {
namespace {

// The three narrow formats, defined by arithmetic and not by bit tricks.
struct SmallFloat {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity;

  int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  unsigned sign_bit() const { return 1U << (exponent_bits + fraction_bits); }
  unsigned largest_code() const {
    return sign_bit() - 1 - (has_infinity ? 1U << fraction_bits : 1U);
  }
  int exponent_of(double value) const { return std::max(std::ilogb(value), lowest_exponent()); }

  double magnitude(unsigned code) const {
    if (code > largest_code()) {
      const bool infinite = has_infinity && code == largest_code() + 1;
      return infinite ? std::numeric_limits<double>::infinity() : std::nan("");
    }
    const int binade = std::max(static_cast<int>(code >> fraction_bits) - 1, 0);
    const unsigned steps = code - (static_cast<unsigned>(binade) << fraction_bits);
    return std::ldexp(steps, lowest_exponent() + binade - fraction_bits);
  }

  Values every_value() const {
    Values values(size_t{2} * sign_bit());
    for (unsigned code = 0; code < sign_bit(); ++code) {
      values[code] = magnitude(code);
      values[code | sign_bit()] = -values[code];
    }
    return values;
  }

  unsigned encode(double value) const {
    if (std::isnan(value)) {
      return sign_bit() - 1;
    }
    const double size = std::min(std::abs(value), 1e300);
    const int exponent = exponent_of(size);
    const auto steps =
        static_cast<unsigned>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
    const auto binade = static_cast<unsigned>(exponent - lowest_exponent());
    const unsigned overflow = largest_code() + (has_infinity ? 1 : 0);
    return std::min((binade << fraction_bits) + steps, overflow) |
           (std::signbit(value) ? sign_bit() : 0);
  }
};

constexpr SmallFloat kBf16Format{8, 7, true};
constexpr SmallFloat kF16Format{5, 10, true};
constexpr SmallFloat kE4m3Format{4, 3, false};

template <class T> T load(const uint8_t *cell) {
  T value;
  std::memcpy(&value, cell, sizeof value);
  return value;
}

template <class T, class From> void store(uint8_t *cell, From value) {
  const auto converted = static_cast<T>(value);
  std::memcpy(cell, &converted, sizeof converted);
}

template <class Cell> void convert(const uint8_t *cells, std::span<double> values) {
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = static_cast<double>(load<Cell>(cells + index * sizeof(Cell)));
  }
}

template <class Code, const SmallFloat &kFormat>
void look_up(const uint8_t *cells, std::span<double> values) {
  static const Values meanings = kFormat.every_value();
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = meanings[load<Code>(cells + index * sizeof(Code))];
  }
}

constexpr int kE8m0Bias = 127;

void decode_e8m0(const uint8_t *cells, std::span<double> values) {
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = cells[index] == 0xFF ? std::nan("") : std::ldexp(1.0, cells[index] - kE8m0Bias);
  }
}

void decode(int dtype, const uint8_t *cells, std::span<double> values) {
  switch (dtype) {
  case kBf16:
    return look_up<uint16_t, kBf16Format>(cells, values);
  case kF16:
    return look_up<uint16_t, kF16Format>(cells, values);
  case kE4m3:
    return look_up<uint8_t, kE4m3Format>(cells, values);
  case kE8m0:
    return decode_e8m0(cells, values);
  case kU8:
    return convert<uint8_t>(cells, values);
  case kI8:
    return convert<int8_t>(cells, values);
  case kF32:
    return convert<float>(cells, values);
  case kI32:
  case kU32:
    return convert<int32_t>(cells, values);
  default:
    return convert<int64_t>(cells, values);
  }
}

} // namespace

std::vector<Group> groups_of(size_t cols, size_t block, size_t offset) {
  std::vector<Group> groups;
  for (size_t first = 0; first < cols; first = groups.back().last) {
    groups.push_back({groups.size(), first, std::min((groups.size() + 1) * block - offset, cols)});
  }
  return groups;
}

size_t size_of(int dtype) {
  static constexpr std::array<size_t, 11> kSizes{0, 4, 2, 2, 1, 4, 8, 4, 1, 1, 1};
  return kSizes.at(static_cast<size_t>(dtype));
}

const char *name_of(int dtype) {
  static constexpr std::array kNames{"none", "f32", "bf16", "f16",  "fp8", "i32",
                                     "i64",  "u32", "u8",   "e8m0", "i8"};
  return kNames.at(static_cast<size_t>(dtype));
}

uint8_t poison_of(int dtype) {
  return dtype == kI32 || dtype == kI64 || dtype == kU32 ? 0xA5 : 0xFF;
}

double e4m3_step(double value) {
  return std::ldexp(1.0, kE4m3Format.exponent_of(value) - kE4m3Format.fraction_bits);
}

double e2m1(size_t code) {
  constexpr std::array<double, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code % 16 < 8 ? 1 : -1) * kMagnitudes[code % 8];
}

Table::Table(int element, size_t row_count, size_t col_count)
    : dtype(element), rows(row_count), cols(col_count),
      bytes(rows * row_bytes(), poison_of(dtype)) {}

Table::Table(int element, size_t row_count, size_t col_count, const Values &values)
    : Table(element, row_count, col_count) {
  for (size_t index = 0; index < rows * cols; ++index) {
    set(0, index, values.at(index));
  }
}

double Table::at(size_t row, size_t col) const {
  double value = 0;
  decode(dtype, &bytes[(row * cols + col) * size_of(dtype)], {&value, 1});
  return value;
}

void Table::set(size_t row, size_t col, double value) {
  uint8_t *cell = &bytes[(row * cols + col) * size_of(dtype)];
  switch (dtype) {
  case kBf16:
    return store<uint16_t>(cell, kBf16Format.encode(value));
  case kF16:
    return store<uint16_t>(cell, kF16Format.encode(value));
  case kE4m3:
    return store<uint8_t>(cell, kE4m3Format.encode(value));
  case kE8m0:
    return store<uint8_t>(cell, std::lround(std::log2(value)) + kE8m0Bias);
  case kU8:
    return store<uint8_t>(cell, value);
  case kF32:
    return store<float>(cell, value);
  case kI32:
  case kU32:
    return store<int32_t>(cell, value);
  default:
    return store<int64_t>(cell, value);
  }
}

void Table::set_raw(size_t row, std::span<const uint8_t> cells) {
  std::memcpy(raw(row).data(), cells.data(), cells.size());
}

Values Table::row(size_t index) const {
  Values decoded(cols);
  decode(dtype, raw(index).data(), decoded);
  return decoded;
}

Values Table::values() const {
  Values decoded(rows * cols);
  decode(dtype, bytes.data(), decoded);
  return decoded;
}

bool Table::is_poison(size_t row) const {
  const std::span<const uint8_t> cells = raw(row);
  return cells.front() == poison_of(dtype) &&
         std::equal(cells.begin() + 1, cells.end(), cells.begin());
}

Table Table::select(const Indices &chosen) const {
  if (!present()) {
    return {};
  }
  Table result(dtype, chosen.size(), cols);
  for (size_t row = 0; row < chosen.size(); ++row) {
    result.set_raw(row, raw(chosen[row]));
  }
  return result;
}

Indices range(size_t first, size_t last) {
  Indices indices(last - first);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

} // namespace test
