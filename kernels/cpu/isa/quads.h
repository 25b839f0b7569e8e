// An instruction set of vectors of four floats, which the compiler maps to what it has.
#pragma once

#include "kernels/cpu/gemm/table.h"

namespace moekern::cpu {

constexpr auto kE4m3Values = [] {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) {
    values[code] = widen(static_cast<E4m3>(code));
  }
  return values;
}();

// `Isa` derives from it, and may replace its functions.
template <class Isa> struct Quads {
  using Vector = Quad;
  using Words [[gnu::vector_size(16)]] = uint32_t;
  using Integers [[gnu::vector_size(16)]] = int32_t;
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  static constexpr int kLanes = 4;
  static constexpr float kE4m3Gain = 1.0F;

  static Vector load(const float *step, int part) {
    Vector values;
    std::memcpy(&values, step + ptrdiff_t{part} * kLanes, sizeof values);
    return values;
  }

  // Of each eight elements, those in the low halves of 32-bit words, then those in the high ones.
  static Words top_halves(const void *step, int part) {
    Words pairs;
    std::memcpy(&pairs, static_cast<const char *>(step) + part / 2 * sizeof pairs, sizeof pairs);
    return part % 2 == 0 ? pairs << 16U : pairs & 0xFFFF0000U;
  }

  static Vector load(const Bf16 *step, int part) {
    return std::bit_cast<Vector>(top_halves(step, part));
  }

  static Vector load(const F16 *step, int part) {
    return widen_f16<Vector>(top_halves(step, part));
  }

  static Vector load(const E4m3 *step, int part) {
    const auto value = [&](int lane) {
      return kE4m3Values[static_cast<size_t>(step[part * kLanes + lane])];
    };
    return Vector{value(0), value(1), value(2), value(3)};
  }

  static Vector widen_e4m3(const uint8_t *step, int part) {
    return load(reinterpret_cast<const E4m3 *>(step), part);
  }

  template <class T> static void store(const std::array<Vector, kStep / kLanes> &values, T *step) {
    narrow_all(std::bit_cast<std::array<float, kStep>>(values).data(), kStep, step);
  }

  static void arrange(void * /*palette*/) {}

  template <bool Fp4, class PaletteOf, class T>
  static void look_up(const uint8_t *line, const PaletteOf &palette_of,
                      const std::array<T *, 2> &rows) {
    std::array<Words, packing::kLanes / packing::kLines> lanes;
    std::memcpy(lanes.data(), line, sizeof lanes);
    for (Words &words : lanes) {
      words = Fp4 ? fp4_as_int4(words) : words;
    }
    for (int slice = 0; slice < packing::kSlices; ++slice) {
      const std::array palettes{palette_of(0, slice), palette_of(1, slice)};
      for (int lane = 0; lane < static_cast<int>(lanes.size()); ++lane) {
        for (int pair = 0; pair < 4; ++pair) {
          const uint32_t codes = packing::int4_codes(lanes[lane][slice], pair);
          T *weights = rows[pair % 2] + slice * kStep + packing::col_of(lane, pair);
          weights[0] = palettes[pair % 2][codes & 15U];
          weights[1] = palettes[pair % 2][codes >> 16U];
        }
      }
    }
  }

  static StepBytes select(const StepBytes &table, StepBytes codes) {
    for (uint8_t &code : codes) {
      code = table[code];
    }
    return codes;
  }

  static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

  static Quad add_lanes(const std::array<Vector, kMicropanelRows> &vectors) {
    const auto lane = [&](int index) {
      return Quad{vectors[0][index], vectors[1][index], vectors[2][index], vectors[3][index]};
    };
    return (lane(0) + lane(1)) + (lane(2) + lane(3));
  }

  static std::array<Words, 4> transposed(const uint8_t *rows, ptrdiff_t stride) {
    std::array<Words, 4> words;
    for (size_t row = 0; row < words.size(); ++row, rows += stride) {
      std::memcpy(&words[row], rows, sizeof(Words));
    }
    return transposed_quads(words);
  }

  static Vector widen_low_halves(Words words) { return widen_f16<Vector>(words << 16U); }

  static Words select_each(const CodeTable &table, Words codes) {
    return std::bit_cast<Words>(Isa::select(table, std::bit_cast<StepBytes>(codes)));
  }

  static constexpr int dot_limit(int /*largest*/) { return 255; }
  template <int kLimit> static constexpr bool kSignedCodes = true;
  template <int kLimit> static constexpr int kDotWords = 1;
  static constexpr bool kDotsInRegisters = false;

  // Two products fit in 16 bits, since no input is -128.
  template <int kLimit, int kWords>
  static Integers dot(Integers sums, const Words *codes, const int8_t *inputs) {
    using Shorts [[gnu::vector_size(16)]] = int16_t;
    const auto odd = [](Words bytes) { return std::bit_cast<Shorts>(bytes) >> 8; };
    uint32_t four = 0;
    std::memcpy(&four, inputs, sizeof four);
    const Words values = Words{} + four;
    const auto pairs =
        std::bit_cast<Words>(odd(*codes) * odd(values) + odd(*codes << 8U) * odd(values << 8U));
    return sums + (std::bit_cast<Integers>(pairs) >> 16) +
           (std::bit_cast<Integers>(pairs << 16U) >> 16);
  }

private:
  Quads() = default;
  friend Isa;
};

} // namespace moekern::cpu
