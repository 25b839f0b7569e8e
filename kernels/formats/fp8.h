// e4m3 weights, with scales by block, by channel or for the whole matrix; and MXFP8.
#pragma once

#include "kernels/formats/traits.h"

namespace moekern {

template <> struct LayoutTraits<layouts::kE4m3> {
  static constexpr LayoutRow kRow{.name = "e4m3", .quantized = ActivationType::e4m3};

  template <class Isa> static auto widen(const uint8_t *row, int channel, int part) {
    return Isa::widen_e4m3(row + channel, part);
  }
};

template <> struct EncodingTraits<MOEKERN_ENCODING_SCALED> {
  static constexpr EncodingRow kRow{.name = "SCALED",
                                    .layout = layouts::kE4m3,
                                    .values = {DType::e4m3},
                                    .scales = kFloatTypes.with(DType::e8m0)};
};

namespace layouts {
constexpr Layout kMxfp8{13};
} // namespace layouts

template <> struct LayoutTraits<layouts::kMxfp8> : LayoutTraits<layouts::kE4m3> {
  static constexpr LayoutRow kRow{.name = "mxfp8", .scale_cols = 32};
};

template <> struct EncodingTraits<MOEKERN_ENCODING_MXFP8> {
  static constexpr EncodingRow kRow{.name = "MXFP8",
                                    .layout = layouts::kMxfp8,
                                    .values = {DType::e4m3},
                                    .scales = {DType::u8, DType::e8m0},
                                    .group = 32};
};

} // namespace moekern
