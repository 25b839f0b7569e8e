// The dequantisers of int4.
#pragma once

#include "kernels/cuda/formats/dequantizer.cuh"

namespace moekern::cuda {

// Each word has a half for either row.
struct Int4Group {
  uint32_t offsets;
  uint32_t scales;
  uint32_t rests = 0;
};

// Codes are not shifted within their byte, so those of the lower row stand four bits higher.
__device__ inline uint32_t code_mask(int pair) {
  return packing::place_int4(0x000F000FU, pair % 2);
}

__device__ inline uint32_t int4_codes_in_place(uint32_t word, int pair) {
  return word >> pair / 2 * 8 & code_mask(pair);
}

__device__ inline uint32_t read_zero_points(const Format &format, const char *record) {
  constexpr uint32_t kDefaults =
      packing::pair_zero_points(packing::kDefaultZeroPoint, packing::kDefaultZeroPoint) * 0x0101U;
  return format.zero_points ? read_field(record, packing::scale_fields(format)) : kDefaults;
}

// What the int4 dequantisers share: a step's two groups of 32 columns, which may be the same one.
template <class Dequantizer> struct Int4 {
  struct Scales {
    Int4Group groups[2];
  };

  __device__ static constexpr Format known(const Format &format) {
    return {layouts::kInt4, format.coarse, format.zero_points, format.f16_scales};
  }

  __device__ static Scales read(const Format &given, const char *record) {
    const Format format = Dequantizer::known(given);
    const uint32_t zero_points = read_zero_points(format, record);
    const auto read_group = [&](int i) {
      return Dequantizer::prepare(format, read_field(record, i), bytes_at<0>(zero_points, i));
    };
    const Int4Group first = read_group(0);
    return {{first, format.coarse ? first : read_group(1)}};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    return make_fragment([&](int pair) {
      return Dequantizer::dequantize_pair(word, scales.groups[slice / 2], pair);
    });
  }
};

// Codes and zero points ride on a number in which their last bit is worth 1: 1024, or below it 64.
struct Int4AsF16 : Int4<Int4AsF16> {
  static constexpr bool kF16 = true;
  static constexpr float kMakeUp = 1.0F;

  __device__ static Int4Group prepare(const Format &format, uint32_t scales, uint32_t zero_points) {
    return {zero_points | 0x54006400U,
            format.f16_scales ? scales : pack_f16(Half{}.low(scales), Half{}.high(scales))};
  }

