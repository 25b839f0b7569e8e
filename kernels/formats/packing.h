// The layout of packed four-bit weights, chosen so that a GPU dequantises them in few instructions.
//
// A panel is 16 rows, and runs along K in steps of 64 columns; past the last column its weights are
// finite. A step has 16 bytes for each of 32 lanes: a word for each slice of 16 columns, which is
// that lane's operand of one MMA. Where scales change, a record of them comes before the step.
#pragma once

#include "kernels/calls.h"

#include <bit>

namespace moekern::packing {

constexpr int kPanelRows = 16;
constexpr int kStepCols = 64;
constexpr int kSliceCols = 16;
constexpr int kSlices = kStepCols / kSliceCols;
constexpr int kLanes = 32;
constexpr int kValueBytes = kPanelRows * kStepCols / 2; // of a step
constexpr int kWordBytes = 4;

// A line is the part of a step that four neighbouring lanes have: all of two rows, 8 apart.
constexpr int kLines = kPanelRows / 2;
constexpr int kLineBytes = kValueBytes / kLines;

constexpr int lines_of(int rows) { return rows / kPanelRows * kLines; }

// A word holds four pairs of neighbouring columns: the even ones of row lane / 4, and the odd ones
// of the row 8 further on. This gives a pair's first column.
constexpr int col_of(int lane, int pair) { return lane % 4 * 2 + pair / 2 * 8; }

// A record is a few fields. A field has a word for each of rows 0 to 7: its low half is for that
// row, and its high half for the one 8 further on. The halves hold:
//   mxfp4  a byte for each 32 columns: see mxfp4_scale.
//   nvfp4  two fields, with a byte for each 16 columns: see nvfp4_scale.
//   int4   a scale for 128 columns if coarse, else two fields with one for 32 each. Then, with zero
//          points, a field with a byte for each 32 columns of the step. A narrower one would be
//          slower: four steps would no longer fill whole lines of the cache.
constexpr int kFieldBytes = 32;
constexpr int kMostRecordBytes = 3 * kFieldBytes;
constexpr uint8_t kDefaultZeroPoint = 8;

constexpr int scale_fields(const Format &format) {
  return format.encoding == Encoding::mxfp4 || format.coarse ? 1 : 2;
}

constexpr int record_bytes(const Format &format) {
  return (scale_fields(format) + (format.zero_points ? 1 : 0)) * kFieldBytes;
}

// Bytes from a row's half of the first field to the scale of a slice.
constexpr int scale_offset(const Format &format, int slice, int field_bytes = kFieldBytes) {
  if (format.encoding == Encoding::mxfp4) {
    return slice / 2;
  }
  return slice / 2 * field_bytes + (format.encoding == Encoding::nvfp4 ? slice % 2 : 0);
}

constexpr bool has_record(const Format &format, int step) {
  return !format.coarse || step % 2 == 0;
}

// Where a step starts in its panel, with its record if it has one.
constexpr int step_offset(const Format &format, int step) {
  return step * kValueBytes + (format.coarse ? (step + 1) / 2 : step) * record_bytes(format);
}

constexpr int panel_bytes(const Format &format, int cols) {
  return step_offset(format, ceil_div(cols, kStepCols));
}

constexpr int64_t expert_bytes(const Format &format, int rows, int cols) {
  return int64_t{rows / kPanelRows} * panel_bytes(format, cols);
}

// Of one expert, packed or not, if no gaps lie between its rows; else 0.
constexpr int64_t unbroken_bytes(const Matrix &matrix) {
  if (is_four_bit(matrix.format.encoding)) {
    return expert_bytes(matrix.format, matrix.rows, matrix.cols);
  }
  return matrix.row_stride == matrix.cols
             ? int64_t{matrix.rows} * matrix.cols * size_of(matrix.dtype)
             : 0;
}

// A pair's codes lie in the low bits of both halves of `codes`. These give its bits of the word.
constexpr uint32_t place_int4(uint32_t codes, int pair) { return codes << 4 * pair; }

// Those of both rows for one group, each where that row's codes lie in a byte.
constexpr uint32_t pair_zero_points(uint32_t upper, uint32_t lower) {
  return upper | place_int4(lower, 1) << 16U;
}

constexpr uint32_t place_fp4(uint32_t codes, int pair) {
  if (pair == 3) { // in the bits that the others leave
    return (codes & 0x00030003U) << 3U | (codes & 0x000C000CU) >> 2U;
  }
  return std::rotl((codes & 0x00070007U) << 6U | (codes & 0x00080008U) << 12U, 3 * pair);
}

constexpr uint32_t int4_codes(uint32_t word, int pair) { return word >> 4 * pair & 0x000F000FU; }

// A pair as bf16 values that are 2^126 times too small.
constexpr uint32_t fp4_as_small_bf16(uint32_t word, int pair) {
  constexpr uint32_t kThreeShifts = 1U << 3U | 1U << 8U | 1U << 14U; // whose bits never meet
  return (pair == 3 ? (word & 0x001B001BU) * kThreeShifts : std::rotr(word, 3 * pair)) &
         0x81C081C0U;
}

// Those times a record's scale, as bf16, are still too small by this power of two. The scale that
// would mend it in one multiplication is out of range, so the sums make up for it.
constexpr int shortfall(Encoding encoding) {
  return encoding == Encoding::mxfp4 ? 32 : encoding == Encoding::nvfp4 ? 7 : 0;
}

// A record's byte, and what it asks of the codes that it scales.
struct Fp4Scale {
  uint8_t byte;
  bool clears;  // they become 0
  bool negates; // their sign flips
};

// The byte is bf16's exponent field. An infinity there gives NaN with cleared codes.
constexpr Fp4Scale mxfp4_scale(uint8_t e8m0) {
  const int field = e8m0 + 126 - shortfall(Encoding::mxfp4);
  return {static_cast<uint8_t>(field < 255 ? field : 255), field >= 255, false};
}

// From 2^34 on a scale would overflow where kernels raise it, as one of MXFP4 does.
constexpr uint16_t int4_scale(uint16_t bits, bool f16) {
  constexpr uint16_t kNan = 0x7FFF; // of either dtype
  const int too_large = f16 ? 0x7C00 : (127 + 34) << 7;
  return (bits & kNan) < too_large ? bits : kNan;
}

// The byte is an unsigned e5m3, always normal, that is 2^7 times the scale as the top of an f16.
// Under three more exponent bits of ones it is 2^119 times the scale as a bf16.
constexpr Fp4Scale nvfp4_scale(uint8_t e4m3) {
  constexpr int kRebias = (15 - 7 + shortfall(Encoding::nvfp4)) * 8;
  const unsigned magnitude = e4m3 & 0x7FU;
  const int shift = magnitude < 8 ? 4 - static_cast<int>(std::bit_width(magnitude)) : 0;
  const int byte =
      magnitude == 0x7F ? 0xFF : static_cast<int>(magnitude << shift) - 8 * shift + kRebias;
  return {static_cast<uint8_t>(byte), magnitude == 0, e4m3 > 0x7F};
}

} // namespace moekern::packing
