// How each format of weights becomes 16-bit values in registers, for mma.sync and wgmma alike.
//
// A policy for packed weights makes Scales of a record, and with those a Fragment of each word of
// the step. Sums of its fragments are to be multiplied by kMakeUp.
#pragma once

#include "kernels/cuda/half.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/packing.h"

namespace moekern::cuda {

// A lane's part of 16 rows by 16 columns, in pairs: see packing::row_of.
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

  __device__ static Fragment expand(uint32_t word, const Scales &scales, int slice) {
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

  __device__ static Fragment expand(uint32_t word, const Scales &scales, int slice) {
    const uint32_t bytes = scales.words[slice / 2];
    const uint32_t scale =
        kF16 ? bytes_at<7>(bytes, slice % 2) : bytes_at<4>(bytes, slice % 2) | 0x70007000U;
    return make_fragment([&](int pair) {
      return multiply_pairs<kF16>(small_fp4<kF16>(word, pair), for_row(scale, pair));
    });
  }
};

// With kSplits an f16 scale is two terms of bf16, since rounding it would add to the error.
template <bool kIsF16, bool kSplits = false> struct Int4 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = 1.0F;

  struct Group {
    uint32_t zero_points; // on the carrier, like the codes
    uint32_t scales;
    uint32_t rests;
  };

  struct Scales {
    Group groups[2];
  };

  __device__ static Format known(const Format &format) {
    return {Encoding::int4, format.coarse, format.zero_points, format.f16_scales};
  }

  __device__ static Scales read(const Format &format, const char *record) {
    const uint32_t zero_points =
        format.zero_points ? read_field(record, format.coarse ? 1 : 2) : 0x08080808U;
    const auto read_group = [&](int i) {
      constexpr Half kGiven{kSplits};
      const uint32_t word = read_field(record, i);
      Group group{__byte_perm(zero_points, kCarrier, i == 0 ? 0x5250 : 0x5351), word, 0};
      if (kSplits || (kF16 && !format.f16_scales)) {
        group.scales = Half{kF16}.pack(kGiven.low(word), kGiven.high(word));
        group.rests = pack_bf16(kGiven.low(word) - Half{}.low(group.scales),
                                kGiven.high(word) - Half{}.high(group.scales));
      }
      return group;
    };
    const Group first = read_group(0);
    return {{first, format.coarse ? first : read_group(1)}};
  }

  __device__ static Fragment expand(uint32_t word, const Scales &scales, int slice) {
    const Group &group = scales.groups[slice / 2];
    return make_fragment([&](int pair) {
      const uint32_t carried =
          mask_and_set(word >> 4 * pair, packing::int4_codes(~0U, 0), kCarrier);
      const uint32_t values = subtract_pairs<kF16>(carried, for_row(group.zero_points, pair));
      const uint32_t scale = for_row(group.scales, pair);
      if constexpr (kSplits) {
        return multiply_add_pairs<kF16>(values, scale,
                                        multiply_pairs<kF16>(values, for_row(group.rests, pair)));
      } else {
        return multiply_pairs<kF16>(values, scale);
      }
    });
  }

private:
  static constexpr uint32_t kCarrier = kF16 ? 0x64006400 : 0x43004300; // its last bit is worth 1
};

// e4m3 is not packed. A kernel reads its values where they lie, four at a time.
template <bool kIsF16> struct E4m3 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = 1.0F;

  __device__ static Format known(const Format &) { return {Encoding::scaled}; }

  __device__ static uint2 expand(uint32_t values, float scale) {
    const auto scaled = [&](uint32_t pair) {
      constexpr Half kWidened{true};
      return Half{kF16}.pack(__fmul_rn(kWidened.low(pair), scale),
                             __fmul_rn(kWidened.high(pair), scale));
    };
    const uint2 pairs = widen_e4m3(values);
    return {scaled(pairs.x), scaled(pairs.y)};
  }
};

template <class Policy> constexpr bool kIsPacked = requires { typename Policy::Scales; };

template <bool kF16, class Visit>
__device__ __forceinline__ void visit_policy(const Format &format, Visit visit) {
  if (format.encoding == Encoding::mxfp4) {
    visit(Mxfp4<kF16>());
  } else if (format.encoding == Encoding::nvfp4) {
    visit(Nvfp4<kF16>());
  } else if (format.encoding == Encoding::scaled) {
    visit(E4m3<kF16>());
  } else if constexpr (kF16) {
    visit(Int4<true>());
  } else if (format.f16_scales) {
    visit(Int4<false, true>());
  } else {
    visit(Int4<false>());
  }
}

} // namespace moekern::cuda
