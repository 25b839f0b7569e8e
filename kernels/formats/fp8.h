// e4m3 weights, with scales by block, by channel or for the whole matrix.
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

} // namespace moekern
