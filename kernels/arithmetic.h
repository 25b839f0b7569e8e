// Constants and small rules of the numerical contract that every back end shares.
#pragma once

#include "kernels/calls.h"
#include "moekern.h"

#include <bit>
#include <cfloat>
#include <cstdint>
#include <limits>

namespace moekern {

constexpr float kE4m3Max = 448.0F;
constexpr float kSmallestMagnitude = 1e-10F; // keeps the scale of an all-zero group above zero

// A NaN magnitude gives the smallest scale.
constexpr float scale_for(float largest_magnitude) {
  return (largest_magnitude > kSmallestMagnitude ? largest_magnitude : kSmallestMagnitude) *
         (1.0F / kE4m3Max);
}

// What values are divided by. A scale of zero, as an uncalibrated checkpoint has, would turn them
// into plausible zeros.
constexpr float usable_scale(float static_scale) {
  return static_scale >= FLT_MIN && static_scale <= FLT_MAX
             ? static_scale
             : std::numeric_limits<float>::quiet_NaN();
}

// The least power of two that is not below a positive normal `scale`.
constexpr float power_of_two_above(float scale) {
  constexpr uint32_t kFraction = 0x007FFFFF;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + kFraction) & ~kFraction);
}

constexpr float from_e8m0(uint32_t byte) {
  constexpr uint32_t kHalfStep = 0x00400000; // makes 2^-127 of a zero, and NaN of an infinity
  return std::bit_cast<float>(byte << 23U | (byte == 0 || byte == 255 ? kHalfStep : 0));
}

// Of an f16 in the top half of `bits`, which may be a vector. No operand is subnormal, as those are
// slow on some processors.
template <class Float, class Bits> constexpr Float widen_f16(Bits bits) {
  constexpr uint32_t kUnit = 1U << 23U; // of the exponent
  constexpr uint32_t kRebias = 112 * kUnit;
  const Bits fields = (bits & 0x7FFF0000U) >> 3U;
  const Float subnormal = std::bit_cast<Float>(fields + kRebias + kUnit) - 0x1p-14F;
  const Bits normal = fields < 31 * kUnit ? fields + kRebias : fields + 2 * kRebias;
  const Bits magnitude = fields < kUnit ? std::bit_cast<Bits>(subnormal) : normal;
  return std::bit_cast<Float>(magnitude | (bits & 0x80000000U));
}

// Shifts out the low `dropped` bits, rounding to nearest even. Bits may be a vector.
template <class Bits> constexpr Bits round_bits(Bits bits, uint32_t dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

// NaN fails the first comparison, so it joins -infinity at the bottom.
constexpr float finite_logit(float logit) {
  return logit > -FLT_MAX ? (logit < FLT_MAX ? logit : FLT_MAX) : -FLT_MAX;
}

// The slot that serves `expert` for one of the `tokens`, or kNoExpert.
constexpr int replica_of(const Routing &routing, int expert, const TokenRouting &tokens,
                         int token) {
  uint32_t row = tokens.first_row + token;
  row ^= row >> 7U;
  row ^= row << 9U;
  row ^= row >> 13U;
  row += tokens.replica_offset; // after the hash, which sends rows 0 to 15 to multiples of three
  const int64_t count = routing.replica_counts.index(expert);
  if (count < 1 || count > routing.replica_slots.cols) {
    return kNoExpert;
  }
  const int64_t slot =
      routing.replica_slots.index(expert, static_cast<int>(row % static_cast<uint32_t>(count)));
  return is_expert(slot, MOEKERN_MAX_EXPERTS) ? static_cast<int>(slot) : kNoExpert;
}

// What the token table names for one slot of a token, or kNoExpert.
constexpr int expert_in_table(const RouteCall &call, int token, int slot) {
  const Rows &table = call.routing.token_table;
  const int64_t token_id = call.tokens.token_ids.index(token);
  const int64_t id = is_expert(token_id, table.rows) ? table.index(token_id, slot) : kNoExpert;
  return is_expert(id, call.logits.cols) ? static_cast<int>(id) : kNoExpert;
}

// How many routes the batched form of alignment gives `expert`.
constexpr int batched_count(const AlignCall &call, int expert) {
  const int64_t count = call.counts.index(expert);
  return count < 0 ? 0 : count < call.capacity ? static_cast<int>(count) : call.capacity;
}

// The number whose logarithm scales the attention of `token`.
constexpr float periods_begun(const PositionScaling &scaling, int token) {
  const int64_t position = scaling.positions.index(token);
  const uint32_t clamped = position < 0 ? 0 : position < INT32_MAX ? position : INT32_MAX;
  const uint32_t periods = 1 + (clamped + 1) / static_cast<uint32_t>(scaling.period);
  return static_cast<float>(periods);
}

} // namespace moekern
