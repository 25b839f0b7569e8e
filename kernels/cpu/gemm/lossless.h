// Restores a micropanel of lossless weights, as dequantize.h does for quantised ones.
#pragma once

#include "kernels/cpu/gemm/dequantize.h"
#include "kernels/cpu/vectors.h"

namespace moekern::cpu {

// Isa only keeps the copies of each instruction set apart.
template <class Isa> class LosslessLine {
public:
  // Writes both rows of a line of the step at `start`.
  static void restore(const uint8_t *start, int line, const packing::Overflow &overflow,
                      const std::array<Bf16 *, 2> &rows) {
    if (concerns(load<packing::Words>(start + packing::kSlotsOffset), line)) [[unlikely]] {
      write_mended(start, line, overflow, rows);
    } else {
      write(start, line, rows, [](const Lane &bytes, int /*lane*/) { return bytes; });
    }
  }

private:
  using Vector [[gnu::vector_size(16)]] = uint32_t;
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  static constexpr int kLineLanes = packing::kLanes / packing::kLines;

  // As packing::LaneBytes.
  struct Lane {
    Vector high[2], low[2];
  };

  template <class T> static T load(const void *address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }

  static bool concerns(const packing::Words &slots, int line) {
    if (slots[0] == 0 || slots[0] == packing::kOverflows) {
      return slots[0] != 0 && (slots[1] >> line * kLineLanes) % (1U << kLineLanes) != 0;
    }
    return std::ranges::any_of(slots, [&](uint32_t slot) {
      return slot != 0 && packing::lane_of_slot(slot) / kLineLanes == line;
    });
  }

  // adjust(bytes, lane) gives the lane's bytes with their exceptions.
  template <class Adjust>
  static void write(const uint8_t *start, int line, const std::array<Bf16 *, 2> &rows,
                    Adjust adjust) {
    using namespace packing;
    const uint32_t bases = spread_bases(start[ptrdiff_t{2} * line], start[2 * line + 1]);
    // For each half, the upper and the lower pair of slices 0 and 1, then those of 2 and 3.
    std::array<std::array<Vector, kLineLanes>, 4> pairs;
#pragma GCC unroll 4
    for (int own = 0; own < kLineLanes; ++own) {
      const int lane = line * kLineLanes + own;
      const auto codes = load<Vector>(start + plane_offset(0, lane));
      Lane bytes{{high_bytes(codes, bases, 0), high_bytes(codes, bases, 1)},
                 {load<Vector>(start + plane_offset(1, lane)),
                  load<Vector>(start + plane_offset(2, lane))}};
      bytes = adjust(bytes, lane);
      for (size_t half = 0; half < 2; ++half) {
        const auto low = std::bit_cast<Bytes>(bytes.low[half]);
        const auto high = std::bit_cast<Bytes>(bytes.high[half]);
        pairs[2 * half][own] = std::bit_cast<Vector>(interleave<0>(low, high));
        pairs[2 * half + 1][own] = std::bit_cast<Vector>(interleave<1>(low, high));
      }
    }
#pragma GCC unroll 4
    for (ptrdiff_t part = 0; part < 4; ++part) {
      const std::array<Vector, 4> runs = transposed_quads(pairs[part]);
#pragma GCC unroll 4
      for (ptrdiff_t run = 0; run < 4; ++run) {
        const ptrdiff_t slice = part % 2 * 2 + run / 2;
        std::memcpy(rows[run % 2] + slice * kSliceCols + part / 2 * 8, &runs[run], sizeof(Vector));
      }
    }
  }

  // Out of line, so that other lines keep their words in registers.
  [[gnu::noinline, gnu::flatten]] static void write_mended(const uint8_t *start, int line,
                                                           const packing::Overflow &overflow,
                                                           const std::array<Bf16 *, 2> rows) {
    const auto slots = load<packing::Words>(start + packing::kSlotsOffset);
    write(start, line, rows, [&](const Lane &given, int lane) {
      auto bytes = std::bit_cast<packing::LaneBytes>(given);
      packing::mend(bytes, lane, slots, overflow, load<packing::Words>);
      return std::bit_cast<Lane>(bytes);
    });
  }
};

template <class Isa>
[[gnu::noinline, gnu::flatten]] void restore_lossless(const Source &source, Bf16 *micropanel) {
  using namespace packing;
  constexpr int kLead = kMicropanelDepth / kStepCols * kLosslessStepBytes;
  constexpr int kShare = kLosslessStepBytes / kLines;
  const Matrix &matrix = source.matrix;
  const Overflow overflow =
      overflow_of(source.expert, matrix.rows, matrix.row_stride, matrix.overflow_entries);
  const int depth = source.tile.depth;
  for (ptrdiff_t index = 0; index < 2; ++index) {
    const ptrdiff_t line = source.first_row + index * kPanelMicropanels;
    Bf16 *upper = micropanel + index * kMicropanelDepth;
    const uint8_t *start = source.data;
    for (int done = 0; done < depth; done += kStepCols, start += kLosslessStepBytes) {
      // Between them, a panel's lines fetch all of the step that is a micropanel's depth ahead.
      for (int byte = 0; byte < kShare; byte += kLineBytes) {
        __builtin_prefetch(start + kLead + line * kShare + byte, 0, 2);
      }
      LosslessLine<Isa>::restore(start, static_cast<int>(line), overflow,
                                 {upper + done, upper + done + ptrdiff_t{2} * kMicropanelDepth});
    }
  }
}

} // namespace moekern::cpu
