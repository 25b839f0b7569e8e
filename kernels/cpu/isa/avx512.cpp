// The kernels for AVX-512 with VNNI, and those that add its bf16 or AMX. avx2.cpp says why they are
// flattened.
#include "kernels/cpu/gemm/amx_bf16.h"
#include "kernels/cpu/gemm/amx_integers.h"
#include "kernels/cpu/gemm/table.h"
#include "kernels/cpu/isa/x86.h"

namespace moekern::cpu {
namespace {

struct Avx512 : X86<Avx512> {
  using Vector [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = uint32_t;
  using Integers [[gnu::vector_size(64)]] = int32_t;
  using Bytes [[gnu::vector_size(64)]] = uint8_t;
  static constexpr int kLanes = 16;

  static __m512i bits(Words words) { return std::bit_cast<__m512i>(words); }
  static __m256i load_halves(const void *step) {
    return _mm256_loadu_si256(static_cast<const __m256i *>(step));
  }

  static Vector load(const float *step, int /*part*/) { return _mm512_loadu_ps(step); }

  static Vector load(const Bf16 *step, int /*part*/) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(step)), 16));
  }

  static Vector load(const F16 *step, int /*part*/) { return _mm512_cvtph_ps(load_halves(step)); }
  static Vector load(const E4m3 *step, int /*part*/) { return _mm512_cvtph_ps(as_halves(step)); }

  static void store(const std::array<Vector, 1> &values, Bf16 *step) {
    const Words rounded = round_bits(std::bit_cast<Words>(values[0]), 16);
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(step), _mm512_cvtepi32_epi16(bits(rounded)));
  }

  static void store(const std::array<Vector, 1> &values, F16 *step) {
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(step),
                        _mm512_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT));
  }

  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  static Quad add_lanes(const std::array<Vector, kMicropanelRows> &vectors) {
    const Vector quarters =
        add_pairs(add_pairs(vectors[0], vectors[1]), add_pairs(vectors[2], vectors[3]));
    const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }

  static Vector add_pairs(Vector a, Vector b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
  }

  // Transposes the words in each quarter of four vectors.
  static std::array<Words, 4> transposed_quarters(__m512i a, __m512i b, __m512i c, __m512i d) {
    const __m512i low[] = {_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)};
    const __m512i high[] = {_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)};
    return {std::bit_cast<Words>(_mm512_unpacklo_epi64(low[0], low[1])),
            std::bit_cast<Words>(_mm512_unpackhi_epi64(low[0], low[1])),
            std::bit_cast<Words>(_mm512_unpacklo_epi64(high[0], high[1])),
            std::bit_cast<Words>(_mm512_unpackhi_epi64(high[0], high[1]))};
  }

  static std::array<Words, 4> transposed(const uint8_t *rows, ptrdiff_t stride) {
    const auto quarters = [&](ptrdiff_t first) {
      const auto row = [&](ptrdiff_t quarter) {
        return load_bytes(opaque(rows + first * stride) + quarter * (4 * stride));
      };
      __m512i vector = _mm512_castsi128_si512(row(0));
      vector = _mm512_inserti32x4(vector, row(1), 1);
      vector = _mm512_inserti32x4(vector, row(2), 2);
      return _mm512_inserti32x4(vector, row(3), 3);
    };
    return transposed_quarters(quarters(0), quarters(1), quarters(2), quarters(3));
  }

  static void transpose(const std::array<Words, kLanes> &rows, Words *columns) {
    std::array<std::array<Words, 4>, 4> parts;
    for (size_t i = 0; i < 4; ++i) {
      parts[i] = transposed_quarters(bits(rows[4 * i]), bits(rows[4 * i + 1]),
                                     bits(rows[4 * i + 2]), bits(rows[4 * i + 3]));
    }
    for (size_t i = 0; i < 4; ++i) {
      const __m512i even[] = {_mm512_shuffle_i32x4(bits(parts[0][i]), bits(parts[1][i]), 0x88),
                              _mm512_shuffle_i32x4(bits(parts[2][i]), bits(parts[3][i]), 0x88)};
      const __m512i odd[] = {_mm512_shuffle_i32x4(bits(parts[0][i]), bits(parts[1][i]), 0xDD),
                             _mm512_shuffle_i32x4(bits(parts[2][i]), bits(parts[3][i]), 0xDD)};
      columns[i] = std::bit_cast<Words>(_mm512_shuffle_i32x4(even[0], even[1], 0x88));
      columns[4 + i] = std::bit_cast<Words>(_mm512_shuffle_i32x4(odd[0], odd[1], 0x88));
      columns[8 + i] = std::bit_cast<Words>(_mm512_shuffle_i32x4(even[0], even[1], 0xDD));
      columns[12 + i] = std::bit_cast<Words>(_mm512_shuffle_i32x4(odd[0], odd[1], 0xDD));
    }
  }

  static Vector widen_low_halves(Words words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(bits(words)));
  }

  static Words select_each(const CodeTable &table, Words codes) {
    return std::bit_cast<Words>(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_bytes(table.data())), bits(codes)));
  }

  static constexpr int dot_limit(int /*largest*/) { return 255; }
  template <int kLimit> static constexpr bool kSignedCodes = false;
  template <int kLimit> static constexpr int kDotWords = 1;
  static constexpr bool kDotsInRegisters = true;

  // GCC would not fold the broadcast into the instruction.
  template <int kLimit, int kWords>
  static Integers dot(Integers sums, const Words *codes, const int8_t *inputs) {
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(sums)
        : "v"(*codes), "m"(*reinterpret_cast<const std::array<int8_t, 4> *>(inputs)));
    return sums;
  }
};

