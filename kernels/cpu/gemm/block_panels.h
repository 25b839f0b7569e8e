// Works out a micropanel of packed int8 or GGUF weights, as dequantize.h does for others.
#pragma once

#include "kernels/cpu/gemm/dequantize.h"

namespace moekern::cpu {

// One step of row 0 or 1 of a line.
template <class Isa, Layout kLayout, class T>
void dequantize_panel_step(const uint8_t *record, int line, int row, T *weights) {
  using namespace packing;
  constexpr BlockPanels kPanels = block_panels(kLayout);
  constexpr int kLineLanes = kLanes / kLines;
  const auto word = [&](int offset, int index) {
    uint32_t value = 0;
    std::memcpy(&value, record + offset + ptrdiff_t{index} * kWordBytes, sizeof value);
    return value;
  };
  const auto stored = [&](int index) {
    return word(0, line * kPanels.halves() + index) >> 16 * row;
  };
  const auto half = [&](int index) {
    return widen(
        static_cast<Bf16>(stored(index) | (kPanels.has_nibbles() ? 0 : BlockPanels::kSpareBits)));
  };
  const auto nibble = [&](int index) {
    return kPanels.has_nibbles()
               ? word(kPanels.nibbles_offset(), line) >> (16 * row + 4 * index) & 15U
               : (stored(index) & BlockPanels::kSpareBits) >> BlockPanels::kSpareShift;
  };
  for (int slice = 0; slice < kSlices; ++slice) {
    std::array<float, kSliceCols> codes{};
    for (int lane = 0; lane < kLineLanes; ++lane) {
      const int index = line * kLineLanes + lane;
      const uint32_t plane =
          word(kPanels.plane_offset(), index * kPanels.plane_words() + kPanels.plane_word(slice));
      const uint32_t bytes =
          BlockPanels::join(row, word(kPanels.record_bytes(), index * kSlices + slice),
                            std::rotr(plane, kPanels.plane_turn(slice))) &
          kPanels.code_mask(row);
      for (int byte = 0; byte < 4; ++byte) {
        codes[col_of(lane, byte % 2 * 2) + byte / 2] =
            static_cast<float>(byte_of(bytes, byte) >> kPanels.code_shift(row));
      }
    }
    const int group = slice * kSliceCols / kPanels.group();
    const int second = kPanels.has_rests() ? kPanels.groups() + group : group;
    const auto zero = static_cast<float>(kPanels.zero(nibble(second)));
    const float scale =
        narrow<float>(half(group) * (kPanels.factor(nibble(group)) / kPanels.raise()));
    const float rest = kPanels.has_rests() ? half(second) : 0.0F;
    Step<Isa> values;
    for (size_t part = 0; part < values.size(); ++part) {
      values[part] = (Isa::load(codes.data(), part) - zero) * scale + rest;
    }
    Isa::store(values, weights + ptrdiff_t{slice} * kSliceCols);
  }
}

template <class Isa, Layout kLayout, class T>
[[gnu::noinline, gnu::flatten]] void dequantize_block_panels(const Source &source, T *micropanel) {
  using namespace packing;
  for (int step = 0; step * kStepCols < source.tile.depth; ++step) {
    for (int n = 0; n < kMicropanelRows; ++n) {
      dequantize_panel_step<Isa, kLayout>(
          source.data + step_offset({kLayout}, step), source.first_row + n % 2 * kPanelMicropanels,
          n / 2, micropanel + ptrdiff_t{n} * kMicropanelDepth + ptrdiff_t{step} * kStepCols);
    }
  }
}

} // namespace moekern::cpu
