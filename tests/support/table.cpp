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

double decode(int dtype, const uint8_t *cell) {
  static const Values bf16 = kBf16Format.every_value();
  static const Values f16 = kF16Format.every_value();
  static const Values e4m3 = kE4m3Format.every_value();
  switch (dtype) {
  case kBf16:
    return bf16[load<uint16_t>(cell)];
  case kF16:
    return f16[load<uint16_t>(cell)];
  case kE4m3:
    return e4m3[*cell];
  case kF32:
    return load<float>(cell);
  case kI32:
    return load<int32_t>(cell);
  default:
    return static_cast<double>(load<int64_t>(cell));
  }
}

Values decode_all(int dtype, std::span<const uint8_t> bytes) {
  const size_t size = size_of(dtype);
  Values values(bytes.empty() ? 0 : bytes.size() / size);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = decode(dtype, &bytes[index * size]);
  }
  return values;
}

} // namespace

size_t size_of(int dtype) {
  static constexpr std::array<size_t, 7> kSizes{0, 4, 2, 2, 1, 4, 8};
  return kSizes.at(static_cast<size_t>(dtype));
}

const char *name_of(int dtype) {
  static constexpr std::array kNames{"none", "f32", "bf16", "f16", "fp8", "i32", "i64"};
  return kNames.at(static_cast<size_t>(dtype));
}

uint8_t poison_of(int dtype) { return dtype == kI32 || dtype == kI64 ? 0xA5 : 0xFF; }

double e4m3_step(double value) {
  return std::ldexp(1.0, kE4m3Format.exponent_of(value) - kE4m3Format.fraction_bits);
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
  return decode(dtype, &bytes[(row * cols + col) * size_of(dtype)]);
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
  case kF32:
    return store<float>(cell, value);
  case kI32:
    return store<int32_t>(cell, value);
  default:
    return store<int64_t>(cell, value);
  }
}

Values Table::row(size_t index) const { return decode_all(dtype, raw(index)); }

Values Table::values() const { return decode_all(dtype, bytes); }

bool Table::is_poison(size_t row) const {
  return static_cast<size_t>(std::ranges::count(raw(row), poison_of(dtype))) == row_bytes();
}

Table Table::select(const Indices &chosen) const {
  if (!present()) {
    return {};
  }
  Table result(dtype, chosen.size(), cols);
  for (size_t row = 0; row < chosen.size(); ++row) {
    std::ranges::copy(raw(chosen[row]), result.raw(row).begin());
  }
  return result;
}

Indices range(size_t first, size_t last) {
  Indices indices(last - first);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

} // namespace test
