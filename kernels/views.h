// Dtypes, and views of checked tensors that device code can take too.
#pragma once

#include "moekern.h"

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace moekern {

// u32 arrives as i32, and i8 as u8.
enum class DType : int {
  none = MOEKERN_DTYPE_NONE,
  f32 = MOEKERN_DTYPE_F32,
  bf16 = MOEKERN_DTYPE_BF16,
  f16 = MOEKERN_DTYPE_F16,
  e4m3 = MOEKERN_DTYPE_F8_E4M3,
  i32 = MOEKERN_DTYPE_I32,
  i64 = MOEKERN_DTYPE_I64,
  u8 = MOEKERN_DTYPE_U8,
  e8m0 = MOEKERN_DTYPE_F8_E8M0,
};

class DTypes {
public:
  static constexpr unsigned kCapacity = 32;

  constexpr DTypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) {
      mask_ |= 1U << static_cast<unsigned>(dtype);
    }
  }
  constexpr bool holds(int dtype) const {
    return static_cast<unsigned>(dtype) < kCapacity && (mask_ >> dtype & 1U) != 0;
  }
  constexpr bool holds(DType dtype) const { return holds(static_cast<int>(dtype)); }
  constexpr DTypes with(DType dtype) const {
    DTypes more{dtype};
    more.mask_ |= mask_;
    return more;
  }
  constexpr bool empty() const { return mask_ == 0; }

private:
  unsigned mask_ = 0;
};

constexpr auto kU32 = static_cast<DType>(MOEKERN_DTYPE_U32);
constexpr auto kI8 = static_cast<DType>(MOEKERN_DTYPE_I8);
constexpr DTypes kHalfTypes{DType::bf16, DType::f16};
constexpr DTypes kFloatTypes = kHalfTypes.with(DType::f32);
constexpr DTypes kIdTypes{DType::i32, kU32, DType::i64};

// Four bits for each dtype. A switch would cost kernels a jump table, and a wait to load it.
constexpr int size_of(DType dtype) {
  constexpr auto entry = [](DType of, uint64_t bytes) { return bytes << 4 * static_cast<int>(of); };
  constexpr uint64_t kSizes = entry(DType::e4m3, 1) | entry(DType::u8, 1) | entry(DType::e8m0, 1) |
                              entry(DType::bf16, 2) | entry(DType::f16, 2) | entry(DType::f32, 4) |
                              entry(DType::i32, 4) | entry(DType::i64, 8);
  return static_cast<int>(kSizes >> 4 * static_cast<int>(dtype) & 15U);
}

template <class T> constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T> constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// A two-dimensional view, or a vector as one column. Absent if its dtype is none.
struct Rows {
  void *data = nullptr;
  DType dtype = DType::none;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0; // in elements, at least `cols`

  constexpr bool present() const { return dtype != DType::none; }
  template <class T> constexpr T *row(int64_t index) const {
    return static_cast<T *>(data) + index * stride;
  }
  constexpr std::byte *start_of(int64_t index) const {
    return static_cast<std::byte *>(data) + index * stride * size_of(dtype);
  }
  constexpr int row_bytes() const { return cols * size_of(dtype); }
  // Of i32 or i64.
  constexpr int64_t index(int64_t at, int col = 0) const {
    return dtype == DType::i64 ? row<int64_t>(at)[col] : row<int32_t>(at)[col];
  }
  constexpr Rows slice(int first, int count) const {
    return {present() ? start_of(first) : nullptr, dtype, count, cols, stride};
  }
};

// Values by expert and row, and after those by adjacent columns, if any.
struct Table {
  const void *data = nullptr;
  DType dtype = DType::none;
  int64_t expert_stride = 0; // in elements, and 0 where one value serves all
  int64_t row_stride = 0;

  constexpr bool present() const { return dtype != DType::none; }
  constexpr int64_t index(int expert, int row) const {
    return expert * expert_stride + row * row_stride;
  }
};

} // namespace moekern
