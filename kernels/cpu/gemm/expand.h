// Works out a micropanel of weights that are packed for e4m3 activations. Each is its e4m3 value
// times its scale, which is exact in fp32, so only the activations' scales are left for the sums.
//
// Beyond what dequantize.h lists, an instruction set supplies:
//   select(table, codes)   the byte of the table that each of 16 codes names
#pragma once

#include "kernels/cpu/gemm/dequantize.h"

namespace moekern::cpu {

using StepBytes = std::array<uint8_t, kStep>;

// What the codes of one row mean, in one group of 32 columns.
struct GroupMeaning {
  StepBytes e4m3;
  float scale;
};

static inline GroupMeaning mxfp4_meaning(const uint8_t *record, ptrdiff_t half, int group) {
  using namespace packing;
  const uint32_t scales = record[2 * half] | record[2 * half + 1] << 8U;
  const uint32_t low = low_magnitudes(raise_of(scales, group));
  const uint32_t high = high_magnitudes(raise_of(scales, group));
  constexpr uint32_t kSigns = first_signs(~0U);
  return {std::bit_cast<StepBytes>(std::array{low, high, low | kSigns, high | kSigns}),
          std::bit_cast<float>(exponent_of(scales) << 23U) / (1U << kExponentShortfall)};
}

static inline GroupMeaning int4_meaning(const Format &format, const uint8_t *record, int half,
                                        int group) {
  // The e4m3 bytes of -15 to 15.
  static constexpr std::array<uint8_t, 2 * kCodes - 1> kIntegers{
      0xD7, 0xD6, 0xD5, 0xD4, 0xD3, 0xD2, 0xD1, 0xD0, 0xCE, 0xCC, 0xCA, 0xC8, 0xC4, 0xC0, 0xB8, 0,
      0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50, 0x51, 0x52, 0x53, 0x54, 0x55, 0x56, 0x57};
  const auto [scale, zero_point] = read_int4_group(format, record, half, format.coarse ? 0 : group);
  GroupMeaning meaning{.e4m3 = {}, .scale = scale};
  std::copy_n(kIntegers.begin() + (kCodes - 1 - zero_point), kCodes, meaning.e4m3.begin());
  return meaning;
}

// The codes of one word of each of a line's lanes, a byte each and in the order of their columns.
template <bool kFp4> static std::array<StepBytes, 2> group_codes(const uint8_t *line, int index) {
  using namespace packing;
  constexpr int kLineLanes = kLanes / kLines;
  std::array<std::array<uint32_t, kLineLanes>, 2> codes;
  for (ptrdiff_t lane = 0; lane < kLineLanes; ++lane) {
    uint32_t word = 0;
    std::memcpy(&word, line + (lane * kSlices + index) * kWordBytes, sizeof word);
    if constexpr (kFp4) {
      codes[0][lane] = spread_codes(magnitudes(word) & 0xFFFFU) | first_signs(word) >> 4U;
      codes[1][lane] = spread_codes(magnitudes(word) >> 16U) | second_signs(word) >> 4U;
    } else {
      codes[0][lane] = first_codes(word);
      codes[1][lane] = second_codes(word);
    }
  }
  return std::bit_cast<std::array<StepBytes, 2>>(codes);
}

template <class Isa, Layout kLayout>
[[gnu::noinline, gnu::flatten]] void expand(const Source &source, float *micropanel) {
  using namespace packing;
  constexpr bool kFp4 = kInFp4Order<kLayout>;
  const Format format = source.matrix.format;
  std::array<GroupMeaning, kSlices> meanings{}; // by word
  const auto read = [&](const uint8_t *record) {
    for (int group = 0; group < kStepGroups; ++group) {
      for (int half = 0; half < 2; ++half) {
        meanings[word_of(group, half)] =
            kFp4 ? mxfp4_meaning(record, half, group) : int4_meaning(format, record, half, group);
      }
    }
  };
  for_each_line(source, format, micropanel, read, [&](const uint8_t *line, auto rows) {
    for (int group = 0; group < kStepGroups; ++group) {
      for (int half = 0; half < 2; ++half) {
        const GroupMeaning &meaning = meanings[word_of(group, half)];
        float *weights = rows[half] + ptrdiff_t{group} * kGroupCols;
        for (const StepBytes &codes : group_codes<kFp4>(line, word_of(group, half))) {
          const StepBytes values = Isa::select(meaning.e4m3, codes);
          for (int part = 0; part < kStep / Isa::kLanes; ++part, weights += Isa::kLanes) {
            const typename Isa::Vector scaled =
                Isa::widen_e4m3(values.data(), part) * meaning.scale;
            std::memcpy(weights, &scaled, sizeof scaled);
          }
        }
      }
    }
  });
}

} // namespace moekern::cpu
