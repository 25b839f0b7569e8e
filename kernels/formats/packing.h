// The sizes of packed weights, and where their records lie. panels.h describes the layout.
#pragma once

#include "kernels/formats/table.h"

namespace moekern::packing {

// A row has two bytes of each field. The record of lossless weights is as long as one.
constexpr int scale_fields(const Format &format) {
  constexpr uint32_t kNarrow =
      layouts_where([](const LayoutRow &row) { return row.scale_cols == 32 * row.scale_bytes; });
  return is_among(format.layout, kNarrow) || format.coarse ? 1 : 2;
}

constexpr int record_bytes(const Format &format) {
  return is_block_panels(format.layout)
             ? block_record_bytes(format.layout)
             : (scale_fields(format) + (format.zero_points ? 1 : 0)) * kFieldBytes;
}

// Bytes from a row's half of the first field to the scale of a slice.
template <Layout kLayout> constexpr int scale_offset(int slice, int field_bytes = kFieldBytes) {
  constexpr LayoutRow kRow = LayoutTraits<kLayout>::kRow;
  const int byte = slice / (kRow.scale_cols / kSliceCols) * kRow.scale_bytes;
  return byte / 2 * field_bytes + byte % 2;
}

// Of a step, without its record.
constexpr int value_bytes(const Format &format) {
  return format.layout == layouts::kLossless ? kPlanes * kValueBytes : kValueBytes;
}

constexpr bool has_record(const Format &format, int step) {
  return !format.coarse || step % 2 == 0;
}

// Where a step starts in its panel, with its record if it has one. The first is for a caller that
// knows the weights not to be lossless, but not their layout.
constexpr int four_bit_offset(const Format &format, int step) {
  return step * kValueBytes + (format.coarse ? (step + 1) / 2 : step) * record_bytes(format);
}

constexpr int step_offset(const Format &format, int step) {
  return format.layout == layouts::kLossless ? step * kLosslessStepBytes
                                             : four_bit_offset(format, step);
}

constexpr int panel_bytes(const Format &format, int cols) {
  return step_offset(format, ceil_div(cols, kStepCols));
}

// Of its panels. Lossless weights may have an overflow area too.
constexpr int64_t expert_bytes(const Format &format, int rows, int cols) {
  return int64_t{rows / kPanelRows} * panel_bytes(format, cols);
}

// Of one expert, packed or not, if no gaps lie between its rows; else 0.
constexpr int64_t unbroken_bytes(const Matrix &matrix) {
  if (is_packed(matrix.format.layout)) {
    return expert_bytes(matrix.format, matrix.rows, matrix.cols);
  }
  return matrix.row_stride == matrix.cols
             ? int64_t{matrix.rows} * matrix.cols * size_of(matrix.dtype)
             : 0;
}

} // namespace moekern::packing
