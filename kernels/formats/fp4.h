// e2m1 weights: MXFP4 and NVFP4.
#pragma once

#include "kernels/formats/expanded.h"

#include <cmath>

namespace moekern {

namespace layouts {
constexpr Layout kMxfp4{1};
constexpr Layout kNvfp4{2};
} // namespace layouts

namespace packing {

// A pair as bf16 values that are 2^126 times too small.
constexpr uint32_t fp4_as_small_bf16(uint32_t word, int pair) {
  constexpr uint32_t kThreeShifts = 1U << 3U | 1U << 8U | 1U << 14U; // whose bits never meet
  return (pair == 3 ? (word & 0x001B001BU) * kThreeShifts : std::rotr(word, 3 * pair)) &
         0x81C081C0U;
}

// Those times a record's scale, as bf16, are still too small by these powers of two. The scale that
// would mend it in one multiplication is out of range, so the sums make up for it.
constexpr int kMxfp4Shortfall = 32;
constexpr int kNvfp4Shortfall = 7;

// A record's byte, and what it asks of the codes that it scales.
struct Fp4Scale {
  uint8_t byte;
  bool clears;  // they become 0
  bool negates; // their sign flips
};

// The byte is bf16's exponent field. An infinity there gives NaN with cleared codes.
constexpr Fp4Scale mxfp4_scale(uint8_t e8m0) {
  const int field = e8m0 + 126 - kMxfp4Shortfall;
  return {static_cast<uint8_t>(field < 255 ? field : 255), field >= 255, false};
}

// The byte is an unsigned e5m3, always normal, that is 2^7 times the scale as the top of an f16.
// Under three more exponent bits of ones it is 2^119 times the scale as a bf16.
constexpr Fp4Scale nvfp4_scale(uint8_t e4m3) {
  constexpr int kRebias = (15 - 7 + kNvfp4Shortfall) * 8;
  const unsigned magnitude = e4m3 & 0x7FU;
  const int shift = magnitude < 8 ? 4 - static_cast<int>(std::bit_width(magnitude)) : 0;
  const int byte =
      magnitude == 0x7F ? 0xFF : static_cast<int>(magnitude << shift) - 8 * shift + kRebias;
  return {static_cast<uint8_t>(byte), magnitude == 0, e4m3 > 0x7F};
}

template <Fp4Scale (*kScaleOf)(uint8_t)> struct Fp4Reader {
  static constexpr Slice read(const SourceRow &source, int first) {
    const PackCall &call = source.call;
    const Fp4Scale scale =
        kScaleOf(*source.at<uint8_t>(call.scales, source.row, source.group_of(first)));
    if (!source.holds(first) || scale.clears) {
      return {0, scale.byte};
    }
    const auto *bytes = source.at<uint8_t>(call.values, source.row, first / 2);
    uint64_t codes = 0;
    for (int i = 0; i < kSliceCols / 2; ++i) {
      codes |= uint64_t{bytes[i]} << 8 * i;
    }
    return {codes ^ (scale.negates ? 8 * kEachCode : 0), scale.byte};
  }
};

} // namespace packing

constexpr Levels kFp4Levels{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

template <> struct LayoutTraits<layouts::kMxfp4> {
  static constexpr LayoutRow kRow{.name = "mxfp4",
                                  .bits = 4,
                                  .scale_cols = 32,
                                  .scale_bytes = 1,
                                  .order = packing::CodeOrder::fp4};
  static constexpr Levels kLevels = kFp4Levels;

  static float scale(int byte) {
    return byte == 255 ? NAN : std::ldexp(1.0F, byte - 127 - 126 + packing::kMxfp4Shortfall);
  }
};

template <> struct LayoutTraits<layouts::kNvfp4> {
  static constexpr LayoutRow kRow{.name = "nvfp4",
                                  .bits = 4,
                                  .scale_cols = 16,
                                  .scale_bytes = 1,
                                  .order = packing::CodeOrder::fp4};
  static constexpr Levels kLevels = kFp4Levels;

  static float scale(int byte) {
    const int exponent = byte / 8 - 15 - 3 - packing::kNvfp4Shortfall;
    return byte == 255 ? NAN : std::ldexp(static_cast<float>(8 + byte % 8), exponent);
  }
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_MXFP4> : packing::Fp4Reader<packing::mxfp4_scale> {
  static constexpr EncodingRow kRow{.name = "MXFP4",
                                    .layout = layouts::kMxfp4,
                                    .values = {DType::u8},
                                    .scales = {DType::u8, DType::e8m0},
                                    .inputs = {2},
                                    .group = 32,
                                    .layout_for_e4m3 = layouts::kMxfp4ForE4m3};
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_NVFP4> : packing::Fp4Reader<packing::nvfp4_scale> {
  static constexpr EncodingRow kRow{.name = "NVFP4",
                                    .layout = layouts::kNvfp4,
                                    .values = {DType::u8},
                                    .scales = {DType::e4m3},
                                    .inputs = {2},
                                    .group = 16,
                                    .global_scales = true};
};

} // namespace moekern
