// GGUF's quantised types, each decoded as integer_blocks.h describes.
#pragma once

#include "kernels/formats/fp4.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/integer_blocks.h"

namespace moekern {

namespace layouts {
constexpr Layout kQ40{14};
constexpr Layout kQ41{15};
constexpr Layout kQ50{16};
constexpr Layout kQ51{17};
constexpr Layout kQ80{18};
constexpr Layout kQ2K{19};
constexpr Layout kQ3K{20};
constexpr Layout kQ4K{21};
constexpr Layout kQ5K{22};
constexpr Layout kQ6K{23};
constexpr Layout kIq4Nl{24};
constexpr Layout kIq4Xs{25};
constexpr Layout kGgufMxfp4{26};
} // namespace layouts

namespace gguf {

// Sixteen bytes hold 32 columns: the first half in their low bits, and the rest in their high ones.
// finish(codes, their column among the 32) gives what is set.
template <class Block, class Finish>
MOEKERN_DECODER void decode_nibbles(Block &block, int offset, int first_col, Finish finish) {
  const auto words = block.codes(offset);
  MOEKERN_UNROLL
  for (int i = 0; i < 8; ++i) {
    block.set_codes(first_col + 4 * i, finish(bits_of_bytes(words[i % 4], i / 4 * 4, 4), 4 * i));
  }
}

template <CodeTable kLevels, class Block>
MOEKERN_DECODER void decode_levels(Block &block, int offset, int first_col) {
  decode_nibbles(block, offset, first_col,
                 [&](auto codes, int /*col*/) { return block.template look_up<kLevels>(codes); });
}

// Q4_0 to Q5_1: an f16 scale, perhaps an f16 minimum, perhaps a word of fifth bits, and nibbles.
template <int kBits, bool kMinimum> struct SmallBlock {
  static constexpr int kFifthBits = kMinimum ? 4 : 2;
  static constexpr int kNibbles = kFifthBits + (kBits == 5 ? 4 : 0);
  static constexpr IntegerBlocks kBlocks{.cols = 32,
                                         .bytes = kNibbles + 16,
                                         .largest = (1 << kBits) - 1,
                                         .zero = kMinimum ? 0 : 1 << (kBits - 1),
                                         .minimums = kMinimum};

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto head = block.words(0);
    block.set_scale(0, block.half(head[0]));
    if constexpr (kMinimum) {
      block.set_minimum(0, block.half(head[0] >> 16U));
    }
    const auto fifth_bits = kMinimum ? head[1] : head[0] >> 16U | head[1] << 16U;
    decode_nibbles(block, kNibbles, 0, [&](auto codes, int col) {
      // The product moves each of four bits into a byte of its own.
      return kBits == 4
                 ? codes
                 : codes | (block.bits_of_columns(fifth_bits, col) * 0x02040810U & 0x10101010U);
    });
  }
};

// Q4_K and Q5_K: an f16 for the scales and one for the minimums, eight of each in 6 bits, perhaps
// fifth bits, and nibbles. Each 32 bytes of those hold two groups.
template <int kBits> struct SuperBlock {
  static constexpr int kNibbles = kBits == 5 ? 48 : 16;
  static constexpr IntegerBlocks kBlocks{
      .cols = 256, .bytes = kNibbles + 128, .largest = (1 << kBits) - 1, .minimums = true};

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto head = block.words(0);
    const auto times = [&](auto scale, int of_minimums, int group) {
      const auto first = head[1 + of_minimums];
      const auto last = bits_of_bytes(head[3], 4 * of_minimums, 4) | bits_of_bytes(first, 6, 2)
                                                                         << 4U;
      return block.times_byte(scale, group < 4 ? bits_of_bytes(first, 0, 6) : last, group % 4, 0);
    };
    MOEKERN_UNROLL
    for (int group = 0; group < 8; ++group) {
      block.set_scale(group, times(block.half(head[0]), 0, group));
      block.set_minimum(group, times(-block.half(head[0] >> 16U), 1, group));
    }
    MOEKERN_UNROLL
    for (int col = 0; col < 32; col += 16) {
      const auto fifth_bits = block.codes(16 + col);
      MOEKERN_UNROLL
      for (int group = 0; group < 8; group += 2) {
        const auto words = block.codes(kNibbles + 16 * group + col);
        MOEKERN_UNROLL
        for (int i = 0; i < 8; ++i) {
          const auto low = bits_of_bytes(words[i % 4], i / 4 * 4, 4);
          const auto high = bits_of_bytes(fifth_bits[i % 4], group + i / 4, 1);
          block.set_codes(32 * (group + i / 4) + col + i % 4 * 4,
                          kBits == 4 ? low : low | high << 4U);
        }
      }
    }
  }
};

