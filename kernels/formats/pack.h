// Turns a checkpoint's four-bit weights into the layout of panels.h, on the CPU and the GPU alike.
#pragma once

#include "kernels/formats/packing.h"

namespace moekern::packing {

// A lane's word of a slice, from the codes of its two rows.
constexpr uint32_t lane_word(CodeOrder order, int lane, uint64_t upper_row, uint64_t lower_row) {
  uint32_t word = 0;
  for (int pair = 0; pair < 4; ++pair) {
    const auto codes =
        static_cast<uint32_t>((pair % 2 == 0 ? upper_row : lower_row) >> 4 * col_of(lane, pair));
    const uint32_t halves = (codes & 0x0FU) | (codes & 0xF0U) << 12U;
    word |= order == CodeOrder::int4 ? place_int4(halves, pair) : place_fp4(halves, pair);
  }
  return word;
}

// Writes one line of a step, and its words of the record, by calls of store(address, word). Lines
// are counted through all the panels of an expert.
template <class Source, class Store>
constexpr void pack_line(const PackCall &call, int expert, int line, int step, Store store) {
  const Matrix &packed = call.packed;
  const Format &format = packed.format;
  const int panel = line / kLines;
  const int row = line % kLines;
  char *record = static_cast<char *>(const_cast<void *>(packed.data)) +
                 expert * packed.expert_stride + panel * packed.row_stride +
                 four_bit_offset(format, step);
  const int record_size = has_record(format, step) ? record_bytes(format) : 0;
  char *values = record + record_size + int64_t{row} * kLineBytes;
  record += int64_t{row} * kWordBytes;

  constexpr Layout kLayout = Source::kRow.layout;
  constexpr CodeOrder kOrder = LayoutTraits<kLayout>::kRow.order;
  uint64_t scales = 0; // the first field's word, then the second's
  uint32_t zero_points = 0;
  for (int slice = 0; slice < kSlices; ++slice) {
    const int first = step * kStepCols + slice * kSliceCols;
    const Slice upper = Source::read({call, expert, panel * kPanelRows + row}, first);
    const Slice lower = Source::read({call, expert, panel * kPanelRows + row + kLines}, first);
    for (int lane = 0; lane < kLanes / kLines; ++lane) {
      store(values + int64_t{lane * kSlices + slice} * kWordBytes,
            lane_word(kOrder, lane, upper.codes, lower.codes));
    }
    // Slices that share a scale write the same bits to the same place.
    scales |= uint64_t{upper.scale | lower.scale << 16U}
              << 8 * scale_offset<kLayout>(slice, kWordBytes);
    zero_points |= pair_zero_points(upper.zero_point, lower.zero_point) << 8 * (slice / 2);
  }
  if (record_size == 0) {
    return;
  }
  store(record, static_cast<uint32_t>(scales));
  if (scale_fields(format) == 2) {
    store(record + kFieldBytes, static_cast<uint32_t>(scales >> 32U));
  }
  if (format.zero_points) {
    store(record + record_size - kFieldBytes, zero_points);
  }
}

// Calls `visit` with the traits of a four-bit encoding, which pack_line takes as its Source.
template <int kIndex = 0, class Visit> constexpr void visit_source(Encoding encoding, Visit visit) {
  if constexpr (kIndex < kEncodings) {
    if constexpr (is_four_bit(EncodingTraits<kIndex>::kRow.layout)) {
      if (encoding == Encoding{kIndex}) {
        return visit(EncodingTraits<kIndex>());
      }
    }
    visit_source<kIndex + 1>(encoding, visit);
  }
}

} // namespace moekern::packing
