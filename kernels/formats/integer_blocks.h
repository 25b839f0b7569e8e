// Layouts that are read in place, as blocks of small integers under scales: int8 and GGUF's types.
//
// A layout's decode(block) takes one block apart. It is written for the 32-bit words of one row.
// The CPU runs it on vectors that have a row in each lane. On a GPU a lane wants four columns of
// each 16, and has them in the place of the first four. The `block` supplies:
//   words(offset)           the four words from that byte on, which must lie inside the block
//   codes(offset)           the same, for bytes that belong to 16 columns in turn
//   bits_of_columns(word, col)  of a bit for each of 32 columns, those for set_codes(col)
//   half(word)              the f16 in a word's low bits, as a float
//   times_byte(scale, word, index, zero)  that byte less `zero`, times a scale that was an f16
//   power_of_two(word)      2^(word - 128)
//   look_up<table>(word)    the table's entry for each byte
//   set_codes(col, word)    takes the codes of four columns, a byte each
//   set_scale(group, float), set_minimum(group, float)
#pragma once

#include "kernels/formats/block_panels.h"

// Unrolled, a decoder's codes and scales can stay in registers.
#if defined(__CUDA_ARCH__)
#define MOEKERN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define MOEKERN_UNROLL // nvcc's host pass takes neither pragma.
#else
#define MOEKERN_UNROLL _Pragma("GCC unroll 16")
#endif

#ifdef __CUDACC__
#define MOEKERN_DECODER __device__ __forceinline__
#else
#define MOEKERN_DECODER
#endif

namespace moekern {

using CodeTable = std::array<uint8_t, 16>;

// Some bits of each byte of a word.
template <class Word> constexpr Word bits_of_bytes(Word word, int first, int count) {
  return word >> first & ((1U << count) - 1) * 0x01010101U;
}

template <class Word> constexpr Word byte_of(Word word, int index) {
  return word >> 8 * index & 0xFFU;
}

constexpr LayoutRow row_for(const char *name, const IntegerBlocks &blocks) {
  return {.name = name, .scale_cols = blocks.group, .blocks = blocks};
}

namespace layouts {
constexpr Layout kInt8 = kFirstOfBlocks;
} // namespace layouts

// Its scales are apart, so `block` also supplies given_scale(), and sign_bits(), which are those
// that make the matrix's bytes unsigned.
template <> struct LayoutTraits<layouts::kInt8> {
  static constexpr LayoutRow kRow =
      row_for("int8", {.cols = 32, .bytes = 32, .largest = 255, .zero = 128});

  template <class Block> MOEKERN_DECODER static void decode(Block &block) {
    block.set_scale(0, block.given_scale());
    MOEKERN_UNROLL
    for (int col = 0; col < 32; col += 16) {
      const auto words = block.codes(col);
      MOEKERN_UNROLL
      for (int i = 0; i < 4; ++i) {
        block.set_codes(col + 4 * i, words[i] ^ block.sign_bits());
      }
    }
  }
};

template <> struct EncodingTraits<MOEKERN_ENCODING_INT8> {
  static constexpr EncodingRow kRow{.name = "INT8",
                                    .layout = layouts::kInt8,
                                    .values = {kI8, DType::u8},
                                    .scales = kFloatTypes,
                                    .inputs = {32, 32},
                                    .group = kScaleBlock,
                                    .any_group = true,
                                    .optional_layout = layouts::kPanels8};
};

} // namespace moekern
