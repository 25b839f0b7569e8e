// Turns a checkpoint's four-bit weights into the layout of panels.h, on the CPU and the GPU alike.
#pragma once

#include "kernels/formats/mxfp4_raises.h"
#include "kernels/formats/pack_blocks.h"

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

// Likewise of a group that is packed for e4m3, from the codes of one row's two slices.
constexpr uint32_t group_word(CodeOrder order, int lane, uint64_t first, uint64_t second) {
  return expanded_word(order, first >> 16 * lane & 0xFFFFU, second >> 16 * lane & 0xFFFFU);
}

// One step of one row, as its encoding reads it. It is like RaisedStep, but needs no exponent.
template <class Source> class StoredStep {
public:
  static constexpr int row_exponent(const SourceRow & /*source*/) { return 0; }

  constexpr StoredStep(const SourceRow &source, int /*step*/, int /*row_exponent*/)
      : source_(source) {}

  constexpr Slice read(int first) const { return Source::read(source_, first); }

private:
  SourceRow source_;
};

// Packs one line of an expert, along all of K. Lines are counted through all its panels.
template <class Source, Layout kLayout> class LinePacker {
public:
  constexpr LinePacker() = default;
  constexpr LinePacker(const PackCall &call, int expert, int line)
      : expert_(expert), line_(line), upper_exponent_(Step::row_exponent(row(call, 0))),
        lower_exponent_(Step::row_exponent(row(call, 1))) {}

  // Writes its part of a step and of the record, by calls of store(address, word).
  template <class Store> constexpr void write(const PackCall &call, int step, Store store) const {
    const Matrix &packed = call.packed;
    const Format &format = packed.format;
    char *record = static_cast<char *>(const_cast<void *>(packed.data)) +
                   expert_ * packed.expert_stride + line_ / kLines * packed.row_stride +
                   four_bit_offset(format, step);
    const int record_size = has_record(format, step) ? record_bytes(format) : 0;
    char *values = record + record_size + int64_t{line_ % kLines} * kLineBytes;
    record += int64_t{line_ % kLines} * kWordBytes;

    const Step upper_step(row(call, 0), step, upper_exponent_);
    const Step lower_step(row(call, 1), step, lower_exponent_);
    uint64_t scales = 0; // the first field's word, then the second's
    uint32_t zero_points = 0;
    const auto read = [&](int slice) {
      const Slice upper = upper_step.read(step * kStepCols + slice * kSliceCols);
      const Slice lower = lower_step.read(step * kStepCols + slice * kSliceCols);
      // Slices that share a scale write the same bits to the same place.
      scales |= uint64_t{upper.scale | lower.scale << 16U}
                << 8 * scale_offset<kLayout>(slice, kWordBytes);
      zero_points |= pair_zero_points(upper.zero_point, lower.zero_point) << 8 * (slice / 2);
      return Codes{upper.codes, lower.codes};
    };
    for (int group = 0; group < kStepGroups; ++group) {
      const Codes first = read(2 * group);
      write_group(first, read(2 * group + 1), values + int64_t{group} * 2 * kWordBytes, store);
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

private:
  using Step =
      std::conditional_t<kLayout == layouts::kMxfp4ForE4m3, RaisedStep, StoredStep<Source>>;

  struct Codes { // of a slice
    uint64_t upper, lower;
  };

  constexpr SourceRow row(const PackCall &call, int half) const {
    return {call, expert_, line_ / kLines * kPanelRows + line_ % kLines + half * kLines};
  }

  // The two words that each lane has for 32 columns.
  template <class Store>
  static constexpr void write_group(Codes first, Codes second, char *words, Store store) {
    constexpr CodeOrder kOrder = LayoutTraits<kLayout>::kRow.order;
    for (int lane = 0; lane < kLanes / kLines; ++lane) {
      char *own = words + int64_t{lane} * kSlices * kWordBytes;
      if constexpr (is_expanded(kLayout)) {
        store(own, group_word(kOrder, lane, first.upper, second.upper));
        store(own + kWordBytes, group_word(kOrder, lane, first.lower, second.lower));
      } else {
        store(own, lane_word(kOrder, lane, first.upper, first.lower));
        store(own + kWordBytes, lane_word(kOrder, lane, second.upper, second.lower));
      }
    }
  }

  int expert_ = 0;
  int line_ = 0;
  int upper_exponent_ = 0;
  int lower_exponent_ = 0;
};

// Calls `visit` with the packer that a matrix needs, unless it is lossless.
template <int kIndex = 0, class Visit>
[[gnu::always_inline]] constexpr void visit_packer(const PackCall &call, Visit visit) {
  if constexpr (kIndex < kEncodings) {
    using Source = EncodingTraits<kIndex>;
    constexpr Layout kLayout = Source::kRow.packed_layout();
    constexpr Layout kForE4m3 = Source::kRow.layout_for_e4m3;
    if constexpr (is_expanded(kForE4m3)) {
      if (call.encoding == Encoding{kIndex} && call.packed.format.layout == kForE4m3) {
        return visit(LinePacker<Source, kForE4m3>());
      }
    }
    if constexpr (is_four_bit(kLayout)) {
      if (call.encoding == Encoding{kIndex}) {
        return visit(LinePacker<Source, kLayout>());
      }
    }
    visit_packer<kIndex + 1>(call, visit);
  } else if (const Layout layout = call.packed.format.layout; layout <= layouts::kPanels5) {
    layout == layouts::kPanels4 ? visit(BlockPacker<layouts::kPanels4>())
                                : visit(BlockPacker<layouts::kPanels5>());
  } else {
    layout == layouts::kPanels6 ? visit(BlockPacker<layouts::kPanels6>())
                                : visit(BlockPacker<layouts::kPanels8>());
  }
}

} // namespace moekern::packing
