// How each format of weights becomes 16-bit values in registers, for mma.sync and wgmma alike.
//
// A dequantiser for packed weights makes Scales of a record, and with those a Fragment of each word
// of the step. Sums of its fragments are to be multiplied by kMakeUp.
#pragma once

#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/formats/packing.h"

namespace moekern::cuda {

// A lane's part of 16 rows by 16 columns, in pairs: see packing::col_of.
struct Fragment {
  uint32_t pairs[4];
};

template <class Pair> __device__ __forceinline__ Fragment make_fragment(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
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

// As bf16 they are 2^126 times too small, and as f16 2^14 times.
template <bool kF16> __device__ uint32_t small_fp4(uint32_t word, int pair) {
  const uint32_t values = packing::fp4_as_small_bf16(word, pair);
  return kF16 ? values * 9 & 0x8E008E00U : values;
}

constexpr float make_up(Encoding encoding) {
  return static_cast<float>(int64_t{1} << packing::shortfall(encoding));
}

template <bool kIsF16> struct Mxfp4 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = kF16 ? 1.0F : make_up(Encoding::mxfp4);

  struct Scales {
    uint32_t words[2];
  };

  __device__ static Format known(const Format &) { return {Encoding::mxfp4}; }

  __device__ static Scales read(const Format &, const char *record) {
    const auto scale = [word = read_field(record, 0)](int index) {
      constexpr float kRestore = make_up(Encoding::mxfp4) * 0x1p-126F;
      const uint32_t pair = bytes_at<7>(word, index);
      return kF16 ? pack_f16(Half{}.low(pair) * kRestore, Half{}.high(pair) * kRestore) : pair;
    };
    return {{scale(0), scale(1)}};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    return make_fragment([&](int pair) {
      constexpr uint32_t kTwice16384 = 0x74007400;
      const uint32_t small = small_fp4<kF16>(word, pair);
      return multiply_pairs<kF16>(kF16 ? multiply_pairs<true>(small, kTwice16384) : small,
                                  for_row(scales.words[slice / 2], pair));
    });
  }
};

template <bool kIsF16> struct Nvfp4 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = make_up(Encoding::nvfp4);

  struct Scales {
    uint32_t words[2];
  };

  __device__ static Format known(const Format &) { return {Encoding::nvfp4}; }

  __device__ static Scales read(const Format &, const char *record) {
    return {{read_field(record, 0), read_field(record, 1)}};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    const uint32_t bytes = scales.words[slice / 2];
    const uint32_t scale =
        kF16 ? bytes_at<7>(bytes, slice % 2) : bytes_at<4>(bytes, slice % 2) | 0x70007000U;
    return make_fragment([&](int pair) {
      return multiply_pairs<kF16>(small_fp4<kF16>(word, pair), for_row(scale, pair));
    });
  }
};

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

  __device__ static Format known(const Format &format) {
    return {Encoding::int4, format.coarse, format.zero_points, format.f16_scales};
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

  __device__ static Format known(const Format &format) {
    return {Encoding::int4, format.coarse,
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

  __device__ static Format known(const Format &format) {
    return {Encoding::int4, true, format.zero_points, true};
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

// e4m3 is not packed. A kernel reads its values where they lie, four at a time.
template <bool kIsF16> struct E4m3 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = 1.0F;

  __device__ static Format known(const Format &) { return {Encoding::scaled}; }

  __device__ static uint2 dequantize(uint32_t values, float scale) {
    const auto scaled = [&](uint32_t pair) {
      constexpr Half kWidened{true};
      return Half{kF16}.pack(__fmul_rn(kWidened.low(pair), scale),
                             __fmul_rn(kWidened.high(pair), scale));
    };
    const uint2 pairs = widen_e4m3(values);
    return {scaled(pairs.x), scaled(pairs.y)};
  }
};

template <class Dequantizer> constexpr bool kIsPacked = requires { typename Dequantizer::Scales; };

// kConverts says that the kernel can convert its sums, as Int4Unscaled needs.
template <bool kF16, bool kConverts, class Visit>
__device__ __forceinline__ void visit_dequantizer(const Format &format, Visit visit) {
  if (format.encoding == Encoding::mxfp4) {
    visit(Mxfp4<kF16>());
  } else if (format.encoding == Encoding::nvfp4) {
    visit(Nvfp4<kF16>());
  } else if (format.encoding == Encoding::scaled) {
    visit(E4m3<kF16>());
  } else if constexpr (kF16) {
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

// Calls `visit` with the format, in which the compiler then knows where each record lies. That
// takes a fifth off a loop that has few tokens.
template <class Dequantizer, class Visit>
__device__ __forceinline__ void visit_known_format(const Format &given, Visit visit) {
  const Format format = Dequantizer::known(given);
  if (!format.coarse) {
    visit(Format{format.encoding, false, format.zero_points, format.f16_scales});
  } else if (format.zero_points && format.f16_scales) {
    visit(Format{format.encoding, true, true, true});
  } else if (format.zero_points) {
    visit(Format{format.encoding, true, true, false});
  } else {
    visit(Format{format.encoding, true, false, format.f16_scales});
  }
}

} // namespace moekern::cuda
