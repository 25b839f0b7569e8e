// Conversions of e4m3 for GPUs that have no instruction for them, with the bits of those that do.
#pragma once

#include "kernels/arithmetic.h"

#include <bit>

namespace moekern::cuda {

// To nearest even, saturating. Every NaN becomes 0x7F.
constexpr uint32_t round_to_e4m3(float value) {
  constexpr uint32_t kInfinity = 0x7F800000;
  constexpr uint32_t kLargest = std::bit_cast<uint32_t>(kE4m3Max);
  constexpr uint32_t kSmallestNormal = std::bit_cast<uint32_t>(0x1p-6F);
  constexpr float kCarrier = 0x1p14F; // its last bit is worth e4m3's smallest step
  constexpr uint32_t kRebias = (127 - 7) << 3;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  const uint32_t clamped = magnitude < kLargest ? magnitude : kLargest;
  const uint32_t code = clamped < kSmallestNormal
                            ? std::bit_cast<uint32_t>(std::bit_cast<float>(clamped) + kCarrier) & 15
                            : ((clamped + 0x7FFFF + (clamped >> 20 & 1)) >> 20) - kRebias;
  return magnitude > kInfinity ? 0x7F : code | (bits >> 24 & 0x80);
}

// Two e4m3 values, each sign-extended to 16 bits, as f16 values that are 256 times too small.
constexpr uint32_t e4m3_as_small_f16(uint32_t pair) {
  const uint32_t moved = pair << 7 & 0xBF80BF80U;
  // Only a NaN's seven ones carry into the exponent's top bit, which makes it a NaN of f16.
  return moved | ((moved + 0x00800080U) & 0x40004000U);
}

} // namespace moekern::cuda
