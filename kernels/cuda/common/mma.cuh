// Thin wrappers of the PTX that the GEMMs built on mma.sync and cp.async share.
#pragma once

#include "kernels/cuda/common/ptx.cuh"

namespace moekern::cuda {

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest kPending of this thread's commits have landed.
template <int kPending> __device__ void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// (bits & mask) | set. The compiler takes two instructions for two constants.
__device__ inline uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// These work on two values of f16 or bf16 at once. Before sm_90, bf16 has only the first.
template <bool kF16> __device__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kF16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

template <bool kF16> __device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusZeros = 0x80008000;
  return multiply_add_pairs<kF16>(a, b, kMinusZeros);
}

template <bool kF16> __device__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusOnes = kF16 ? 0xBC00BC00 : 0xBF80BF80;
  return multiply_add_pairs<kF16>(b, kMinusOnes, a);
}

// Ones in each half that is not zero.
__device__ inline uint32_t nonzero_f16_mask(uint32_t pair) {
  asm("set.neu.u32.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  return pair;
}

// With no instruction for it, e4m3 is cheaper to widen to values that are this much too small.
constexpr float kWideningShortfall = converts_e4m3(kArchitecture) ? 1.0F : 256.0F;

// The two e4m3 values that `selector` picks and sign-extends.
__device__ inline uint32_t widen_e4m3_by_hand(uint32_t values, uint32_t selector) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(values), "r"(selector));
  return e4m3_as_small_f16(pair);
}

// Four e4m3 values as f16, exactly but for kWideningShortfall.
__device__ inline uint2 widen_e4m3_small(uint32_t values) {
  uint2 pairs;
  if constexpr (converts_e4m3(kArchitecture)) {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(values));
  } else {
    pairs = {widen_e4m3_by_hand(values, 0x9180), widen_e4m3_by_hand(values, 0xB3A2)};
  }
  return pairs;
}

__device__ inline uint2 widen_e4m3(uint32_t values) {
  constexpr uint32_t kTwice256 = 0x5C005C00;
  const uint2 small = widen_e4m3_small(values);
  return converts_e4m3(kArchitecture) ? small
                                      : uint2{multiply_pairs<true>(small.x, kTwice256),
                                              multiply_pairs<true>(small.y, kTwice256)};
}

// Adds the product of 16 rows and 8 columns, over 16 values of f16 or bf16. Lane l brings the same
// four values of row l / 4 (`upper`), row l / 4 + 8 (`lower`) and column l / 4. Its sums are those
// of its upper and then its lower row, with columns l % 4 * 2 and the next.
template <bool kF16>
__device__ void mma(float (&sums)[4], const uint2 &upper, const uint2 &lower, const uint2 &column) {
#define MOEKERN_MMA(type)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x),            \
                 "r"(column.y))
  if constexpr (kF16) {
    MOEKERN_MMA("f16");
  } else {
    MOEKERN_MMA("bf16");
  }
#undef MOEKERN_MMA
}

// The same over 32 values of e4m3, of which a lane brings eight. See multiplies_e4m3.
__device__ inline void mma_e4m3(float (&sums)[4], const uint2 &upper, const uint2 &lower,
                                const uint2 &column) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x),
                 "r"(column.y));
}

// Of an 8 x 8 matrix of 16-bit values, of which lane l has pair l % 4 of row l / 4.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Lanes 8i to 8i + 7 point at the 16-byte rows of matrix i, in shared memory. Word i of lane l is
// then word l % 4 of that matrix's row l / 4.
__device__ inline uint4 load_matrices(uint32_t row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

// The same, if the whole warp wants it. Else `words` stay as they are.
__device__ inline void load_matrices_if(bool wanted, uint4 &words, uint32_t row) {
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
               "@wanted ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];\n}"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "r"(row), "r"(int{wanted})
               : "memory");
}

// Likewise, for the first 16 lanes' rows.
__device__ inline uint2 load_two_matrices(uint32_t row) {
  uint2 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(row)
               : "memory");
  return words;
}

} // namespace moekern::cuda
