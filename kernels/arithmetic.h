// Constants and small rules of the numerical contract that every back end shares.
#pragma once

#include <cfloat>
#include <cstdint>

namespace moekern {

constexpr float kE4m3Max = 448.0F;
constexpr float kSmallestMagnitude = 1e-10F; // keeps the scale of an all-zero group above zero
constexpr float kRenormalizeEpsilon = 1e-20F;

// A NaN magnitude gives the smallest scale.
constexpr float scale_for(float largest_magnitude) {
  return (largest_magnitude > kSmallestMagnitude ? largest_magnitude : kSmallestMagnitude) *
         (1.0F / kE4m3Max);
}

// NaN fails the first comparison, so it joins -infinity at the bottom.
constexpr float finite_logit(float logit) {
  return logit > -FLT_MAX ? (logit < FLT_MAX ? logit : FLT_MAX) : -FLT_MAX;
}

constexpr bool is_expert(int64_t id, int experts) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(experts);
}

} // namespace moekern
