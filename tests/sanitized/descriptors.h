// Descriptors written with designated initialisers.
#pragma once

#include "moekern.h"

#include <algorithm>
#include <initializer_list>

// Zero is the default of every field.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace sanitized {

using Shape = std::initializer_list<size_t>;

constexpr int kF32 = MOEKERN_DTYPE_F32, kBf16 = MOEKERN_DTYPE_BF16, kF16 = MOEKERN_DTYPE_F16,
              kE4m3 = MOEKERN_DTYPE_F8_E4M3, kI32 = MOEKERN_DTYPE_I32, kI64 = MOEKERN_DTYPE_I64,
              kU32 = MOEKERN_DTYPE_U32, kU8 = MOEKERN_DTYPE_U8, kE8m0 = MOEKERN_DTYPE_F8_E8M0,
              kI8 = MOEKERN_DTYPE_I8;

template <class Struct> Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

inline moekern_tensor dense(void *data, int dtype, Shape shape) {
  moekern_tensor view{.data = data, .dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape);
  return view;
}

constexpr size_t ceil_div(size_t count, size_t each) { return (count + each - 1) / each; }

} // namespace sanitized
