// Works out a panel of four-bit or e4m3 weights as 16-bit values, which then go the way of plain
// ones and so give the same bits. Rows of the result are kPanelDepth apart.
//
// Beyond what tile.h lists, an instruction set supplies:
//   store(values, step)    rounds a Step, in order, to 16 bits. NaNs must be those of narrow<float>
//   look_up<Fp4>(line, palette_of, rows)
//                          gives both rows of a packed line, where palette_of(half, slice) holds
//                          the weight of each code
#pragma once

#include "kernels/cpu/tile.h"
#include "kernels/packing.h"

#include <array>
#include <cmath>
#include <cstring>

namespace moekern::cpu {

constexpr int kCodes = 16;
static_assert(kCodes == kStep && packing::kSliceCols == kStep);

template <class T> using Palette = std::array<T, kCodes>;
template <class Isa> using Step = std::array<typename Isa::Vector, kStep / Isa::kLanes>;

// A packed word of fp4, with its codes where int4 has them. Word may be a vector.
template <class Word> static Word fp4_as_int4(Word word) {
  const Word swapped = word << 16U | word >> 16U; // two of the signs lie in the other half
  return (word >> 6U & 0x00070007U) | (word >> 12U & 0x00080008U) | (word >> 5U & 0x00700070U) |
         (swapped << 5U & 0x00800080U) | (word >> 4U & 0x07000700U) |
         (swapped << 6U & 0x08000800U) | (word << 9U & 0x30003000U) | (word << 14U & 0xC000C000U);
}

// What a record's byte stands for.
static inline float fp4_scale(Encoding encoding, int byte) {
  const int shortfall = packing::shortfall(encoding);
  if (byte == 255) {
    return kNan;
  }
  return encoding == Encoding::mxfp4
             ? std::ldexp(1.0F, byte - 127 - 126 + shortfall)
             : std::ldexp(static_cast<float>(8 + byte % 8), byte / 8 - 15 - 3 - shortfall);
}

// By a record's byte.
template <class T> static std::array<Palette<T>, 256> fp4_palettes(Encoding encoding) {
  constexpr std::array<float, kCodes / 2> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::array<Palette<T>, 256> palettes;
  for (int byte = 0; byte < 256; ++byte) {
    for (int code = 0; code < kCodes; ++code) {
      const float magnitude = kMagnitudes[code % 8] * fp4_scale(encoding, byte);
      palettes[byte][code] = narrow<T>(code < 8 ? magnitude : -magnitude);
    }
  }
  return palettes;
}

template <class Isa, class T> Palette<T> int4_palette(float scale, float zero_point) {
  constexpr std::array<float, kCodes> kCounting{0, 1, 2,  3,  4,  5,  6,  7,
                                                8, 9, 10, 11, 12, 13, 14, 15};
  Step<Isa> weights;
  for (size_t part = 0; part < weights.size(); ++part) {
    weights[part] = (Isa::load(kCounting.data(), part) - zero_point) * scale;
  }
  Palette<T> palette;
  Isa::store(weights, palette.data());
  return palette;
}

// The rows `first_row`, and 4, 8 and 12 further on, of a stretch of a strip: two of its lines.
struct PackedPanel {
  const uint8_t *steps; // the first has a record
  Format format;
  int first_row;
  int depth;
};

// Calls expand(record, line, rows) for both lines of each step. `record` is the line's word of the
// first field, or null.
template <class T, class Expand>
static void for_each_line(const PackedPanel &packed, T *panel, const Expand &expand) {
  using namespace packing;
  const Format &format = packed.format;
  const int lead = step_offset(format, kPanelDepth / kStepCols);
  for (ptrdiff_t index = 0; index < 2; ++index) {
    const ptrdiff_t row = packed.first_row + index * kStripPanels;
    T *upper = panel + index * kPanelDepth;
    const uint8_t *start = packed.steps;
    for (int step = 0; step * kStepCols < packed.depth; ++step, upper += kStepCols) {
      const uint8_t *record = has_record(format, step) ? start + row * kWordBytes : nullptr;
      __builtin_prefetch(start + lead + row * (kLineBytes + kMostRecordBytes / kLines), 0, 2);
      start += record != nullptr ? record_bytes(format) : 0;
      expand(record, start + row * kLineBytes,
             std::array<T *, 2>{upper, upper + ptrdiff_t{2} * kPanelDepth});
      start += kValueBytes;
    }
  }
}

template <class Isa, Encoding kEncoding, class T>
[[gnu::noinline, gnu::flatten]] void expand_fp4(PackedPanel packed, T *panel) {
  alignas(64) static const auto palettes = fp4_palettes<T>(kEncoding);
  packed.format = {kEncoding};
  for_each_line(packed, panel, [&](const uint8_t *record, const uint8_t *line, const auto &rows) {
    const auto palette_of = [&](int half, int slice) -> const Palette<T> & {
      return palettes[record[packing::scale_offset(packed.format, slice) + 2 * half]];
    };
    Isa::template look_up<true>(line, palette_of, rows);
  });
}

template <class Isa, class T>
[[gnu::noinline, gnu::flatten]] void expand_int4(PackedPanel packed, T *panel) {
  using namespace packing;
  const Format &format = packed.format;
  const int fields = scale_fields(format);
  std::array<std::array<Palette<T>, 2>, 2> palettes{}; // by half, and by 32 columns
  const auto read_palette = [&](const uint8_t *record, int half, int field) {
    uint16_t bits = 0;
    std::memcpy(&bits, &record[field * kFieldBytes + 2 * half], sizeof bits);
    const float scale = format.f16_scales ? widen(F16{bits}) : widen(Bf16{bits});
    const uint8_t zero_point =
        format.zero_points ? record[fields * kFieldBytes + 2 * half + field] : kDefaultZeroPoint;
    return int4_palette<Isa, T>(narrow<float>(scale), zero_point);
  };
  for_each_line(packed, panel, [&](const uint8_t *record, const uint8_t *line, const auto &rows) {
    for (int half = 0; half < 2 && record != nullptr; ++half) {
      palettes[half][0] = read_palette(record, half, 0);
      palettes[half][1] = format.coarse ? palettes[half][0] : read_palette(record, half, 1);
    }
    const auto palette_of = [&](int half, int slice) -> const Palette<T> & {
      return palettes[half][slice / 2];
    };
    Isa::template look_up<false>(line, palette_of, rows);
  });
}

// It may write up to the end of the last step.
template <class Isa, class T> void expand_packed(const PackedPanel &packed, T *panel) {
  if (packed.format.encoding == Encoding::mxfp4) {
    expand_fp4<Isa, Encoding::mxfp4>(packed, panel);
  } else if (packed.format.encoding == Encoding::nvfp4) {
    expand_fp4<Isa, Encoding::nvfp4>(packed, panel);
  } else {
    expand_int4<Isa>(packed, panel);
  }
}

// Takes the depth, the scales and the first channel from `tile`.
template <class Isa, class T>
[[gnu::noinline, gnu::flatten]] void expand_e4m3(StoredPanel<E4m3> stored, Tile tile, T *panel) {
  for (int channel = 0; channel < tile.depth; channel += kStep) {
    const float scale =
        narrow<float>(tile.weight_scales[(tile.first_channel + channel) / kScaleBlock]);
    for (ptrdiff_t n = 0; n < kPanelRows; ++n) {
      __builtin_prefetch(stored.row(n) + kPanelDepth, 0, 2);
      Step<Isa> weights;
      for (size_t part = 0; part < weights.size(); ++part) {
        weights[part] = Isa::load(stored.row(n), part) * (1.0F / Isa::kE4m3Gain) * scale;
      }
      Isa::store(weights, panel + n * kPanelDepth + channel);
    }
    stored.advance();
  }
}

} // namespace moekern::cpu