// Multiplies bf16 in pairs. Subnormal numbers count as zero.
struct Pairs : Avx512 {
  static Vector load(const void *step, int /*part*/) { return _mm512_loadu_ps(step); }

  static Vector multiply_add(Vector a, Vector b, Vector c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};

} // namespace

template <> constexpr int kStepOf<Pairs> = 2 * kStep;

namespace {

// The dense GEMM, which keeps no inputs, stays in fp32.
bool multiplies_bf16(const GemmCall &call, const TaskMemory &memory) {
  return call.input.dtype == DType::bf16 && memory.kept_inputs != nullptr;
}

template <Layout kLayout>
void multiply_in_pairs(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  if (multiplies_bf16(call, memory)) {
    multiply_as<Pairs, Bf16>(call, task, memory, dequantizer_of<Avx512, kLayout, Bf16>());
  } else {
    multiply_floats<Avx512, kLayout>(call, task, memory);
  }
}

consteval Kernels bf16_kernels() {
  Kernels kernels = kernels_for<Avx512>("avx512_bf16");
  for_each_layout([&]<Layout kLayout>() {
    if constexpr (!is_expanded(kLayout) && !LayoutTraits<kLayout>::kRow.blocks.present()) {
      kernels.entry(kLayout, ActivationType::floats) = multiply_in_pairs<kLayout>;
    }
  });
  return kernels;
}

template <class Weights> using OnTiles = TileMultiplication<Avx512, Weights>;

template <Layout kLayout>
[[gnu::flatten]] void multiply_on_tiles(const GemmCall &call, const Task &task,
                                        const TaskMemory &memory) {
  if constexpr (LayoutTraits<kLayout>::kRow.blocks.present()) {
    multiply_integer_tiles<Avx512, kLayout>(call, task, memory);
  } else if (!multiplies_bf16(call, memory)) {
    multiply_floats<Avx512, kLayout>(call, task, memory);
  } else if constexpr (kLayout == layouts::kPlain) {
    OnTiles<PlainWeights<Avx512>>::run(call, task, memory);
  } else {
    OnTiles<DequantizedWeights<Avx512>>::run(call, task, memory,
                                             dequantizer_of<Avx512, kLayout, Bf16>());
  }
}

consteval Kernels amx_kernels() {
  Kernels kernels = kernels_for<Avx512>("amx");
  kernels.has_tiles = true;
  for_each_layout([&]<Layout kLayout>() {
    if constexpr (!is_expanded(kLayout)) {
      kernels.entry(kLayout, ActivationType::floats) = multiply_on_tiles<kLayout>;
    }
  });
  return kernels;
}

} // namespace

const Kernels kAvx512Kernels = kernels_for<Avx512>("avx512");
const Kernels kAvx512Bf16Kernels = bf16_kernels();
const Kernels kAmxKernels = amx_kernels();

} // namespace moekern::cpu
