// The kernels for AVX2, FMA and F16C. Only this file is compiled for them. Its entry points are
// flattened, so it leaves the linker no inline function that other files might end up calling.
#include "kernels/cpu/multiply.h"

#include <immintrin.h>

namespace moekern::cpu {
namespace {

struct Avx2 {
  using Vector [[gnu::vector_size(32)]] = float;
  static constexpr int kLanes = 8;
  static constexpr float kE4m3Gain = 0x1p-8F;

  static Vector load(const float *step, int part) {
    return _mm256_loadu_ps(step + ptrdiff_t{part} * kLanes);
  }

  // The even elements, then the odd ones: one instruction each.
  static Vector load(const Bf16 *step, int part) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(step));
    return _mm256_castsi256_ps(part == 0 ? _mm256_slli_epi32(pairs, 16)
                                         : pairs & _mm256_set1_epi32(-0x10000));
  }

  // In the place of an f16's fields, those of an e4m3 give 2^-8 of its value, subnormals too.
  static Vector load(const E4m3 *step, int part) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i *>(step));
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    // Bit 14 now repeats the sign, and must be set for NaN alone. Only NaN carries into it.
    const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    const __m256i halves = shifted ^ (carried & _mm256_set1_epi16(0x4000));
    return _mm256_cvtph_ps(part == 0 ? _mm256_castsi256_si128(halves)
                                     : _mm256_extracti128_si256(halves, 1));
  }

  // Given the intrinsic, GCC reorders a tile until its sums spill, which halves the speed.
  static Vector multiply_add(Vector a, Vector b, Vector c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
  }

  static Quad add_lanes(const std::array<Vector, kPanelRows> &vectors) {
    const Vector halves =
        add_pairs(add_pairs(vectors[0], vectors[1]), add_pairs(vectors[2], vectors[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }

  // What _mm256_hadd_ps gives, without the microcode that AMD's processors run for it.
  static Vector add_pairs(Vector a, Vector b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  }
};

} // namespace

const Kernels kAvx2Kernels{"avx2", multiply<Avx2>, quantize_row, combine_token};

} // namespace moekern::cpu
