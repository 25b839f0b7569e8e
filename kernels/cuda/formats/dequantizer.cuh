// A dequantiser turns weights into 16-bit values in registers, for mma.sync and wgmma alike.
//
// One for four-bit weights has:
//   known(format)                    the format, with constants where the choice of it implies them
//   read(format, record)             the Scales of a record
//   dequantize(word, scales, slice)  the Fragment of a word of the step
//   kF16, kMakeUp                    its dtype, and a factor for the sums of its fragments
#pragma once

#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/formats/packing.h"

namespace moekern::cuda {

// A specialisation has choose<kF16, kConverts>(format, visit), which calls `visit` with a
// dequantiser. kConverts says that the kernel can convert its sums, as Int4Unscaled needs.
template <Layout kLayout> struct Dequantizers;

// The specialisation for a layout that has just one for each dtype.
template <template <bool> class Dequantizer> struct OnlyDequantizer {
  template <bool kF16, bool, class Visit>
  __device__ __forceinline__ static void choose(const Format &, Visit visit) {
    visit(Dequantizer<kF16>());
  }
};

template <class Dequantizer> constexpr bool kIsPacked = requires { typename Dequantizer::Scales; };

// A lane's part of 16 rows by 16 columns, in pairs: see packing::col_of.
struct Fragment {
  uint32_t pairs[4];
};

template <class Pair> __device__ __forceinline__ Fragment make_fragment(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// The sums of a fragment's two rows, in the order of an MMA's.
template <int kCount>
__device__ void multiply_rows(float (&sums)[kCount], float upper, float lower) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sums[i] = __fmul_rn(sums[i], i / 2 % 2 == 0 ? upper : lower);
  }
}

// The half of a field's word that is for the row of `pair`, twice over.
__device__ inline uint32_t for_row(uint32_t word, int pair) {
  uint16_t halves[2]; // in this form it becomes a part of the instruction that uses it
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[pair % 2]));
  return word;
}

// `record` points at the lane's word of the first field.
__device__ inline uint32_t read_field(const char *record, int field) {
  return *reinterpret_cast<const uint32_t *>(record + field * packing::kFieldBytes);
}

// Byte `index` of both halves, moved to bit kShift.
template <int kShift> __device__ uint32_t bytes_at(uint32_t word, int index) {
  return (index == 0 ? word << kShift : word >> (8 - kShift)) & 0x00FF00FFU << kShift;
}

} // namespace moekern::cuda
