// wgmma on K-major operands in 128-byte swizzled shared memory.
#pragma once

#include "kernels/calls.h"
#include "kernels/cuda/experts/sm90/ptx.cuh"

namespace moekern::cuda::sm90 {

constexpr int kMmaRows = 64;
constexpr int kMmaBytes = 32; // of K, in one instruction

// Where chunk `chunk` (16 bytes) of a 128-byte row lies in a tile that is aligned to 1024 bytes.
__device__ constexpr unsigned swizzled(unsigned row, unsigned chunk) {
  return row * 128 + ((chunk ^ (row % 8)) * 16);
}

// A tile in shared memory, as wgmma addresses it.
class Operand {
public:
  // Swizzled, in groups of 8 rows by 128 bytes that are aligned to 1024 and `group_stride` apart.
  __device__ explicit Operand(const void *tile, unsigned group_stride = 1024)
      : low_((shared_address(tile) & 0x3FFFF) / 16), high_(kSwizzle128 | group_stride / 16) {}

  // Eight rows whose 16-byte chunks lie side by side, and `chunk_stride` apart along K.
  __device__ static Operand unswizzled(const void *tile, unsigned chunk_stride) {
    Operand operand(tile);
    operand.low_ |= chunk_stride / 16 << 16;
    operand.high_ = 0;
    return operand;
  }

  __device__ Operand advanced(unsigned chunks) const {
    Operand moved = *this;
    moved.low_ += chunks;
    return moved;
  }
  __device__ Operand operator+(unsigned bytes) const { return advanced(bytes / 16); }
  __device__ uint64_t descriptor() const { return uint64_t{high_} << 32 | low_; }

private:
  static constexpr uint32_t kSwizzle128 = 1U << 30;
  uint32_t low_;
  uint32_t high_;
};

__device__ inline void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending> __device__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of accumulators across a fence or a wait.
template <int kCount> __device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+f"(sums[i])::"memory");
  }
}

// The descriptors and the flag are listed as outputs so that they are operands 0 to 2 at any width.
// clang-format off
#define MOEKERN_NAMES_4 "%3, %4, %5, %6"
#define MOEKERN_NAMES_8 MOEKERN_NAMES_4 ", %7, %8, %9, %10"
#define MOEKERN_NAMES_16 MOEKERN_NAMES_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define MOEKERN_NAMES_24 MOEKERN_NAMES_16 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define MOEKERN_NAMES_32 MOEKERN_NAMES_24 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define MOEKERN_NAMES_40 MOEKERN_NAMES_32 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define MOEKERN_NAMES_48 MOEKERN_NAMES_40 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define MOEKERN_NAMES_64 MOEKERN_NAMES_48 \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62" \
  ", %63, %64, %65, %66"
#define MOEKERN_NAMES_96 MOEKERN_NAMES_64 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78" \
  ", %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90" \
  ", %91, %92, %93, %94, %95, %96, %97, %98"
#define MOEKERN_NAMES_128 MOEKERN_NAMES_96 \
  ", %99, %100, %101, %102" \
  ", %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126" \
  ", %127, %128, %129, %130"
#define MOEKERN_SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define MOEKERN_SUMS_8(i) MOEKERN_SUMS_4(i), MOEKERN_SUMS_4((i) + 4)
#define MOEKERN_SUMS_16(i) MOEKERN_SUMS_8(i), MOEKERN_SUMS_8((i) + 8)
#define MOEKERN_SUMS_24(i) MOEKERN_SUMS_16(i), MOEKERN_SUMS_8((i) + 16)
#define MOEKERN_SUMS_32(i) MOEKERN_SUMS_16(i), MOEKERN_SUMS_16((i) + 16)
#define MOEKERN_SUMS_40(i) MOEKERN_SUMS_32(i), MOEKERN_SUMS_8((i) + 32)
#define MOEKERN_SUMS_48(i) MOEKERN_SUMS_32(i), MOEKERN_SUMS_16((i) + 32)
#define MOEKERN_SUMS_64(i) MOEKERN_SUMS_32(i), MOEKERN_SUMS_32((i) + 32)
#define MOEKERN_SUMS_96(i) MOEKERN_SUMS_64(i), MOEKERN_SUMS_32((i) + 64)
#define MOEKERN_SUMS_128(i) MOEKERN_SUMS_64(i), MOEKERN_SUMS_64((i) + 64)

