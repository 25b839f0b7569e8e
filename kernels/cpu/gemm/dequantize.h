// Works out a micropanel of quantised weights as 16-bit values, which then go the way of
// plain ones and so give the same bits. Rows of the result are kMicropanelDepth apart.
//
// Beyond what tile.h lists, an instruction set supplies:
//   store(values, step)    rounds a Step, in order, to 16 bits. NaNs must be those of narrow<float>
//   widen_e4m3(step, part) as load(), with no gain
//   arrange(palette)       reorders its bytes as look_up() wants them
//   look_up<Fp4>(line, palette_of, rows)
//                          writes both rows of a packed line, by palette_of(row, slice)
#pragma once

#include "kernels/cpu/gemm/tile.h"
#include "kernels/formats/packing.h"

#include <array>
#include <cmath>
#include <cstring>

namespace moekern::cpu {

constexpr int kCodes = 16;
static_assert(kCodes == kStep && packing::kSliceCols == kStep);

// The weight of each code, under one scale.
template <class T> using Palette = std::array<T, kCodes>;
template <class Isa> using Step = std::array<typename Isa::Vector, kStep / Isa::kLanes>;

// A packed word of fp4, with its codes where int4 has them. Word may be a vector.
template <class Word> static Word fp4_as_int4(Word word) {
  const Word swapped = word << 16U | word >> 16U; // two of the signs lie in the other half
  return (word >> 6U & 0x00070007U) | (word >> 12U & 0x00080008U) | (word >> 5U & 0x00700070U) |
         (swapped << 5U & 0x00800080U) | (word >> 4U & 0x07000700U) |
         (swapped << 6U & 0x08000800U) | (word << 9U & 0x30003000U) | (word << 14U & 0xC000C000U);
}

template <class Isa, class T>
Palette<T> make_palette(const Levels &levels, float zero_point, float scale) {
  Step<Isa> weights;
  for (size_t part = 0; part < weights.size(); ++part) {
    weights[part] = (Isa::load(levels.data(), part) - zero_point) * narrow<float>(scale);
  }
  Palette<T> palette;
  Isa::store(weights, palette.data());
  Isa::arrange(palette.data());
  return palette;
}

// A micropanel of weights that are not plain, where the matrix has it.
struct Source {
  const uint8_t *data;   // its first row, or if packed its first step, which has a record
  ptrdiff_t stride;      // between its rows, in bytes
  int first_row;         // if packed, it has this row of the panel and those 4, 8 and 12 further on
  int64_t first_scale;   // MXFP8: the index of its first row's first scale
  int64_t scale_stride;  // MXFP8: between its rows
  int channel;           // where it starts in its rows
  const uint8_t *expert; // where its matrix starts
  const Matrix &matrix;
  const Tile &tile; // gives its depth and the matrix's scales
};

// That of the task's `column`. If packed, that is among the first four of a panel, and its rows are
// four `apart`. `tile` is set for the micropanel that starts at `channel`.
static inline Source source_at(const Matrix &matrix, const Task &task, int column, int apart,
                               int channel, const Tile &tile) {
  using namespace packing;
  const int row = task.first_column + column;
  const auto *expert =
      static_cast<const uint8_t *>(matrix.data) + task.expert * matrix.expert_stride;
  const ptrdiff_t offset =
      is_packed(matrix.format.layout)
          ? row / kPanelRows * matrix.row_stride + step_offset(matrix.format, channel / kStepCols)
          : row * matrix.row_stride;
  return {expert + offset,
          apart * matrix.row_stride,
          row % kPanelRows,
          matrix.scales.index(task.expert, row),
          apart * matrix.scales.row_stride,
          channel,
          expert,
          matrix,
          tile};
}

// It may write up to the end of the last step.
template <class T> using Dequantize = void (*)(const Source &source, T *micropanel);

// For both lines of each step, calls read(record) if the step has one, and then look_up(line,
// rows). `record` is the line's word of the first field.
template <class T, class Read, class LookUp>
static void for_each_line(const Source &source, const Format format, T *micropanel, Read read,
                          LookUp look_up) {
  using namespace packing;
  const int depth = source.tile.depth;
  const int lead = step_offset(format, kMicropanelDepth / kStepCols);
  for (ptrdiff_t index = 0; index < 2; ++index) {
    const ptrdiff_t row = source.first_row + index * kPanelMicropanels;
    T *upper = micropanel + index * kMicropanelDepth;
    const uint8_t *start = source.data;
    for (int step = 0; step * kStepCols < depth; ++step, upper += kStepCols) {
      // Between them, a panel's lines fetch all of the step that is a micropanel's depth ahead.
      __builtin_prefetch(start + lead + row * kLineBytes, 0, 2);
      if (has_record(format, step)) {
        __builtin_prefetch(start + lead + kValueBytes + row * record_bytes(format) / kLines, 0, 2);
        read(start + row * kWordBytes);
        start += record_bytes(format);
      }
      look_up(start + row * kLineBytes, std::array{upper, upper + ptrdiff_t{2} * kMicropanelDepth});
      start += kValueBytes;
    }
  }
}

template <Layout kLayout>
constexpr bool kInFp4Order = LayoutTraits<kLayout>::kRow.order == packing::CodeOrder::fp4;

// Scales of one byte have so few values that their palettes are made once.
template <class Isa, Layout kLayout, class T>
void dequantize_by_byte(const Source &source, T *micropanel) {
  using Traits = LayoutTraits<kLayout>;
  alignas(64) static const auto palettes = [] {
    std::array<Palette<T>, 256> all;
    for (int byte = 0; byte < 256; ++byte) {
      all[byte] = make_palette<Isa, T>(Traits::kLevels, 0, Traits::scale(byte));
    }
    return all;
  }();
  const uint8_t *scales = nullptr;
  const auto palette_of = [&](int half, int slice) {
    return palettes[scales[packing::scale_offset<kLayout>(slice) + 2 * half]].data();
  };
  for_each_line(
      source, {kLayout}, micropanel, [&](const uint8_t *record) { scales = record; },
      [&](auto line, auto rows) {
        Isa::template look_up<kInFp4Order<kLayout>>(line, palette_of, rows);
      });
}

struct Int4Group {
  float scale;
  int zero_point;
};

// `record` is a line's word of the first field.
static inline Int4Group read_int4_group(const Format &format, const uint8_t *record, int half,
                                        int field) {
  using namespace packing;
  uint16_t bits = 0;
  std::memcpy(&bits, &record[field * kFieldBytes + 2 * half], sizeof bits);
  const uint32_t zero_point =
      format.zero_points
          ? int4_codes(record[scale_fields(format) * kFieldBytes + 2 * half + field], half)
          : LayoutTraits<layouts::kInt4>::kZeroPoint;
  return {format.f16_scales ? widen(F16{bits}) : widen(Bf16{bits}), static_cast<int>(zero_point)};
}

template <class Isa, Layout kLayout, class T>
void dequantize_by_group(const Source &source, T *micropanel) {
  using Traits = LayoutTraits<kLayout>;
  static_assert(Traits::kRow.scale_cols == 32);
  const Format format = source.matrix.format;
  alignas(64) std::array<std::array<Palette<T>, 2>, 2> palettes{}; // by row, and by 32 columns
  const auto read_palette = [&](const uint8_t *record, int half, int field) {
    const auto [scale, zero_point] = read_int4_group(format, record, half, field);
    return make_palette<Isa, T>(Traits::kLevels, static_cast<float>(zero_point), scale);
  };
  const auto read = [&](const uint8_t *record) {
    for (int half = 0; half < 2; ++half) {
      palettes[half][0] = read_palette(record, half, 0);
      palettes[half][1] = format.coarse ? palettes[half][0] : read_palette(record, half, 1);
    }
  };
  const auto palette_of = [&](int half, int slice) { return palettes[half][slice / 2].data(); };
  for_each_line(source, format, micropanel, read, [&](auto line, auto rows) {
    Isa::template look_up<kInFp4Order<kLayout>>(line, palette_of, rows);
  });
}

template <class Isa, Layout kLayout, class T>
void dequantize_rows(const Source source, T *micropanel) {
  const Tile tile = source.tile;
  for (int done = 0; done < tile.depth; done += kStep) {
    const int channel = source.channel + done;
    for (ptrdiff_t n = 0; n < kMicropanelRows; ++n) {
      constexpr int kGroup = LayoutTraits<kLayout>::kRow.scale_cols;
      float scale = 0;
      if constexpr (kGroup != 0) {
        const int64_t index = source.first_scale + n * source.scale_stride + channel / kGroup;
        scale = narrow<float>(widen(static_cast<const E8m0 *>(source.matrix.scales.data)[index]));
      } else {
        scale = narrow<float>(tile.weight_scales[(tile.first_channel + done) / kScaleBlock]);
      }
      const uint8_t *row = source.data + n * source.stride;
      __builtin_prefetch(row + channel + kMicropanelDepth, 0, 2);
      Step<Isa> weights;
      for (size_t part = 0; part < weights.size(); ++part) {
        weights[part] = LayoutTraits<kLayout>::template widen<Isa>(row, channel, part) * scale;
      }
      Isa::store(weights, micropanel + n * kMicropanelDepth + done);
    }
  }
}

template <class Isa, Layout kLayout, class T>
[[gnu::noinline, gnu::flatten]] void dequantize(const Source &source, T *micropanel) {
  if constexpr (!is_packed(kLayout)) {
    dequantize_rows<Isa, kLayout>(source, micropanel);
  } else if constexpr (LayoutTraits<kLayout>::kRow.scale_bytes == 1) {
    dequantize_by_byte<Isa, kLayout>(source, micropanel);
  } else {
    dequantize_by_group<Isa, kLayout>(source, micropanel);
  }
}

} // namespace moekern::cpu
