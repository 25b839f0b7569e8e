// Element formats and their scalar conversions, written without branches so that loops over them
// vectorise. Every NaN is stored with the same bits: which payload survives an addition depends on
// the order of its operands, which the compiler picks anew in each kernel.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/calls.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace moekern::cpu {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};
enum class E4m3 : uint8_t {};

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline float widen(float value) { return value; }

inline float widen(Bf16 value) { return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U); }

inline float widen(F16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t fields = (bits & 0x7FFFU) << 13U;
  const float magnitude = (bits & 0x7C00U) == 0x7C00U ? std::bit_cast<float>(fields | 0x7F800000U)
                                                      : std::bit_cast<float>(fields) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

constexpr float widen(E4m3 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t fields = bits & 0x7FU;
  const float magnitude = fields < 8 ? static_cast<float>(fields) * 0x1p-9F
                                     : std::bit_cast<float>((fields + (120U << 3U)) << 20U);
  const float number = (bits & 0x80U) != 0 ? -magnitude : magnitude;
  return fields == 0x7FU ? kNan : number;
}

// Shifts out the low `dropped` bits, rounding to nearest even.
constexpr uint32_t round_bits(uint32_t bits, uint32_t dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

// Rounds to nearest even; e4m3 saturates.
template <class T> T narrow(float value);

template <> inline float narrow<float>(float value) { return std::isnan(value) ? kNan : value; }

template <> inline Bf16 narrow<Bf16>(float value) {
  return static_cast<Bf16>(round_bits(std::bit_cast<uint32_t>(narrow<float>(value)), 16));
}

template <> inline E4m3 narrow<E4m3>(float value) {
  constexpr float kSmallestNormal = 0x1p-6F;
  constexpr float kSubnormalRounder = 0x1p14F; // its last place is e4m3's smallest step
  const float magnitude = std::fabs(value) < kE4m3Max ? std::fabs(value) : kE4m3Max;
  const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + kSubnormalRounder) -
                             std::bit_cast<uint32_t>(kSubnormalRounder);
  const uint32_t normal = round_bits(std::bit_cast<uint32_t>(magnitude), 20) - (120U << 3U);
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24U) & 0x80U;
  const uint32_t number = sign | (magnitude < kSmallestNormal ? subnormal : normal);
  return static_cast<E4m3>(std::isnan(value) ? 0x7FU : number);
}

} // namespace moekern::cpu
