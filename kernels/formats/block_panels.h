// The layouts that int8 and GGUF weights may be packed into. They have the panels and steps of
// panels.h, with codes of 4, 5, 6 or 8 bits.
//
// A scale in bf16 would double a weight's error, and fp32 arithmetic is slow. So each scale is a
// bf16 times a factor that four more bits choose, in a way that costs bf16 arithmetic one rounding:
//   4 and 5 bits   (code - zero) * factor * scale + rest, for 32 columns. The factor is from 16
//                  to 31, and such that the first product is exact in bf16.
//   6 and 8 bits   (code - zero) * scale * factor, for 16 and 32 columns. The zero is the middle
//                  code, and the factor just over 1.
//
// A record has three parts. As in a field, a word's halves are for the upper and the lower row.
//   halves    for each line, a word for each group's scale, and then for each one's rest
//   nibbles   for each line, a word with four bits for each of those: a factor, or a zero
//   plane     for each lane, the bits of its codes that the step's values have no room for
//
// With 6 bits, nibbles would take too much room. A factor's nibble is then even, and stands in
// place of the top three bits of its scale's exponent, which are ones. So no scale is 0 there.
#pragma once

#include "kernels/formats/traits.h"

namespace moekern {

namespace layouts {
constexpr Layout kPanels4{8};
constexpr Layout kPanels5{9};
constexpr Layout kPanels6{10};
constexpr Layout kPanels8{11};
} // namespace layouts

constexpr bool is_block_panels(Layout layout) {
  return layout >= layouts::kPanels4 && layout <= layouts::kPanels8;
}

namespace packing {

struct BlockPanels {
  static constexpr uint32_t kSpareBits = 0x7000; // of a half, where it holds its own factor
  static constexpr int kSpareShift = 11;         // of the nibble that those are the top of

  int bits;

  constexpr bool has_rests() const { return bits < 6; }
  constexpr bool has_nibbles() const { return bits != 6; }
  constexpr int group() const { return bits == 6 ? kSliceCols : 2 * kSliceCols; }
  constexpr int groups() const { return kStepCols / group(); }
  constexpr int halves() const { return groups() * (has_rests() ? 2 : 1); } // of a row
  constexpr int plane_words() const { return bits - 4; }                    // of a lane

  constexpr int nibbles_offset() const { return halves() * kFieldBytes; }
  constexpr int plane_offset() const {
    return nibbles_offset() + (has_nibbles() ? kFieldBytes : 0);
  }
  constexpr int record_bytes() const {
    return plane_offset() + plane_words() * kLanes * kWordBytes;
  }

  // Stored scales are this much too large, and true ones below the limit.
  constexpr float raise() const { return has_nibbles() ? 0x1p13F : 0x1p122F; }
  constexpr float limit() const { return has_nibbles() ? 0x1p34F : 64.0F; }

  // The bits of a float. A nibble counts from bit factor_shift().
  constexpr uint32_t least_factor() const {
    return std::bit_cast<uint32_t>(has_rests() ? 16.0F : 1.0F + 0x1p-7F);
  }
  constexpr int factor_shift() const { return has_rests() ? 19 : 12; }
  constexpr float factor(uint32_t nibble) const {
    return std::bit_cast<float>(least_factor() | nibble << factor_shift());
  }
  constexpr uint32_t zero(uint32_t nibble) const {
    return has_rests() ? nibble << (bits - 4) : 1U << (bits - 1);
  }

  // A lane's four codes of a row and slice are the bytes of a word: the first columns of its two
  // pairs, and then the second ones. Those of the upper row lie at the low end of their bytes,
  // and those of the lower row at the high end. That half of each byte is in the step's values.
  constexpr int code_shift(int row) const { return row * (8 - bits); }
  static constexpr uint32_t value_mask(int row) { return 0x0F0F0F0FU << 4 * row; }
  constexpr uint32_t code_mask(int row) const {
    return ((1U << bits) - 1) * 0x01010101U << code_shift(row);
  }
  // The other bits are in this word of the plane, rotated so far to the left.
  constexpr int plane_word(int slice) const { return slice * plane_words() / kSlices; }
  constexpr int plane_turn(int slice) const { return 2 * slice * plane_words() % 8; }

  // The row's codes, with bits of others around them.
  static constexpr uint32_t join(int row, uint32_t values, uint32_t plane) {
    return (values & value_mask(row)) | (plane & ~value_mask(row));
  }
};

constexpr BlockPanels block_panels(Layout layout) {
  return {layout == layouts::kPanels8
              ? 8
              : 4 + static_cast<int>(layout) - static_cast<int>(layouts::kPanels4)};
}

// In few instructions, for a kernel that does not know the layout.
constexpr int block_record_bytes(Layout layout) {
  constexpr auto kFields = [] {
    uint32_t fields = 0; // a byte for each layout
    for (const int bits : {8, 6, 5, 4}) {
      fields = fields << 8U | BlockPanels{bits}.record_bytes() / kFieldBytes;
    }
    return fields;
  }();
  const int index = static_cast<int>(layout) - static_cast<int>(layouts::kPanels4);
  return static_cast<int>(kFields >> 8 * index & 0xFFU) * kFieldBytes;
}

} // namespace packing

template <Layout kLayout>
requires(is_block_panels(kLayout)) struct LayoutTraits<kLayout> {
  static constexpr LayoutRow kRow{.name = "packed blocks",
                                  .bits = packing::block_panels(kLayout).bits};
};

} // namespace moekern
