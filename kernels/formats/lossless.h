// bf16 weights in about 12 bits, from which every bit comes back.
//
// A weight's low byte stays as it is. Its high byte, less the sign, is as a rule among 8 values
// that start at its row's base, and so takes a sign and 3 bits. Any other weight is an exception.
//
// Panels, steps and lanes are those of panels.h. A step is a record and three planes, each of which
// has a word for each slice of each lane:
//   record   the bases of rows r and r + 8 in bytes 2r and 2r + 1, then four slots for exceptions
//   plane 0  the signs and codes
//   plane 1  the low bytes of pairs 0 and 1
//   plane 2  the low bytes of pairs 2 and 3
// With more exceptions than slots, each lane that has one gets an entry in the overflow area, which
// follows the expert's last panel. An entry has the other 4 bits of all the lane's weights.
#pragma once

#include "kernels/formats/traits.h"

namespace moekern {

namespace layouts {
constexpr Layout kLossless{5};
} // namespace layouts

namespace packing {

// A word for each slice, or for each slot.
using Words = std::array<uint32_t, kSlices>;

constexpr int kWindow = 8;
constexpr int kHighestBase = 128 - kWindow;
constexpr int kSlotsOffset = kPanelRows; // in the record
constexpr int kPlanes = 3;
constexpr int kLosslessStepBytes = kFieldBytes + kPlanes * kValueBytes;
constexpr int kEntryBytes = sizeof(Words);

constexpr uint32_t kSigns = 0x80808080;
constexpr uint32_t kCodeBits = 0x87878787; // with the signs

// From a step's start to a lane's words.
constexpr int plane_offset(int plane, int lane) {
  return kFieldBytes + plane * kValueBytes + lane * int{sizeof(Words)};
}

// A word of codes, or of an entry, serves both halves of a slice: pairs 0 and 1, then 2 and 3. The
// second's bits are rotated into the gaps of the first's. Word may be a vector.
template <class Word> constexpr Word bits_of_half(Word word, uint32_t mask, int half) {
  return (half == 0 ? word : word << 4U | word >> 28U) & mask;
}

constexpr uint32_t place_half(uint32_t bits, int half) { return std::rotr(bits, 4 * half); }

// A word of bytes has two of the upper row, then two of the lower.
constexpr uint32_t spread_bases(uint32_t upper, uint32_t lower) {
  return (upper | lower << 16U) * 0x0101U;
}

// Wrong only in the bytes of exceptions.
template <class Word> constexpr Word high_bytes(Word codes, uint32_t bases, int half) {
  return bits_of_half(codes, kCodeBits, half) + bases;
}

// A slot names a lane's word of high bytes, and the bits to flip in one of those. Slots fill from
// the first, and an empty one is zero.
constexpr uint32_t make_slot(int lane, int slice, int half, int byte, uint32_t flips) {
  return ((lane * 2 + half) * kSlices + slice) << 16U | 8 * byte << 8U | flips;
}

constexpr int lane_of_slot(uint32_t slot) { return static_cast<int>(slot >> 16U) / (2 * kSlices); }

// In the first slot. The second then has a bit for each lane with an entry, and the third the index
// of the first of those entries.
constexpr uint32_t kOverflows = 0x8000;

// The entries that an expert has room for.
struct Overflow {
  const char *data = nullptr;
  uint32_t entries = 0;
};

constexpr Overflow overflow_of(const void *expert, int rows, int64_t panel_stride, int entries) {
  return {static_cast<const char *>(expert) + rows / kPanelRows * panel_stride,
          static_cast<uint32_t>(entries)};
}

// A lane's weights of one step, by half and slice.
struct LaneBytes {
  std::array<Words, 2> high, low;
};

// Puts a lane's exceptions right. load(address) gives an entry's Words. Whatever the slots hold, it
// reads only within the overflow area; for want of an entry both of the lane's rows get a NaN.
template <class Load>
constexpr void mend(LaneBytes &bytes, int lane, Words slots, const Overflow &overflow, Load load) {
  if (slots[0] != kOverflows) {
    for (; slots[0] != 0; slots = {slots[1], slots[2], slots[3], 0}) {
      const uint32_t flips = (slots[0] & 0xFFU) << (slots[0] >> 8U & 31U);
      const uint32_t own = (slots[0] >> 16U) - lane * 2 * kSlices;
      for (uint32_t word = 0; word < 2 * kSlices; ++word) {
        bytes.high[word / kSlices][word % kSlices] ^= word == own ? flips : 0;
      }
    }
    return;
  }
  if ((slots[1] >> lane & 1U) == 0) {
    return;
  }
  const uint32_t index = slots[2] + std::popcount(slots[1] & ((1U << lane) - 1));
  if (index >= overflow.entries) {
    bytes.high[0][0] = bytes.low[0][0] = ~0U;
    return;
  }
  const Words entry = load(overflow.data + size_t{index} * kEntryBytes);
  for (int word = 0; word < 2 * kSlices; ++word) {
    uint32_t &high = bytes.high[word / kSlices][word % kSlices];
    const uint32_t rest = bits_of_half(entry[word % kSlices], ~kCodeBits, word / kSlices);
    high = (high & kSigns) | (((high & ~kSigns) + rest) & ~kSigns);
  }
}

} // namespace packing

template <> struct LayoutTraits<layouts::kLossless> {
  static constexpr LayoutRow kRow{.name = "lossless", .bits = 12};
};

template <> struct EncodingTraits<MOEKERN_ENCODING_LOSSLESS> {
  static constexpr EncodingRow kRow{"LOSSLESS", layouts::kLossless, {DType::bf16}};
};

} // namespace moekern
