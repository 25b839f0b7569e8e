#include "kernels/formats/pack.h"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace moekern::packing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Of an unsigned float with `bits` bits of mantissa, where the format has a number there.
double magnitude_of(uint32_t code, int bits, int bias) {
  const int exponent = static_cast<int>(code >> bits);
  const uint32_t mantissa = code % (1U << bits) + (exponent > 0 ? 1U << bits : 0);
  return std::ldexp(mantissa, std::max(exponent, 1) - bias - bits);
}

double e2m1(uint32_t code) { return magnitude_of(code % 8, 1, 1) * (code < 8 ? 1 : -1); }

double e4m3(uint32_t code) {
  return code % 128 == 127 ? kNan : magnitude_of(code % 128, 3, 7) * (code < 128 ? 1 : -1);
}

double bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

double f16(uint32_t bits) {
  const double magnitude = bits % 0x8000 > 0x7C00 ? kNan : magnitude_of(bits % 0x8000, 10, 15);
  return bits < 0x8000 ? magnitude : -magnitude;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// What a GPU takes from a word for `code`, under a scale that may clear or negate it.
uint32_t small_bf16(uint32_t code, const Fp4Scale &scale = {}) {
  return fp4_as_small_bf16(place_fp4(scale.clears ? 0 : code ^ (scale.negates ? 8 : 0), 0), 0);
}

uint32_t small_f16(uint32_t small_pair) { return small_pair * 9 & 0x8E008E00U; }

TEST_CASE("every pair of codes comes back from its word, whatever the other pairs hold") {
  int wrong = 0;
  for (uint32_t own = 0; own < 256; ++own) {
    const uint32_t codes = own % 16 | own / 16 << 16U;
    for (uint32_t others = 0; others < 256; ++others) {
      for (int pair = 0; pair < 4; ++pair) {
        uint32_t int4 = 0;
        uint32_t fp4 = 0;
        for (int place = 0; place < 4; ++place) {
          const uint32_t given = place == pair ? codes : others % 16 | others / 16 << 16U;
          int4 |= place_int4(given, place);
          fp4 |= place_fp4(given, place);
        }
        const uint32_t small = fp4_as_small_bf16(fp4, pair);
        const bool right = int4_codes(int4, pair) == codes &&
                           bf16(small & 0xFFFFU) * 0x1p126 == e2m1(own % 16) &&
                           bf16(small >> 16U) * 0x1p126 == e2m1(own / 16) &&
                           f16(small_f16(small) & 0xFFFFU) * 0x1p14 == e2m1(own % 16) &&
                           f16(small_f16(small) >> 16U) * 0x1p14 == e2m1(own / 16);
        wrong += right ? 0 : 1;
      }
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("every MXFP4 code and scale byte give the weight, and NaN above 2^33") {
  for (int e8m0 = 0; e8m0 < 256; ++e8m0) {
    const Fp4Scale scale = mxfp4_scale(e8m0);
    for (uint32_t code = 0; code < 16; ++code) {
      const double product = bf16(small_bf16(code, scale)) * bf16(scale.byte << 7U);
      CAPTURE(e8m0, code);
      CHECK(same(std::ldexp(product, kMxfp4Shortfall),
                 e8m0 > 127 + 33 ? kNan : std::ldexp(e2m1(code), e8m0 - 127)));
    }
  }
}

TEST_CASE("every NVFP4 code and scale byte give the weight, in bf16 and in f16") {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const Fp4Scale scale = nvfp4_scale(byte);
    for (uint32_t code = 0; code < 16; ++code) {
      const uint32_t small = small_bf16(code, scale);
      const double wanted = std::ldexp(e2m1(code) * e4m3(byte), -kNvfp4Shortfall);
      CAPTURE(byte, code);
      CHECK(same(bf16(small) * bf16(scale.byte << 4U | 0x7000U), wanted));
      CHECK(same(f16(small_f16(small)) * f16(scale.byte << 7U), wanted));
    }
  }
}

// Byte b of the operand that a GPU makes of an MXFP4 word, for its first or its second codes.
uint32_t expanded_byte(uint32_t word, uint32_t raise, bool second, int b) {
  const uint64_t table = low_magnitudes(raise) | uint64_t{high_magnitudes(raise)} << 32U;
  const uint32_t selector = magnitudes(word) >> ((second ? 16 : 0) + 4 * b) & 15U;
  const uint32_t signs = second ? second_signs(word) : first_signs(word);
  return (table >> 8 * selector | signs >> 8 * b) & 0xFFU;
}

TEST_CASE("every code for e4m3 comes back from its word, under any raise", "[four-bit-e4m3]") {
  int wrong = 0;
  for (uint32_t both = 0; both < 256; ++both) {
    for (int place = 0; place < 8; ++place) {
      const uint32_t own = both % 16;
      const uint32_t codes = both / 16 * 0x11111111U ^ (both / 16 ^ own) << 4 * place;
      const uint32_t int4 = expanded_word(CodeOrder::int4, codes & 0xFFFFU, codes >> 16U);
      const uint32_t bytes = place < 4 ? first_codes(int4) : second_codes(int4);
      wrong += (bytes >> 8 * (place % 4) & 0xFFU) == own ? 0 : 1;
      const uint32_t fp4 = expanded_word(CodeOrder::fp4, codes & 0xFFFFU, codes >> 16U);
      for (int raise = 0; raise <= kMostRaise; ++raise) {
        const double value = e4m3(expanded_byte(fp4, raise, place >= 4, place % 4));
        wrong += value == std::ldexp(e2m1(own), raise - kRaiseBias) ? 0 : 1;
      }
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("MXFP4's exponent is the row's wherever raises reach, and never far below it",
          "[four-bit-e4m3]") {
  constexpr int kBlocks = 6;
  // The scale of 150 is that of a group of zeros.
  constexpr std::array<uint8_t, size_t{4} * kBlocks> kScales{
      119, 125, 120, 150, 130, 130, 130, 130, 118, 125, 120, 120,
      70,  85,  79,  80,  120, 161, 120, 120, 121, 121, 121, 121};
  constexpr std::array<uint32_t, kBlocks> kExponents{130, 130, 125, 90, kNanExponent, 130};
  std::vector<uint8_t> values(kScales.size() * kGroupCols / 2, 0x77);
  std::fill_n(values.begin() + 3 * kGroupCols / 2, kGroupCols / 2, 0x88);
  const PackCall call{.values = {values.data(), DType::u8},
                      .scales = {kScales.data(), DType::u8},
                      .group = kGroupCols,
                      .packed = {.cols = kBlocks * kScaleBlock}};
  const SourceRow row{call, 0, 0};
  for (int step = 0; step < 2 * kBlocks; ++step) {
    CAPTURE(step);
    const Slice slice = RaisedStep(row, step, RaisedStep::row_exponent(row)).read(step * kStepCols);
    CHECK(exponent_of(slice.scale) == kExponents.at(step / 2));
    CHECK(std::max(raise_of(slice.scale, 0), raise_of(slice.scale, 1)) <= kMostRaise);
  }
}

TEST_CASE("steps follow each other with no gap, at multiples of 16 bytes") {
  for (const Format format :
       {Format{layouts::kMxfp4}, Format{layouts::kNvfp4}, Format{layouts::kInt4},
        Format{layouts::kInt4, true}, Format{layouts::kInt4, false, true},
        Format{layouts::kInt4, true, true}, Format{layouts::kLossless}}) {
    CHECK(record_bytes(format) <= kMostRecordBytes);
    CHECK(record_bytes(format) % 16 == 0);
    int offset = 0;
    for (int step = 0; step < 5; ++step) {
      CHECK(step_offset(format, step) == offset);
      offset += value_bytes(format) + (has_record(format, step) ? record_bytes(format) : 0);
      CHECK(panel_bytes(format, step * kStepCols + kSliceCols) == offset);
    }
  }
}

} // namespace
} // namespace moekern::packing
