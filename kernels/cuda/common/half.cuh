// Conversions of 16-bit values, and loads of single values of any float dtype.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cuda/common/ptx.cuh"

#include <cuda_fp16.h>

namespace moekern::cuda {

// bf16 or f16. Made from a constant, it leaves no branch.
struct Half {
  bool f16 = false;

  __device__ float low(uint32_t pair) const {
    return f16 ? __half2float(__ushort_as_half(pair & 0xFFFFU)) : __uint_as_float(pair << 16);
  }
  __device__ float high(uint32_t pair) const {
    return f16 ? __half2float(__ushort_as_half(pair >> 16)) : __uint_as_float(pair & 0xFFFF0000U);
  }
  __device__ float4 unpack(uint32_t first, uint32_t second) const {
    return {low(first), high(first), low(second), high(second)};
  }

  __device__ uint32_t pack(float low, float high) const {
    return f16 ? pack_f16(low, high) : pack_bf16(low, high);
  }
  // Eight values.
  __device__ uint4 pack(const float *values) const {
    return {pack(values[0], values[1]), pack(values[2], values[3]), pack(values[4], values[5]),
            pack(values[6], values[7])};
  }
};

constexpr Half half_of(DType dtype) { return {dtype == DType::f16}; }

// A value as it lies in memory. Until `decode`, nothing waits for its load.
struct RawValue {
  uint32_t bits = 0;

  RawValue() = default;
  __device__ RawValue(const void *data, DType dtype, int64_t index) {
    if (dtype == DType::f32) {
      bits = static_cast<const uint32_t *>(data)[index];
    } else if (dtype == DType::e8m0) {
      bits = static_cast<const uint8_t *>(data)[index];
    } else if (dtype != DType::none) {
      bits = static_cast<const uint16_t *>(data)[index];
    }
  }

  __device__ float decode(DType dtype) const {
    const float narrow = dtype == DType::e8m0 ? from_e8m0(bits) : half_of(dtype).low(bits);
    return dtype == DType::f32 ? __uint_as_float(bits) : narrow;
  }
};

__device__ inline float load_value(const void *data, DType dtype, int64_t index) {
  return RawValue(data, dtype, index).decode(dtype);
}

__device__ inline float load_value_or(float absent, const Table &table, int expert, int row) {
  return table.present() ? load_value(table.data, table.dtype, table.index(expert, row)) : absent;
}

} // namespace moekern::cuda
