// An expander turns four-bit weights into e4m3 values in registers, for mma.sync and wgmma alike.
// kernels/formats/expanded.h has their layouts. Each has:
//   kGroups                        the groups of 32 columns that share a weight scale
//   known(format)                  the format, with constants where the choice of it implies them
//   read(format, record)           the Scales of a record; `record` is the lane's first word
//   expand(upper, lower, scales, group)   the Fragment of a group's two words
//   scale(format, scales, group, half)    what the row's products are to be multiplied by, but for
//                                  kMakeUp
#pragma once

#include "kernels/cuda/formats/int4.cuh"

namespace moekern::cuda {

constexpr int kBlockGroups = kScaleBlock / packing::kGroupCols;
constexpr uint32_t kByteSigns = 0x80808080;

// Four of the eight bytes of `low` and `high`, by the low four nibbles of `selectors`.
__device__ inline uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// Magnitudes come from a table of eight, which has the group's raise in it.
struct Mxfp4Expander {
  static constexpr int kGroups = kBlockGroups;
  static constexpr float kMakeUp = 1.0F / (1 << packing::kExponentShortfall);

  using Scales = uint32_t;

  __device__ static Format known(const Format &) { return {layouts::kMxfp4ForE4m3}; }

  __device__ static Scales read(const Format &, const char *record) {
    return read_field(record, 0);
  }

  __device__ static Fragment expand(uint32_t upper, uint32_t lower, Scales scales, int group) {
    const uint2 rows[2] = {expand_row(upper, scales, group, 0),
                           expand_row(lower, scales, group, 1)};
    return {{rows[0].x, rows[1].x, rows[0].y, rows[1].y}};
  }

  __device__ static float scale(const Format &, Scales scales, int, int half) {
    return __uint_as_float(packing::exponent_of(scales >> 16 * half) << 23);
  }

  // Of both rows' scales.
  __device__ static bool are_equal(Scales first, Scales second) {
    return ((first ^ second) & 0xFF00FF00U) == 0;
  }

  // Of two scales of one row, which are close unless one stands for NaN. That gives NaN.
  __device__ static float ratio(Scales over, Scales under, int half) {
    constexpr uint32_t kTwiceBias = 254U << 23;
    const float inverse = __uint_as_float(kTwiceBias - __float_as_uint(scale({}, under, 0, half)));
    const float ratio = __fmul_rn(scale({}, over, 0, half), inverse);
    return __fmaf_rn(ratio, 0.0F, ratio);
  }

private:
  // The pipe for bitwise operations is the limit, so shifts are done as products.
  __device__ static uint2 expand_row(uint32_t word, Scales scales, int group, int half) {
    constexpr uint32_t kF16Ones = 0x3C003C00; // magnitudes are finite as f16
    const uint32_t raise = __dp4a(scales >> 4 * group & 0x000F000FU, 1U << 16 * half, 0U);
    const uint32_t low = packing::low_magnitudes(raise);
    const uint32_t high = packing::high_magnitudes(raise);
    const uint32_t first = packing::magnitudes(word);
    const uint32_t second = multiply_pairs<true>(for_row(first, 1), whole(kF16Ones));
    return {mask_and_set(word, kByteSigns, select_bytes(low, high, first)),
            mask_and_set(word * whole(16), kByteSigns, select_bytes(low, high, second))};
  }
};

// A byte from 0 to 15 is the e4m3 value of 2^-9 times itself.
template <bool kCoarse> struct Int4Expander {
  static constexpr int kGroups = kCoarse ? kBlockGroups : 1;
  static constexpr float kMakeUp = 0x1p9F;

  struct Scales {
    uint32_t words[kCoarse ? 1 : packing::kStepGroups];
    uint32_t zero_points;
  };

  __device__ static Format known(const Format &format) {
    return {layouts::kInt4ForE4m3, kCoarse, format.zero_points, format.f16_scales};
  }

  __device__ static Scales read(const Format &format, const char *record) {
    Scales scales{.zero_points = read_zero_points(format, record)};
#pragma unroll
    for (int i = 0; i < (kCoarse ? 1 : packing::kStepGroups); ++i) {
      scales.words[i] = read_field(record, i);
    }
    return scales;
  }

  __device__ static Fragment expand(uint32_t upper, uint32_t lower, const Scales &scales,
                                    int group) {
    const uint32_t byte = kCoarse ? 0 : group;
    const uint32_t zero_points[2] = {select_bytes(scales.zero_points, 0, byte * 0x1111),
                                     select_bytes(scales.zero_points >> 4, 0, (2 + byte) * 0x1111)};
    return make_fragment([&](int i) {
      const uint32_t word = i % 2 == 0 ? upper : lower;
      const uint32_t codes = i < 2 ? packing::first_codes(word) : packing::second_codes(word);
      // A byte's top bit says that its code is below the zero point. A product spares the ALU.
      const uint32_t signs = codes * whole(~0U) + opaque(zero_points[i % 2] + ~kByteSigns);
      return mask_and_set(signs, kByteSigns, __vabsdiffu4(codes, zero_points[i % 2]));
    });
  }

  __device__ static float scale(const Format &format, const Scales &scales, int group, int half) {
    const uint32_t word = group == 0 ? scales.words[0] : scales.words[kCoarse ? 0 : 1];
    return half == 0 ? Half{format.f16_scales}.low(word) : Half{format.f16_scales}.high(word);
  }
};

template <class Visit>
__device__ __forceinline__ void visit_expander(const Format &format, Visit visit) {
  if (format.layout == layouts::kMxfp4ForE4m3) {
    visit(Mxfp4Expander());
  } else if (format.coarse) {
    visit(Int4Expander<true>());
  } else {
    visit(Int4Expander<false>());
  }
}

} // namespace moekern::cuda
