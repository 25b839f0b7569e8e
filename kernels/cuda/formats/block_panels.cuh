// The dequantisers of packed int8 and GGUF weights. formats/block_panels.h has their arithmetic.
#pragma once

#include "kernels/cuda/formats/int4.cuh"

namespace moekern::cuda {

template <Layout kLayout, bool kIsF16> class BlockPanelDequantizer {
  static constexpr int kBits = packing::block_panels(kLayout).bits;
  __device__ static constexpr packing::BlockPanels panels() { return {kBits}; }

  template <int kCount> struct alignas(4 * kCount) Words { uint32_t of[kCount]; };
  using Halves = Words<packing::BlockPanels{kBits}.halves()>;
  using Plane = Words<std::max(kBits - 4, 1)>;

public:
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = 1.0F;

  struct Scales {
    Halves halves;
    Plane plane;
    uint32_t nibbles;
  };

  __device__ static constexpr Format known(const Format &) { return {kLayout}; }

  // Unlike the others, it takes the record's start.
  __device__ static Scales read(const char *record, unsigned lane) {
    return {reinterpret_cast<const Halves *>(record)[lane / 4],
            kBits > 4 ? reinterpret_cast<const Plane *>(record + panels().plane_offset())[lane]
                      : Plane{},
            panels().has_nibbles() ? read_field(record + (lane & ~3U), panels().halves()) : 0};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    const int group = slice * packing::kSliceCols / panels().group();
    const uint32_t plane =
        std::rotr(scales.plane.of[panels().plane_word(slice)], panels().plane_turn(slice));
    const Terms terms = kF16 ? f16_terms(scales, group) : bf16_terms(scales, group);
    return make_fragment([&](int pair) {
      const uint32_t codes = codes_of(word, plane, pair);
      const uint32_t zero = for_row(terms.zeros, pair);
      const uint32_t rest = for_row(terms.rests, pair);
      const uint32_t values =
          kF16 ? subtract_pairs<true>(codes, zero)
               : multiply_add_pairs<false>(codes, for_row(terms.factors, pair), zero);
      return multiply_add_pairs<kF16>(
          values, for_row(terms.scales, pair),
          kF16 || panels().has_rests() ? rest : multiply_pairs<false>(values, rest));
    });
  }

private:
  // Each word has a half for either row.
  struct Terms {
    uint32_t factors, zeros, scales, rests;
  };

  // In f16 codes ride on a number in which their last bit is worth 1. In bf16 they are as they
  // lie, 2^-133 times themselves or in the lower row some more.
  __device__ static constexpr uint32_t carrier(int row) {
    return kF16 ? 0x6400U - (panels().code_shift(row) << 10U) : 0U;
  }

  __device__ static uint32_t codes_of(uint32_t word, uint32_t plane, int pair) {
    const int row = pair % 2;
    if constexpr (kBits == 4) {
      return kF16 ? mask_and_set(word >> pair / 2 * 8, code_mask(pair), carrier(row) * 0x10001U)
                  : int4_codes_in_place(word, pair);
    }
    const uint32_t bytes = packing::BlockPanels::join(row, word, plane) & panels().code_mask(row);
    return __byte_perm(bytes, carrier(row) >> 8U, pair < 2 ? 0x4240 : 0x4341);
  }

  // Moves nibble `index` of the upper row to bit `to`, and so the lower row's 16 bits further. It
  // keeps those that `rows` has a 1 for.
  __device__ static uint32_t nibbles_at(const Scales &scales, int index, int to, uint32_t set,
                                        uint32_t rows = 0x00010001) {
    const bool apart = panels().has_nibbles();
    const int from = apart ? 4 * index : packing::BlockPanels::kSpareShift;
    const uint32_t word = apart ? scales.nibbles : scales.halves.of[index];
    return mask_and_set(to < from ? word >> (from - to) : word << (to - from),
                        std::rotl(rows * (apart ? 15 : 14), to), set);
  }

  __device__ static uint32_t scale_of(const Scales &scales, int group) {
    constexpr uint32_t kSpare = packing::BlockPanels::kSpareBits * 0x10001U;
    return scales.halves.of[group] | (panels().has_nibbles() ? 0 : kSpare);
  }

  __device__ static constexpr uint32_t bf16_pair(float upper, float lower) {
    return std::bit_cast<uint32_t>(upper) >> 16U | std::bit_cast<uint32_t>(lower);
  }

  // Without rests, `rests` is what the factor adds to the scale.
  __device__ static Terms bf16_terms(const Scales &scales, int group) {
    constexpr float kUpper = 0x1p133 / panels().raise(); // leaves values too small by that
    constexpr float kLower = kUpper / (1 << panels().code_shift(1));
    constexpr int kFactorShift = 3;
    const uint32_t scale = scale_of(scales, group);
    if constexpr (panels().has_rests()) {
      constexpr float kOfZeros = -16 * kUpper * panels().zero(1);
      const int second = panels().groups() + group;
      return {nibbles_at(scales, group, kFactorShift, bf16_pair(16 * kUpper, 16 * kLower)),
              multiply_pairs<false>(
                  nibbles_at(scales, second, 0, 0),
                  nibbles_at(scales, group, kFactorShift, bf16_pair(kOfZeros, kOfZeros))),
              scale, scales.halves.of[second]};
    } else {
      constexpr float kZero = panels().zero(0) / -panels().raise();
      constexpr float kExcess = panels().factor(0) - 1;
      return {bf16_pair(kUpper, kLower), bf16_pair(kZero, kZero), scale,
              multiply_pairs<false>(
                  scale, nibbles_at(scales, group, kFactorShift, bf16_pair(kExcess, kExcess)))};
    }
  }

  __device__ static Terms f16_terms(const Scales &scales, int group) {
    const auto factor = [&](int row) {
      constexpr auto kLeast = std::bit_cast<uint32_t>(panels().factor(0) / panels().raise());
      return __uint_as_float(
          nibbles_at(scales, group, panels().factor_shift() - 16 * row, kLeast, 1U << 16 * row));
    };
    const uint32_t scale = scale_of(scales, group);
    const uint32_t scales_f16 =
        pack_f16(__fmul_rn(Half{}.low(scale), factor(0)), __fmul_rn(Half{}.high(scale), factor(1)));
    const auto carried = [](int row, uint32_t zero) {
      return (carrier(row) | zero << panels().code_shift(row)) << 16 * row;
    };
    constexpr uint32_t kZeros = carried(0, panels().zero(0)) | carried(1, panels().zero(0));
    if constexpr (panels().has_rests()) {
      const int second = panels().groups() + group;
      const uint32_t rests = scales.halves.of[second];
      const uint32_t upper = nibbles_at(scales, second, kBits - 4, kZeros, 1);
      return {0, nibbles_at(scales, second, 4, upper, 1U << 16U), scales_f16,
              pack_f16(Half{}.low(rests), Half{}.high(rests))};
    } else {
      return {0, kZeros, scales_f16, 0};
    }
  }
};

template <Layout kLayout>
requires(is_block_panels(kLayout)) struct Dequantizers<kLayout> {
  template <bool kF16, bool, class Visit>
  __device__ __forceinline__ static void choose(const Format &, Visit visit) {
    visit(BlockPanelDequantizer<kLayout, kF16>());
  }
};

} // namespace moekern::cuda