// Q2_K and Q3_K keep two bits of 256 columns in 64 bytes, each 32 of which hold 128 columns. Q3_K's
// third bits come first.
template <int kBits, class Block> MOEKERN_DECODER void decode_bit_pairs(Block &block, int offset) {
  MOEKERN_UNROLL
  for (int col = 0; col < 32; col += 16) {
    const auto third_bits = block.codes(col);
    MOEKERN_UNROLL
    for (int first = 0; first < 8; first += 4) {
      const auto words = block.codes(offset + 8 * first + col);
      MOEKERN_UNROLL
      for (int i = 0; i < 16; ++i) {
        const auto low = bits_of_bytes(words[i % 4], i / 4 * 2, 2);
        const auto high = bits_of_bytes(third_bits[i % 4], first + i / 4, 1);
        block.set_codes(32 * (first + i / 4) + col + i % 4 * 4,
                        kBits == 2 ? low : low | high << 2U);
      }
    }
  }
}

// The levels of IQ4_NL and IQ4_XS plus 128, and twice those of e2m1 plus 12.
constexpr CodeTable kIq4Levels{1,   24,  45,  63,  79,  93,  106, 118,
                               129, 141, 153, 166, 181, 197, 217, 241};
constexpr CodeTable kE2m1Levels{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <Layout kLayout, Layout kPacked = layouts::kPlain> struct Encoded {
  static constexpr LayoutRow kOfLayout = LayoutTraits<kLayout>::kRow;
  static constexpr EncodingRow kRow{.name = kOfLayout.name,
                                    .layout = kLayout,
                                    .values = {DType::u8},
                                    .inputs = {kOfLayout.blocks.cols, kOfLayout.blocks.bytes},
                                    .optional_layout = kPacked};
};

// Q4_0 and MXFP4 are packed as four-bit weights. This is the block that has a column, or past the
// row's end the last.
template <Layout kLayout> constexpr const uint8_t *block_at(const SourceRow &source, int col) {
  constexpr IntegerBlocks kBlocks = LayoutTraits<kLayout>::kRow.blocks;
  const int index = (source.holds(col) ? col : source.call.packed.cols - 1) / kBlocks.cols;
  return source.at<uint8_t>(source.call.values, source.row, index * kBlocks.bytes);
}

// Of the 16 bytes that decode_nibbles takes.
constexpr uint64_t slice_codes(const uint8_t *bytes, int first) {
  uint64_t codes = 0;
  for (int i = 0; i < packing::kSliceCols; ++i) {
    codes |= uint64_t{bytes[i] >> (first & 16) / 4 & 15U} << 4 * i;
  }
  return codes;
}

} // namespace gguf

template <> struct LayoutTraits<layouts::kQ40> : gguf::SmallBlock<4, false> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q4_0", kBlocks);
};

template <> struct LayoutTraits<layouts::kQ41> : gguf::SmallBlock<4, true> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q4_1", kBlocks);
};

template <> struct LayoutTraits<layouts::kQ50> : gguf::SmallBlock<5, false> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q5_0", kBlocks);
};

template <> struct LayoutTraits<layouts::kQ51> : gguf::SmallBlock<5, true> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q5_1", kBlocks);
};

template <> struct LayoutTraits<layouts::kQ4K> : gguf::SuperBlock<4> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q4_K", kBlocks);
};

template <> struct LayoutTraits<layouts::kQ5K> : gguf::SuperBlock<5> {
  static constexpr LayoutRow kRow = row_for("GGUF_Q5_K", kBlocks);
};

// An f16 scale, and signed bytes.
template <> struct LayoutTraits<layouts::kQ80> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_Q8_0", {.cols = 32, .bytes = 34, .largest = 255, .zero = 128});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    block.set_scale(0, block.half(block.words(0)[0]));
    MOEKERN_UNROLL
    for (int col = 0; col < 32; col += 16) {
      const auto words = block.codes(2 + col);
      MOEKERN_UNROLL
      for (int i = 0; i < 4; ++i) {
        block.set_codes(col + 4 * i, words[i] ^ 0x80808080U);
      }
    }
  }
};

// A byte with each group's scale and minimum, the codes, and an f16 for each of those two.
template <> struct LayoutTraits<layouts::kQ2K> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_Q2_K", {.cols = 256, .bytes = 84, .group = 16, .largest = 3, .minimums = true});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto factors = block.words(0);
    const auto halves = block.words(68)[3];
    MOEKERN_UNROLL
    for (int group = 0; group < 16; ++group) {
      const auto times = [&](auto scale, int bit) {
        return block.times_byte(scale, bits_of_bytes(factors[group / 4], bit, 4), group % 4, 0);
      };
      block.set_scale(group, times(block.half(halves), 0));
      block.set_minimum(group, times(-block.half(halves >> 16U), 4));
    }
    gguf::decode_bit_pairs<2>(block, 16);
  }
};

// The codes, 16 scales as 8 bytes of nibbles and 4 of bit pairs, and an f16.
template <> struct LayoutTraits<layouts::kQ3K> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_Q3_K", {.cols = 256, .bytes = 110, .group = 16, .largest = 7, .zero = 4});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto factors = block.words(92);
    const auto scale = block.half(block.words(94)[3] >> 16U);
    MOEKERN_UNROLL
    for (int group = 0; group < 16; ++group) {
      const auto four = bits_of_bytes(factors[1 + group / 4 % 2], group / 8 * 4, 4) |
                        bits_of_bytes(factors[3], group / 4 * 2, 2) << 4U;
      block.set_scale(group, block.times_byte(scale, four, group % 4, 32));
    }
    gguf::decode_bit_pairs<3>(block, 32);
  }
};