  __device__ static uint32_t dequantize_pair(uint32_t word, const Int4Group &group, int pair) {
    const uint32_t codes = mask_and_set(word >> pair / 2 * 8, code_mask(pair),
                                        pair % 2 == 0 ? 0x64006400 : 0x54005400);
    return multiply_pairs<true>(subtract_pairs<true>(codes, for_row(group.offsets, pair)),
                                for_row(group.scales, pair));
  }
};

// By the operations that a pair of weights takes, each with one rounding.
enum class Int4Way {
  fused,     // with no zero points: 8 times the scale is exact
  subtracts, // the zero point first
  splits,    // that, and an f16 scale in two terms, since rounding it would add to the error
};

// As they are, codes are bf16 values: 2^-133 times themselves, or in the lower row 2^-129 times.
template <Int4Way kWay> struct Int4AsBf16 : Int4<Int4AsBf16<kWay>> {
  static constexpr bool kF16 = false;
  static constexpr float kMakeUp = 0x1p39F; // leaves room for scales below 2^34

  __device__ static constexpr Format known(const Format &format) {
    return {layouts::kInt4, format.coarse,
            kWay == Int4Way::splits ? format.zero_points : kWay == Int4Way::subtracts};
  }

  __device__ static Int4Group prepare(const Format &, uint32_t scales, uint32_t zero_points) {
    constexpr uint32_t kRaise = 0x6C806E80;       // 2^90 and 2^94
    constexpr uint32_t kMinusEights = 0xAD80AD80; // over kMakeUp
    const uint32_t offsets =
        kWay == Int4Way::fused ? multiply_pairs<false>(scales, kMinusEights) : zero_points;
    if constexpr (kWay == Int4Way::splits) {
      const float low = __fmul_rn(Half{true}.low(scales), 0x1p94F);
      const float high = __fmul_rn(Half{true}.high(scales), 0x1p90F);
      const uint32_t leading = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
      return {offsets, leading, pack_bf16(low - Half{}.low(leading), high - Half{}.high(leading))};
    } else {
      return {offsets, multiply_pairs<false>(scales, kRaise)};
    }
  }

  __device__ static uint32_t dequantize_pair(uint32_t word, const Int4Group &group, int pair) {
    const uint32_t codes = int4_codes_in_place(word, pair);
    const uint32_t scale = for_row(group.scales, pair);
    const uint32_t offset = for_row(group.offsets, pair);
    if constexpr (kWay == Int4Way::fused) {
      return multiply_add_pairs<false>(codes, scale, offset);
    } else if constexpr (kWay == Int4Way::subtracts) {
      return multiply_pairs<false>(subtract_pairs<false>(codes, offset), scale);
    } else {
      const uint32_t values = subtract_pairs<false>(codes, offset);
      return multiply_add_pairs<false>(values, scale,
                                       multiply_pairs<false>(values, for_row(group.rests, pair)));
    }
  }
};

// In place of Int4Way::splits for coarse groups, with half the operations. Weights are only code
// minus zero point, and so exact. The sums count in units of the latest scale, and are converted
// wherever a record brings another.
struct Int4Unscaled {
  static constexpr bool kF16 = false;
  static constexpr float kMakeUp = 64.0F;

  struct Scales {
    uint32_t raises = 0; // of the codes; 0 where the scale is, which cannot serve as a unit
    uint32_t offsets = 0;
    float units[2] = {1.0F, 1.0F};
    float conversions[2] = {};
  };

  __device__ static constexpr Format known(const Format &format) {
    return {layouts::kInt4, true, format.zero_points, true};
  }

  __device__ static Scales read(const Format &format, const char *record, const Scales &last) {
    constexpr uint32_t kRaises = 0x7D007F00; // 2^123 and 2^127: see Int4AsBf16
    constexpr uint32_t kSigns = 0x80008000;
    const uint32_t word = read_field(record, 0);
    Scales scales{.raises = nonzero_f16_mask(word) & kRaises};
    scales.offsets = multiply_pairs<false>(bytes_at<0>(read_zero_points(format, record), 0),
                                           scales.raises | kSigns);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = row == 0 ? Half{true}.low(word) : Half{true}.high(word);
      scales.units[row] = scale != 0.0F ? scale : last.units[row];
      scales.conversions[row] =
          scale != 0.0F ? __fmul_rn(last.units[row], approximate_reciprocal(scale)) : 1.0F;
    }
    return scales;
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int) {
    return make_fragment([&](int pair) {
      return multiply_add_pairs<false>(int4_codes_in_place(word, pair),
                                       for_row(scales.raises, pair), for_row(scales.offsets, pair));
    });
  }
};

template <> struct Dequantizers<layouts::kInt4> {
  template <bool kF16, bool kConverts, class Visit>
  __device__ __forceinline__ static void choose(const Format &format, Visit visit) {
    if constexpr (kF16) {
      visit(Int4AsF16());
    } else if (format.f16_scales) {
      if constexpr (kConverts) {
        if (format.coarse) {
          return visit(Int4Unscaled());
        }
      }
      visit(Int4AsBf16<Int4Way::splits>());
    } else if (format.zero_points) {
      visit(Int4AsBf16<Int4Way::subtracts>());
    } else {
      visit(Int4AsBf16<Int4Way::fused>());
    }
  }
};

} // namespace moekern::cuda
