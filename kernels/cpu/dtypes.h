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
enum class E8m0 : uint8_t {};

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline float widen(float value) { return value; }

inline float widen(Bf16 value) { return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U); }

inline float widen(F16 value) { return widen_f16<float>(static_cast<uint32_t>(value) << 16U); }

inline float widen(E8m0 value) { return from_e8m0(static_cast<uint32_t>(value)); }

constexpr float widen(E4m3 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t fields = bits & 0x7FU;
  const float magnitude = fields < 8 ? static_cast<float>(fields) * 0x1p-9F
                                     : std::bit_cast<float>((fields + (120U << 3U)) << 20U);
  const float number = (bits & 0x80U) != 0 ? -magnitude : magnitude;
  return fields == 0x7FU ? kNan : number;
}

// Rounds to nearest even; e4m3 saturates.
template <class T> T narrow(float value);

template <> inline float narrow<float>(float value) { return std::isnan(value) ? kNan : value; }

template <> inline Bf16 narrow<Bf16>(float value) {
  return static_cast<Bf16>(round_bits(std::bit_cast<uint32_t>(narrow<float>(value)), 16));
}

// The bits of a number in a format of fewer exponents, once its magnitude is clamped to `limit`.
template <uint32_t kExponentBits, uint32_t kFractionBits>
uint32_t narrow_fields(float value, float limit) {
  constexpr uint32_t kRebias = 128 - (1U << (kExponentBits - 1));
  constexpr uint32_t kDropped = 23 - kFractionBits;
  constexpr auto kSmallestNormal = std::bit_cast<float>((kRebias + 1) << 23U);
  constexpr float kRounder = kSmallestNormal * (1U << kDropped); // its last place is the least step
  const float magnitude = std::fabs(value) < limit ? std::fabs(value) : limit;
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(magnitude + kRounder) - std::bit_cast<uint32_t>(kRounder);
  const uint32_t normal =
      round_bits(std::bit_cast<uint32_t>(magnitude), kDropped) - (kRebias << kFractionBits);
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31U << (kExponentBits + kFractionBits);
  return sign | (magnitude < kSmallestNormal ? subnormal : normal);
}

template <> inline F16 narrow<F16>(float value) {
  const uint32_t number = narrow_fields<5, 10>(value, 0x1p16F); // which has infinity's bits
  return static_cast<F16>(std::isnan(value) ? 0x7E00U : number);
}

template <> inline E4m3 narrow<E4m3>(float value) {
  const uint32_t number = narrow_fields<4, 3>(value, kE4m3Max);
  return static_cast<E4m3>(std::isnan(value) ? 0x7FU : number);
}

// Calls `visit` with a value of the type that a float dtype names.
template <class Visit> static auto visit_float(DType dtype, const Visit &visit) {
  return dtype == DType::f32 ? visit(0.0F) : dtype == DType::bf16 ? visit(Bf16{}) : visit(F16{});
}

// Of a table of floats or e8m0.
static inline float value_at(const Table &table, int64_t index) {
  const auto read = [&]<class T>(T) { return widen(static_cast<const T *>(table.data)[index]); };
  return table.dtype == DType::e8m0 ? read(E8m0{}) : visit_float(table.dtype, read);
}

} // namespace moekern::cpu