// 128 bytes of nibbles, 64 of bit pairs, 16 signed scales, and an f16.
template <> struct LayoutTraits<layouts::kQ6K> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_Q6_K", {.cols = 256, .bytes = 210, .group = 16, .largest = 63, .zero = 32});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto factors = block.words(192);
    const auto scale = block.half(block.words(194)[3] >> 16U);
    MOEKERN_UNROLL
    for (int group = 0; group < 16; ++group) {
      block.set_scale(group,
                      block.times_byte(scale, factors[group / 4] ^ 0x80808080U, group % 4, 128));
    }
    MOEKERN_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int half = part / 2;
      const int col = part % 2 * 16;
      const auto pairs = block.codes(128 + 32 * half + col);
      MOEKERN_UNROLL
      for (int run = 0; run < 2; ++run) {
        const auto words = block.codes(64 * half + 32 * run + col);
        MOEKERN_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int quarter = run + i / 4 * 2;
          block.set_codes(128 * half + 32 * quarter + col + i % 4 * 4,
                          bits_of_bytes(words[i % 4], i / 4 * 4, 4) |
                              bits_of_bytes(pairs[i % 4], 2 * quarter, 2) << 4U);
        }
      }
    }
  }
};

// As Q4_0, with uneven levels.
template <> struct LayoutTraits<layouts::kIq4Nl> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_IQ4_NL", {.cols = 32, .bytes = 18, .largest = 241, .zero = 128});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    block.set_scale(0, block.half(block.words(0)[0]));
    gguf::decode_levels<gguf::kIq4Levels>(block, 2, 0);
  }
};

// An f16, eight scales as 2 bytes of bit pairs and 4 of nibbles, and the codes of IQ4_NL.
template <> struct LayoutTraits<layouts::kIq4Xs> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_IQ4_XS", {.cols = 256, .bytes = 136, .largest = 241, .zero = 128});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    const auto head = block.words(0);
    MOEKERN_UNROLL
    for (int group = 0; group < 8; ++group) {
      const auto factor = (head[1] >> 4 * group & 15U) | (head[0] >> (16 + 2 * group) & 3U) << 4U;
      block.set_scale(group, block.times_byte(block.half(head[0]), factor, 0, 32));
      gguf::decode_levels<gguf::kIq4Levels>(block, 8 + 16 * group, 32 * group);
    }
  }
};

// An e8m0 scale, of which 255 is a number too, and e2m1 values.
template <> struct LayoutTraits<layouts::kGgufMxfp4> {
  static constexpr LayoutRow kRow =
      row_for("GGUF_MXFP4", {.cols = 32, .bytes = 17, .largest = 24, .zero = 12});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    block.set_scale(0, block.power_of_two(byte_of(block.words(0)[0], 0)));
    gguf::decode_levels<gguf::kE2m1Levels>(block, 1, 0);
  }
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q4_1>
    : gguf::Encoded<layouts::kQ41, layouts::kPanels4> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q5_0>
    : gguf::Encoded<layouts::kQ50, layouts::kPanels5> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q5_1>
    : gguf::Encoded<layouts::kQ51, layouts::kPanels5> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q8_0>
    : gguf::Encoded<layouts::kQ80, layouts::kPanels8> {};
template <> struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q2_K> : gguf::Encoded<layouts::kQ2K> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q3_K>
    : gguf::Encoded<layouts::kQ3K, layouts::kPanels6> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q4_K>
    : gguf::Encoded<layouts::kQ4K, layouts::kPanels4> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q5_K>
    : gguf::Encoded<layouts::kQ5K, layouts::kPanels5> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q6_K>
    : gguf::Encoded<layouts::kQ6K, layouts::kPanels6> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_IQ4_NL>
    : gguf::Encoded<layouts::kIq4Nl, layouts::kPanels8> {};
template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_IQ4_XS>
    : gguf::Encoded<layouts::kIq4Xs, layouts::kPanels8> {};

template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_Q4_0> : gguf::Encoded<layouts::kQ40, layouts::kInt4> {
  static constexpr packing::Slice read(const SourceRow &source, int first) {
    using namespace packing;
    const uint8_t *block = gguf::block_at<layouts::kQ40>(source, first);
    return {source.holds(first) ? gguf::slice_codes(block + 2, first)
                                : kDefaultZeroPoint * kEachCode,
            int4_scale(block[0] | block[1] << 8U, true)};
  }
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_GGUF_MXFP4>
    : gguf::Encoded<layouts::kGgufMxfp4, layouts::kMxfp4> {
  static constexpr packing::Slice read(const SourceRow &source, int first) {
    const uint8_t *block = gguf::block_at<layouts::kGgufMxfp4>(source, first);
    const packing::Fp4Scale scale = packing::mxfp4_scale(block[0]);
    return {source.holds(first) && !scale.clears ? gguf::slice_codes(block + 1, first) : 0,
            scale.byte};
  }
};

} // namespace moekern
