// The layout of packed four-bit weights, chosen so that a GPU dequantises them in few instructions.
//
// A panel is 16 rows, and runs along K in steps of 64 columns; past the last column its weights are
// finite. A step has 16 bytes for each of 32 lanes: a word for each slice of 16 columns, which is
// that lane's operand of one MMA. Where scales change, a record of them comes before the step.
#pragma once

#include <bit>
#include <cstdint>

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
// row, and its high half for the one 8 further on. The step's scales fill those halves in order,
// and a coarse format has one scale for two steps. Zero points follow in a field with a byte for
// each 32 columns. A narrower one would be slower: four steps would no longer fill whole lines of
// the cache.
constexpr int kFieldBytes = 32;
constexpr int kMostRecordBytes = 3 * kFieldBytes;

// Where a word has the bits of each code.
enum class CodeOrder : uint8_t { int4, fp4 };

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

// What a row has for a slice of 16 columns, on its way into a panel.
struct Slice {
  uint64_t codes; // from the low end
  uint32_t scale; // as the record holds it
  uint32_t zero_point = 0;
};

constexpr uint64_t kEachCode = 0x1111111111111111;

} // namespace moekern::packing
