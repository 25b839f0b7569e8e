#include "kernels/cuda/common/e4m3.h"

#include <catch2/catch_test_macros.hpp>

#include <cmath>

namespace moekern::cuda {
namespace {

constexpr uint32_t kNan = 0x7F;

// Of a sign bit, an exponent and `bits` bits of mantissa, where the format has a number there.
double decode(uint32_t code, int width, int bits, int bias) {
  const int exponent = static_cast<int>(code % (1U << (width - 1)) >> bits);
  const uint32_t mantissa = code % (1U << bits) + (exponent > 0 ? 1U << bits : 0);
  const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - bias - bits);
  return code >> (width - 1) != 0 ? -magnitude : magnitude;
}

double value_of(uint32_t code) { return decode(code, 8, 3, 7); }

uint32_t nearest(float value) {
  if (std::isnan(value)) {
    return kNan;
  }
  uint32_t code = 0;
  for (; code + 1 < kNan; ++code) {
    const double middle = (value_of(code) + value_of(code + 1)) / 2;
    if (std::fabs(value) < middle || (std::fabs(value) == middle && code % 2 == 0)) {
      break;
    }
  }
  return code | (std::signbit(value) ? 0x80 : 0);
}

bool widens_to(uint32_t code, uint32_t half) {
  if (code % 128 == kNan) {
    return half % 0x8000 > 0x7C00;
  }
  return 256 * decode(half, 16, 10, 15) == value_of(code) && half >> 15 == code >> 7;
}

// Every tie is a float whose lower half is zero, so these are both sides of each.
TEST_CASE("floats round to the nearest e4m3, and saturate") {
  int wrong = 0;
  for (uint32_t upper = 0; upper <= 0xFFFF; ++upper) {
    for (const uint32_t lower : {0, 1, 0xFFFF}) {
      const auto value = std::bit_cast<float>(upper << 16 | lower);
      wrong += round_to_e4m3(value) == nearest(value) ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("every pair of e4m3 values widens exactly") {
  const auto extended = [](uint32_t code) { return code < 128 ? code : code | 0xFF00; };
  int wrong = 0;
  for (uint32_t low = 0; low < 256; ++low) {
    for (uint32_t high = 0; high < 256; ++high) {
      const uint32_t pair = e4m3_as_small_f16(extended(low) | extended(high) << 16);
      wrong += widens_to(low, pair & 0xFFFF) && widens_to(high, pair >> 16) ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

} // namespace
} // namespace moekern::cuda
