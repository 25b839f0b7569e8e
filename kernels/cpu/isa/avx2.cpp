// The kernels for AVX2, FMA and F16C. Only this file is compiled for them. Its entry points are
// flattened, so it leaves the linker no inline function that other files might end up calling.
#include "kernels/cpu/gemm/table.h"
#include "kernels/cpu/isa/x86.h"

namespace moekern::cpu {
namespace {

struct Avx2 : X86<Avx2> {
  using Vector [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = uint32_t;
  using Integers [[gnu::vector_size(32)]] = int32_t;
  using Bytes [[gnu::vector_size(32)]] = uint8_t;
  static constexpr int kLanes = 8;

  static Vector load(const float *step, int part) {
    return _mm256_loadu_ps(step + ptrdiff_t{part} * kLanes);
  }

  // The even elements, then the odd ones: one instruction each.
  static Vector load(const Bf16 *step, int part) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(step));
    return _mm256_castsi256_ps(part == 0 ? _mm256_slli_epi32(pairs, 16)
                                         : pairs & _mm256_set1_epi32(-0x10000));
  }

  static Vector load(const F16 *step, int part) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(step) + part));
  }

  static Vector load(const E4m3 *step, int part) {
    const __m256i halves = as_halves(step);
    return _mm256_cvtph_ps(part == 0 ? _mm256_castsi256_si128(halves)
                                     : _mm256_extracti128_si256(halves, 1));
  }

  static void store(const std::array<Vector, 2> &values, Bf16 *step) {
    const auto rounded = [&](int part) {
      return std::bit_cast<__m256i>(round_bits(std::bit_cast<Words>(values[part]), 16));
    };
    _mm256_storeu_si256(
        reinterpret_cast<__m256i *>(step),
        _mm256_permute4x64_epi64(_mm256_packus_epi32(rounded(0), rounded(1)), 0xD8));
  }

  static void store(const std::array<Vector, 2> &values, F16 *step) {
    for (int part = 0; part < 2; ++part) {
      _mm_storeu_si128(reinterpret_cast<__m128i *>(step) + part,
                       _mm256_cvtps_ph(values[part], _MM_FROUND_TO_NEAREST_INT));
    }
  }

  // Given the intrinsic, GCC reorders a tile until its sums spill, which halves the speed.
  static Vector multiply_add(Vector a, Vector b, Vector c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
  }

  static Quad add_lanes(const std::array<Vector, kMicropanelRows> &vectors) {
    const Vector halves =
        add_pairs(add_pairs(vectors[0], vectors[1]), add_pairs(vectors[2], vectors[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }

  // What _mm256_hadd_ps gives, without the microcode that AMD's processors run for it.
  static Vector add_pairs(Vector a, Vector b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  }

  static std::array<Words, 4> transposed(const uint8_t *rows, ptrdiff_t stride) {
    const auto halves = [&](ptrdiff_t row) {
      return _mm256_set_m128i(load_bytes(rows + (row + 4) * stride),
                              load_bytes(rows + row * stride));
    };
    const __m256i low[] = {_mm256_unpacklo_epi32(halves(0), halves(1)),
                           _mm256_unpacklo_epi32(halves(2), halves(3))};
    const __m256i high[] = {_mm256_unpackhi_epi32(halves(0), halves(1)),
                            _mm256_unpackhi_epi32(halves(2), halves(3))};
    return {std::bit_cast<Words>(_mm256_unpacklo_epi64(low[0], low[1])),
            std::bit_cast<Words>(_mm256_unpackhi_epi64(low[0], low[1])),
            std::bit_cast<Words>(_mm256_unpacklo_epi64(high[0], high[1])),
            std::bit_cast<Words>(_mm256_unpackhi_epi64(high[0], high[1]))};
  }

  static Vector widen_low_halves(Words words) {
    const auto halves = std::bit_cast<__m256i>(words & 0xFFFFU);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }

  static Words select_each(const CodeTable &table, Words codes) {
    return std::bit_cast<Words>(_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(load_bytes(table.data())), std::bit_cast<__m256i>(codes)));
  }

  // Products are added in 16 bits for as long as they fit. Those of whole bytes fit only if the
  // codes are signed, and hand their signs to the inputs.
  static constexpr int dot_limit(int largest) {
    return largest < 64 ? std::max<int>(std::bit_ceil<unsigned>(largest), 16) : 128;
  }
  template <int kLimit> static constexpr bool kSignedCodes = kLimit == 128;
  template <int kLimit> static constexpr int kDotWords = 128 / kLimit;
  static constexpr bool kDotsInRegisters = true;

  template <int kLimit, int kWords>
  static Integers dot(Integers sums, const Words *codes, const int8_t *inputs) {
    __m256i pairs{};
#pragma GCC unroll 8
    for (ptrdiff_t i = 0; i < kWords; ++i) {
      int32_t four = 0;
      std::memcpy(&four, inputs + 4 * i, sizeof four);
      const __m256i values = _mm256_set1_epi32(four);
      const auto weights = std::bit_cast<__m256i>(codes[i]);
      const __m256i products =
          kSignedCodes<kLimit>
              ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights))
              : _mm256_maddubs_epi16(weights, values);
      pairs = _mm256_add_epi16(pairs, products);
    }
    sums += std::bit_cast<Integers>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums)); // or GCC takes all products first, and spills them
    return sums;
  }
};

} // namespace

const Kernels kAvx2Kernels = kernels_for<Avx2>("avx2");

} // namespace moekern::cpu
