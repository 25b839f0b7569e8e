// Turns a checkpoint's four-bit weights into the layout of packing.h, on the CPU and the GPU alike.
#pragma once

#include "kernels/formats/packing.h"

namespace moekern::packing {

// One output of one expert, where the checkpoint keeps it. Past its end are zeros, with the last
// group's scale.
class SourceRow {
public:
  // What the packed row has for a slice of 16 columns.
  struct Slice {
    uint64_t codes; // from the low end
    uint32_t scale; // a byte for fp4
    uint32_t zero_point;
  };

  constexpr SourceRow(const PackCall &call, int expert, int row)
      : call_(call), expert_(expert), row_(row) {}

  constexpr Slice slice(int first) const {
    constexpr uint64_t kEachCode = 0x1111111111111111;
    const bool inside = first < call_.packed.cols;
    const int group = (call_.first_col + (inside ? first : call_.packed.cols - 1)) / call_.group;
    if (call_.encoding >= Encoding::int4) {
      const uint32_t zero = zero_point(group);
      return {inside ? codes(first) : zero * kEachCode,
              int4_scale(of_group<uint16_t>(call_.scales, group), call_.packed.format.f16_scales),
              zero};
    }
    const auto given = of_group<uint8_t>(call_.scales, group);
    const Fp4Scale scale =
        call_.encoding == Encoding::mxfp4 ? mxfp4_scale(given) : nvfp4_scale(given);
    const uint64_t signs = scale.negates ? 8 * kEachCode : 0;
    return {inside && !scale.clears ? codes(first) ^ signs : 0, scale.byte, 0};
  }

private:
  template <class T> constexpr const T *at(const Table &table, int row, int col) const {
    return static_cast<const T *>(table.data) + table.index(expert_, row) + col;
  }

  template <class T> constexpr T of_group(const Table &table, int group) const {
    return *(call_.encoding > Encoding::int4 ? at<T>(table, group, row_)
                                             : at<T>(table, row_, group));
  }

  // This row's four bits of a word that eight rows share.
  constexpr uint32_t share_of(uint32_t word) const {
    const int place = call_.encoding == Encoding::awq ? row_ % 8 / 2 + row_ % 2 * 4 : row_ % 8;
    return word >> 4 * place & 15U;
  }

  constexpr uint32_t zero_point(int group) const {
    const Table &table = call_.zero_points;
    if (!table.present()) {
      return kDefaultZeroPoint;
    }
    const uint32_t word =
        *(call_.encoding == Encoding::int4 ? at<uint32_t>(table, row_ / 8, group)
                                           : at<uint32_t>(table, group, row_ / 8));
    return share_of(call_.encoding == Encoding::gptq ? word + 0x11111111U : word);
  }

  constexpr uint64_t codes(int first) const {
    const Table &table = call_.values;
    uint64_t codes = 0;
    if (call_.encoding < Encoding::int4) {
      const auto *bytes = at<uint8_t>(table, row_, first / 2);
      for (int i = 0; i < kSliceCols / 2; ++i) {
        codes |= uint64_t{bytes[i]} << 8 * i;
      }
    } else if (call_.encoding == Encoding::awq) {
      for (int i = 0; i < kSliceCols; ++i) {
        codes |= uint64_t{share_of(*at<uint32_t>(table, first + i, row_ / 8))} << 4 * i;
      }
    } else {
      codes = of_group<uint32_t>(table, first / 8) |
              uint64_t{of_group<uint32_t>(table, first / 8 + 1)} << 32U;
    }
    return codes;
  }

  const PackCall &call_;
  int expert_;
  int row_;
};

// A lane's word of a slice, from the codes of its two rows.
constexpr uint32_t lane_word(bool int4, int lane, uint64_t upper_row, uint64_t lower_row) {
  uint32_t word = 0;
  for (int pair = 0; pair < 4; ++pair) {
    const auto codes =
        static_cast<uint32_t>((pair % 2 == 0 ? upper_row : lower_row) >> 4 * col_of(lane, pair));
    const uint32_t halves = (codes & 0x0FU) | (codes & 0xF0U) << 12U;
    word |= int4 ? place_int4(halves, pair) : place_fp4(halves, pair);
  }
  return word;
}

// Writes one line of a step, and its words of the record, by calls of store(address, word). Lines
// are counted through all the panels of an expert.
template <class Store>
constexpr void pack_line(const PackCall &call, int expert, int line, int step, Store store) {
  const Matrix &packed = call.packed;
  const Format &format = packed.format;
  const int panel = line / kLines;
  const int row = line % kLines;
  char *record = static_cast<char *>(const_cast<void *>(packed.data)) +
                 expert * packed.expert_stride + panel * packed.row_stride +
                 step_offset(format, step);
  const int record_size = has_record(format, step) ? record_bytes(format) : 0;
  char *values = record + record_size + int64_t{row} * kLineBytes;
  record += int64_t{row} * kWordBytes;

  const bool int4 = format.encoding == Encoding::int4;
  uint64_t scales = 0; // the first field's word, then the second's
  uint32_t zero_points = 0;
  for (int slice = 0; slice < kSlices; ++slice) {
    const int first = step * kStepCols + slice * kSliceCols;
    const auto upper = SourceRow(call, expert, panel * kPanelRows + row).slice(first);
    const auto lower = SourceRow(call, expert, panel * kPanelRows + row + kLines).slice(first);
    for (int lane = 0; lane < kLanes / kLines; ++lane) {
      store(values + int64_t{lane * kSlices + slice} * kWordBytes,
            lane_word(int4, lane, upper.codes, lower.codes));
    }
    // Slices that share a scale write the same bits to the same place.
    scales |= uint64_t{upper.scale | lower.scale << 16U}
              << 8 * scale_offset(format, slice, kWordBytes);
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

} // namespace moekern::packing