#define MOEKERN_WGMMA(shape, count, rows, options, ...)                                            \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %2, 0;\nwgmma.mma_async.sync.aligned." shape  \
               " {" MOEKERN_NAMES_##count "}, " rows ", %1, add, 1, 1" options ";\n}"              \
               : "+l"(a), "+l"(b), "+r"(add), MOEKERN_SUMS_##count(0) : __VA_ARGS__)

#define MOEKERN_DEFINE_MMA(columns, count)                                                         \
  template <DType kType> __device__ void mma(float (&d)[count], uint64_t a, uint64_t b, int add) { \
    if constexpr (kType == DType::e4m3) {                                                          \
      MOEKERN_WGMMA("m64n" #columns "k32.f32.e4m3.e4m3", count, "%0", "");                         \
    } else if constexpr (kType == DType::f16) {                                                    \
      MOEKERN_WGMMA("m64n" #columns "k16.f32.f16.f16", count, "%0", ", 0, 0");                     \
    } else {                                                                                       \
      MOEKERN_WGMMA("m64n" #columns "k16.f32.bf16.bf16", count, "%0", ", 0, 0");                   \
    }                                                                                              \
  }

MOEKERN_DEFINE_MMA(8, 4)
MOEKERN_DEFINE_MMA(16, 8)
MOEKERN_DEFINE_MMA(32, 16)
MOEKERN_DEFINE_MMA(48, 24)
MOEKERN_DEFINE_MMA(64, 32)
MOEKERN_DEFINE_MMA(80, 40)
MOEKERN_DEFINE_MMA(96, 48)
MOEKERN_DEFINE_MMA(128, 64)
MOEKERN_DEFINE_MMA(192, 96)
MOEKERN_DEFINE_MMA(256, 128)

// These take rows that are in registers, which must stay until the MMA is done.
#define MOEKERN_HELD "r"(held[0]), "r"(held[1]), "r"(held[2]), "r"(held[3])
#define MOEKERN_DEFINE_HELD_MMA(columns, count, rows)                                              \
  template <DType kType>                                                                           \
  __device__ void mma_held(float (&d)[count], const uint32_t (&held)[4], uint64_t b, int add) {    \
    uint64_t a = 0;                                                                                \
    if constexpr (kType == DType::e4m3) {                                                          \
      MOEKERN_WGMMA("m64n" #columns "k32.f32.e4m3.e4m3", count, rows, "", MOEKERN_HELD);           \
    } else if constexpr (kType == DType::f16) {                                                    \
      MOEKERN_WGMMA("m64n" #columns "k16.f32.f16.f16", count, rows, ", 0", MOEKERN_HELD);          \
    } else {                                                                                       \
      MOEKERN_WGMMA("m64n" #columns "k16.f32.bf16.bf16", count, rows, ", 0", MOEKERN_HELD);        \
    }                                                                                              \
  }

MOEKERN_DEFINE_HELD_MMA(8, 4, "{%7, %8, %9, %10}")
MOEKERN_DEFINE_HELD_MMA(16, 8, "{%11, %12, %13, %14}")
MOEKERN_DEFINE_HELD_MMA(32, 16, "{%19, %20, %21, %22}")
MOEKERN_DEFINE_HELD_MMA(48, 24, "{%27, %28, %29, %30}")
MOEKERN_DEFINE_HELD_MMA(64, 32, "{%35, %36, %37, %38}")
MOEKERN_DEFINE_HELD_MMA(80, 40, "{%43, %44, %45, %46}")
MOEKERN_DEFINE_HELD_MMA(96, 48, "{%51, %52, %53, %54}")
MOEKERN_DEFINE_HELD_MMA(128, 64, "{%67, %68, %69, %70}")
// clang-format on

// sums (+)= a * transpose(b) over 128 bytes of K, for 64 rows of `a` and 2 * kCount rows of `b`.
// Element i of lane l in warp w is row 16w + l/4 + 8 * (i/2 % 2), column 8 * (i/4) + 2 * (l%4) +
// i%2.
template <DType kType, int kCount>
__device__ void multiply_step(float (&sums)[kCount], Operand a, Operand b, bool add) {
#pragma unroll
  for (int byte = 0; byte < 128; byte += kMmaBytes) {
    mma<kType>(sums, (a + byte).descriptor(), (b + byte).descriptor(), add || byte > 0);
  }
}

} // namespace moekern::cuda::sm90
