// Host-side test data, with number formats written apart from the library's.
#pragma once

#include "moekern.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace test {

constexpr int kF32 = MOEKERN_DTYPE_F32;
constexpr int kBf16 = MOEKERN_DTYPE_BF16;
constexpr int kF16 = MOEKERN_DTYPE_F16;
constexpr int kE4m3 = MOEKERN_DTYPE_F8_E4M3;
constexpr int kI32 = MOEKERN_DTYPE_I32;
constexpr int kI64 = MOEKERN_DTYPE_I64;
constexpr int kU32 = MOEKERN_DTYPE_U32; // read and written as the bits of an i32
constexpr int kU8 = MOEKERN_DTYPE_U8;
constexpr int kI8 = MOEKERN_DTYPE_I8;
constexpr int kE8m0 = MOEKERN_DTYPE_F8_E8M0;

constexpr size_t kGroup = 128;               // channels that share an fp8 scale
constexpr size_t kWhole = MOEKERN_MAX_WIDTH; // as a block: all of a side
constexpr double kE4m3Max = 448;

using Bytes = std::vector<uint8_t>;
using Values = std::vector<double>;
using Indices = std::vector<size_t>;

constexpr size_t blocks_of(size_t count, size_t block) { return (count + block - 1) / block; }

// Columns `first` up to but not including `last`, which share the scale numbered `index`.
struct Group {
  size_t index, first, last;
};

// Of a row that starts `offset` columns into its first block.
std::vector<Group> groups_of(size_t cols, size_t block, size_t offset = 0);

template <class... Parts> std::string text(const Parts &...parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

size_t size_of(int dtype);
const char *name_of(int dtype);

// A NaN in every float format; in integers, a value that no call writes.
uint8_t poison_of(int dtype);

// The distance between neighbouring e4m3 numbers around `value`.
double e4m3_step(double value);

// Of the low four bits.
double e2m1(size_t code);

// A dense matrix. A default one is absent, and a new one is all poison.
struct Table {
  Table() = default;
  Table(int element, size_t row_count, size_t col_count);
  Table(int element, size_t row_count, size_t col_count, const Values &values);

  bool present() const { return dtype != MOEKERN_DTYPE_NONE; }
  size_t row_bytes() const { return cols * size_of(dtype); }
  std::span<uint8_t> raw(size_t row) { return {bytes.data() + row * row_bytes(), row_bytes()}; }
  std::span<const uint8_t> raw(size_t row) const {
    return {bytes.data() + row * row_bytes(), row_bytes()};
  }

  double at(size_t row, size_t col) const;
  void set(size_t row, size_t col, double value);           // rounds to nearest, ties to even
  void set_raw(size_t row, std::span<const uint8_t> cells); // from the row's start
  Values row(size_t index) const;
  Values values() const;
  bool is_poison(size_t row) const;
  Table select(const Indices &chosen) const;

  int dtype = MOEKERN_DTYPE_NONE;
  size_t rows = 0;
  size_t cols = 0;
  Bytes bytes;
};

// first, first + 1, ... up to but not including `last`
Indices range(size_t first, size_t last);

} // namespace test
