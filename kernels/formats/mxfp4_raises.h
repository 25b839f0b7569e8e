// Splits MXFP4's scales into the exponents and raises of expanded.h, as a row is packed.
//
// Only groups with a nonzero code count. The exponent of 128 columns is the row's largest scale if
// raises reach all their groups from there, so nearly every real row has just one. Otherwise it is
// their own largest. A group that raises still cannot reach has its codes rounded.
#pragma once

#include "kernels/formats/fp4.h"

namespace moekern::packing {

// The e2m1 code that is nearest to 2^-drop times `code`. Ties go to the even one.
constexpr uint32_t lowered_code(uint32_t code, int drop) {
  const auto halves = [](uint32_t magnitude) { return 0xC8643210U >> 4 * magnitude & 15U; };
  constexpr int kDropToZero = 5;
  const int shift = drop < kDropToZero ? drop : kDropToZero;
  uint32_t nearest = 0;
  for (uint32_t next = 1; next < 8; ++next) {
    const uint32_t tie = (halves(next - 1) + halves(next)) << shift;
    nearest += 2 * halves(code & 7U) >= tie + next % 2 ? 1 : 0;
  }
  return (code & 8U) | nearest;
}

// One step of one row.
class RaisedStep {
public:
  // The exponent that the row has wherever it can.
  static constexpr int row_exponent(const SourceRow &source) {
    int largest = 1;
    for (int col = 0; source.holds(col); col += kGroupCols) {
      const int scale = scale_at(source, col);
      if (scale > largest && !is_nan(scale) && has_weights(source, col)) {
        largest = scale;
      }
    }
    return largest;
  }

  constexpr RaisedStep(const SourceRow &source, int step, int row_exponent)
      : source_(source),
        exponent_(block_exponent(source, step * kStepCols & -kScaleBlock, row_exponent)),
        scales_(exponent_ << 8 | raise_at(step * kStepCols + kGroupCols) << 4 |
                raise_at(step * kStepCols)) {}

  constexpr Slice read(int first) const {
    const uint64_t codes =
        exponent_ == kNanExponent ? 0 : Fp4Reader<mxfp4_scale>::read(source_, first).codes;
    const int drop = exponent_ - kMostRaise - scale_at(source_, first);
    return {drop > 0 && codes != 0 ? lowered(codes, drop) : codes, scales_};
  }

private:
  static constexpr int scale_at(const SourceRow &source, int col) {
    return *source.at<uint8_t>(source.call.scales, source.row, source.group_of(col));
  }

  static constexpr bool is_nan(int scale) { return mxfp4_scale(scale).clears; }

  // Of the group that starts at `first`.
  static constexpr bool has_weights(const SourceRow &source, int first) {
    for (int col = first; col < first + kGroupCols && source.holds(col); col += 2) {
      if (magnitudes(*source.at<uint8_t>(source.call.values, source.row, col / 2)) != 0) {
        return true;
      }
    }
    return false;
  }

  static constexpr int block_exponent(const SourceRow &source, int first, int row_exponent) {
    int least = row_exponent;
    int largest = std::max(row_exponent - kMostExponentDrop, 1);
    for (int col = first; col < first + kScaleBlock && source.holds(col); col += kGroupCols) {
      const int scale = scale_at(source, col);
      if (is_nan(scale)) {
        return kNanExponent;
      }
      if (has_weights(source, col)) {
        least = std::min(least, scale);
        largest = std::max(largest, scale);
      }
    }
    return row_exponent - least <= kMostRaise ? row_exponent : largest;
  }

  static constexpr uint64_t lowered(uint64_t codes, int drop) {
    uint64_t result = 0;
    for (int i = 0; i < kSliceCols; ++i) {
      result |= uint64_t{lowered_code(codes >> 4 * i & 15U, drop)} << 4 * i;
    }
    return result;
  }

  // A group of zeros may have any scale.
  constexpr int raise_at(int col) const {
    return std::clamp(scale_at(source_, col) - exponent_ + kMostRaise, 0, int{kMostRaise});
  }

  SourceRow source_;
  int exponent_;
  uint32_t scales_;
};

} // namespace moekern::packing
