// What the kernels for AVX2 and AVX-512 both do with vectors of 256 bits.
#pragma once

#include "kernels/cpu/gemm/expand.h"

#include <immintrin.h>

namespace moekern::cpu {

// `Isa` derives from it.
template <class Isa> struct X86 {
  using EightWords [[gnu::vector_size(32)]] = uint32_t;
  static constexpr float kE4m3Gain = 0x1p-8F;

  static __m128i load_bytes(const void *bytes) {
    return _mm_loadu_si128(static_cast<const __m128i *>(bytes));
  }

  // In the place of an f16's fields, those of an e4m3 give 2^-8 of its value, subnormals too.
  static __m256i as_halves(const E4m3 *step) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(step)), 7);
    // Bit 14 now repeats the sign, and must be set for NaN alone. Only NaN carries into it.
    const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    return shifted ^ (carried & _mm256_set1_epi16(0x4000));
  }

  static auto widen_e4m3(const uint8_t *step, int part) {
    return Isa::load(reinterpret_cast<const E4m3 *>(step), part) * (1.0F / kE4m3Gain);
  }

  // In each half of a vector.
  static __m256i even_bytes_first(__m256i bytes) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return _mm256_shuffle_epi8(bytes, _mm256_set_m128i(order, order));
  }

  // The low bytes of all weights, then the high ones: two tables that a shuffle can look up.
  static void arrange(void *palette) {
    auto *bytes = static_cast<__m256i *>(palette);
    _mm256_storeu_si256(
        bytes, _mm256_permute4x64_epi64(even_bytes_first(_mm256_loadu_si256(bytes)), 0xD8));
  }

  // Each half of a vector works on one slice.
  template <bool Fp4, class PaletteOf, class T>
  static void look_up(const uint8_t *line, const PaletteOf &palette_of,
                      const std::array<T *, 2> &rows) {
    const auto load_halves = [](const void *low, const void *high, int index) {
      return _mm256_loadu2_m128i(static_cast<const __m128i *>(high) + index,
                                 static_cast<const __m128i *>(low) + index);
    };
    const __m256i by_slice = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    const __m256 even_lanes = _mm256_castsi256_ps(load_halves(line, line + 32, 0));
    const __m256 odd_lanes = _mm256_castsi256_ps(load_halves(line, line + 32, 1));
#pragma GCC unroll 2
    for (int slice = 0; slice < packing::kSlices; slice += 2) {
      const __m256 mixed = slice == 0 ? _mm256_shuffle_ps(even_lanes, odd_lanes, 0x44)
                                      : _mm256_shuffle_ps(even_lanes, odd_lanes, 0xEE);
      const auto words = std::bit_cast<EightWords>(_mm256_permutevar8x32_ps(mixed, by_slice));
      // This puts the codes in the order of their columns.
      const auto both_rows = std::bit_cast<EightWords>(
          even_bytes_first(std::bit_cast<__m256i>(Fp4 ? fp4_as_int4(words) : words)));
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const auto codes = std::bit_cast<__m256i>(both_rows >> 4 * half & 0x0F0F0F0FU);
        const T *first = palette_of(half, slice);
        const T *second = palette_of(half, slice + 1);
        const __m256i low = _mm256_shuffle_epi8(load_halves(first, second, 0), codes);
        const __m256i high = _mm256_shuffle_epi8(load_halves(first, second, 1), codes);
        auto *weights = reinterpret_cast<__m128i *>(rows[half] + ptrdiff_t{slice} * kStep);
        _mm256_storeu2_m128i(weights + 2, weights, _mm256_unpacklo_epi8(low, high));
        _mm256_storeu2_m128i(weights + 3, weights + 1, _mm256_unpackhi_epi8(low, high));
      }
    }
  }

  static StepBytes select(const StepBytes &table, const StepBytes &codes) {
    return std::bit_cast<StepBytes>(
        _mm_shuffle_epi8(std::bit_cast<__m128i>(table), std::bit_cast<__m128i>(codes)));
  }

private:
  X86() = default;
  friend Isa;
};

} // namespace moekern::cpu
