// Works out a micropanel of four-bit or e4m3 weights as 16-bit values, which then go the way of
// plain ones and so give the same bits. Rows of the result are kMicropanelDepth apart.
//
// Beyond what tile.h lists, an instruction set supplies:
//   store(values, step)    rounds a Step, in order, to 16 bits. NaNs must be those of narrow<float>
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

using Levels = std::array<float, kCodes>;
constexpr Levels kInt4Levels{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr Levels kFp4Levels{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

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

// By a record's byte.
template <class Isa, class T> std::array<Palette<T>, 256> fp4_palettes(Encoding encoding) {
  std::array<Palette<T>, 256> palettes;
  for (int byte = 0; byte < 256; ++byte) {
    palettes[byte] = make_palette<Isa, T>(kFp4Levels, 0, fp4_scale(encoding, byte));
  }
  return palettes;
}

// The rows `first_row`, and 4, 8 and 12 further on, of a stretch of a panel: two of its lines.
struct PackedMicropanel {
  const uint8_t *steps; // the first has a record
  Format format;
  int first_row;
  int depth;
};

// For both lines of each step, calls read(record) if the step has one, and then dequantise(line,
// rows). `record` is the line's word of the first field.
template <class T, class Read, class Dequantize>
static void for_each_line(const PackedMicropanel &packed, T *micropanel, Read read,
                          Dequantize dequantize) {
  using namespace packing;
  const Format &format = packed.format;
  const int lead = step_offset(format, kMicropanelDepth / kStepCols);
  for (ptrdiff_t index = 0; index < 2; ++index) {
    const ptrdiff_t row = packed.first_row + index * kPanelMicropanels;
    T *upper = micropanel + index * kMicropanelDepth;
    const uint8_t *start = packed.steps;
    for (int step = 0; step * kStepCols < packed.depth; ++step, upper += kStepCols) {
      // Between them, a panel's lines fetch all of the step that is a micropanel's depth ahead.
      __builtin_prefetch(start + lead + row * kLineBytes, 0, 2);
      if (has_record(format, step)) {
        __builtin_prefetch(start + lead + kValueBytes + row * record_bytes(format) / kLines, 0, 2);
        read(start + row * kWordBytes);
        start += record_bytes(format);
      }
      dequantize(start + row * kLineBytes,
                 std::array{upper, upper + ptrdiff_t{2} * kMicropanelDepth});
      start += kValueBytes;
    }
  }
}

template <class Isa, Encoding kEncoding, class T>
[[gnu::noinline, gnu::flatten]] void dequantize_fp4(PackedMicropanel packed, T *micropanel) {
  alignas(64) static const auto palettes = fp4_palettes<Isa, T>(kEncoding);
  packed.format = {kEncoding};
  const uint8_t *scales = nullptr;
  const auto palette_of = [&](int half, int slice) {
    return palettes[scales[packing::scale_offset(packed.format, slice) + 2 * half]].data();
  };
  for_each_line(
      packed, micropanel, [&](const uint8_t *record) { scales = record; },
      [&](auto line, auto rows) { Isa::template look_up<true>(line, palette_of, rows); });
}

template <class Isa, class T>
[[gnu::noinline, gnu::flatten]] void dequantize_int4(PackedMicropanel packed, T *micropanel) {
  using namespace packing;
  const Format &format = packed.format;
  const int fields = scale_fields(format);
  alignas(64) std::array<std::array<Palette<T>, 2>, 2> palettes{}; // by row, and by 32 columns
  const auto read_palette = [&](const uint8_t *record, int half, int field) {
    uint16_t bits = 0;
    std::memcpy(&bits, &record[field * kFieldBytes + 2 * half], sizeof bits);
    const float scale = format.f16_scales ? widen(F16{bits}) : widen(Bf16{bits});
    const uint8_t zero_point =
        format.zero_points ? int4_codes(record[fields * kFieldBytes + 2 * half + field], half)
                           : kDefaultZeroPoint;
    return make_palette<Isa, T>(kInt4Levels, zero_point, scale);
  };
  const auto read = [&](const uint8_t *record) {
    for (int half = 0; half < 2; ++half) {
      palettes[half][0] = read_palette(record, half, 0);
      palettes[half][1] = format.coarse ? palettes[half][0] : read_palette(record, half, 1);
    }
  };
  const auto palette_of = [&](int half, int slice) { return palettes[half][slice / 2].data(); };
  for_each_line(packed, micropanel, read, [&](auto line, auto rows) {
    Isa::template look_up<false>(line, palette_of, rows);
  });
}

// It may write up to the end of the last step.
template <class Isa, class T>
void dequantize_packed(const PackedMicropanel &packed, T *micropanel) {
  if (packed.format.encoding == Encoding::mxfp4) {
    dequantize_fp4<Isa, Encoding::mxfp4>(packed, micropanel);
  } else if (packed.format.encoding == Encoding::nvfp4) {
    dequantize_fp4<Isa, Encoding::nvfp4>(packed, micropanel);
  } else {
    dequantize_int4<Isa>(packed, micropanel);
  }
}

// Takes the depth, the scales and the first channel from `tile`.
template <class Isa, class T>
[[gnu::noinline, gnu::flatten]] void dequantize_e4m3(StoredMicropanel<E4m3> stored, Tile tile,
                                                     T *micropanel) {
  for (int channel = 0; channel < tile.depth; channel += kStep) {
    const float scale =
        narrow<float>(tile.weight_scales[(tile.first_channel + channel) / kScaleBlock]);
    for (ptrdiff_t n = 0; n < kMicropanelRows; ++n) {
      __builtin_prefetch(stored.row(n) + kMicropanelDepth, 0, 2);
      Step<Isa> weights;
      for (size_t part = 0; part < weights.size(); ++part) {
        weights[part] = Isa::load(stored.row(n), part) * (1.0F / Isa::kE4m3Gain) * scale;
      }
      Isa::store(weights, micropanel + n * kMicropanelDepth + channel);
    }
    stored.advance();
  }
}

} // namespace moekern::cpu
