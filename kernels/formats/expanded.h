// Four-bit weights that are packed for e4m3 activations, and that kernels expand to e4m3.
//
// They have the panels, steps, records and sizes of panels.h, but another order of codes. Word
// 2 * g + h of a lane is for the step's group g of 32 columns, and for row lane / 4 + 8 * h. Its
// first codes b = 0 to 3 are columns 4 * (lane % 4) + b of the group, and its second codes lie 16
// columns further on. A group's two words are that lane's operand of one e4m3 MMA.
//
// int4: byte b has first code b in its low half, and second code b in its high half. Records are
// those of kInt4. Code minus zero point is exact in e4m3.
//
// MXFP4: bits 4b to 4b + 2 are the magnitude of first code b, and those 16 further on that of
// second code b. Their signs are bits 8b + 7 and 8b + 3. A row's half of the record has a raise k
// for each group, and an exponent E that is the same for 128 columns. The e4m3 value of a code is
// e2m1 * 2^(k - 5), which is never subnormal, and its scale is 2^(E - 127 - 6).
#pragma once

#include "kernels/formats/traits.h"

namespace moekern {

namespace layouts {
constexpr Layout kMxfp4ForE4m3{6};
constexpr Layout kInt4ForE4m3{7};
} // namespace layouts

namespace packing {

constexpr int kGroupCols = 32; // of one MMA
constexpr int kStepGroups = kStepCols / kGroupCols;

constexpr int word_of(int group, int half) { return 2 * group + half; }

// Of int4: a word's first or second codes, one in each byte.
constexpr uint32_t first_codes(uint32_t word) { return word & 0x0F0F0F0FU; }
constexpr uint32_t second_codes(uint32_t word) { return first_codes(word >> 4U); }

// Of MXFP4: the first codes' magnitudes in the low half and the second ones' in the high half, as
// the selectors of a byte permutation. The signs are where four e4m3 values have them.
constexpr uint32_t magnitudes(uint32_t word) { return word & 0x77777777U; }
constexpr uint32_t first_signs(uint32_t word) { return word & 0x80808080U; }
constexpr uint32_t second_signs(uint32_t word) { return first_signs(word << 4U); }

constexpr int kMostRaise = 11;
constexpr int kRaiseBias = 5;
constexpr int kExponentShortfall = kMostRaise - kRaiseBias; // a scale is 2^(E - 127 - this)
// E is from 1 to 254, and at most this far below the largest of its row.
constexpr int kMostExponentDrop = 40;
// Or it is this, which means NaN. The codes are then zero, so an infinite scale gives NaN too.
constexpr int kNanExponent = 255;

// `scales` has a row's half of the record in its low bits.
constexpr uint32_t raise_of(uint32_t scales, int group) { return scales >> 4 * group & 15U; }
constexpr uint32_t exponent_of(uint32_t scales) { return scales >> 8U & 255U; }

// The e4m3 bytes of magnitudes 0 to 3, and of 4 to 7.
constexpr uint32_t low_magnitudes(uint32_t raise) { return 0x14100800U + raise * 0x08080800U; }
constexpr uint32_t high_magnitudes(uint32_t raise) { return 0x24201C18U + raise * 0x08080808U; }

// Gives each of four codes a byte.
constexpr uint32_t spread_codes(uint32_t codes) {
  codes = (codes | codes << 8U) & 0x00FF00FFU;
  return first_codes(codes | codes << 4U);
}

// A word from its first and its second codes, each 16 bits in the order of their columns.
constexpr uint32_t expanded_word(CodeOrder order, uint32_t first, uint32_t second) {
  if (order == CodeOrder::int4) {
    return spread_codes(first) | spread_codes(second) << 4U;
  }
  const uint32_t signs = (spread_codes(first) << 4U | spread_codes(second)) & 0x88888888U;
  return magnitudes(first | second << 16U) | signs;
}

} // namespace packing

template <> struct LayoutTraits<layouts::kMxfp4ForE4m3> {
  static constexpr LayoutRow kRow{.name = "mxfp4",
                                  .quantized = ActivationType::e4m3,
                                  .bits = 4,
                                  .scale_cols = packing::kStepCols,
                                  .scale_bytes = 2,
                                  .order = packing::CodeOrder::fp4};
};

template <> struct LayoutTraits<layouts::kInt4ForE4m3> {
  static constexpr LayoutRow kRow{.name = "int4",
                                  .quantized = ActivationType::e4m3,
                                  .bits = 4,
                                  .scale_cols = packing::kGroupCols,
                                  .scale_bytes = 2};
};

} // namespace moekern
