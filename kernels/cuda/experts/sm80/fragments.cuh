// A lane's dequantised weights for the MMAs of one step, read from a stage. Each column lands in
// the slot that it has with 16-bit weights, since tensor cores may add the slots in parts.
#pragma once

#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/formats/dequantize.cuh"

#include <type_traits>

namespace moekern::cuda::sm80 {

// Of the panel that starts at `row` of the block's two boxes.
template <class Dequantizer, int kVariant> class PackedFragments {
public:
  __device__ PackedFragments(const char *stage, const Format &format, const packing::Overflow &,
                             int row, int step, int lane) {
    constexpr Shape kShape = shape_of(WeightKind::packed, kVariant);
    const int slot = static_cast<unsigned>(row) / packing::kPanelRows * kShape.span + step;
    words_ =
        *reinterpret_cast<const uint4 *>(stage + slot * packing::kValueBytes + lane * kPieceBytes);
    scales_ = Dequantizer::read(format, stage + kShape.records_offset() +
                                            slot * packing::kMostRecordBytes + (lane & ~3));
  }

  __device__ Fragment dequantize(int slice) const {
    const uint32_t words[] = {words_.x, words_.y, words_.z, words_.w};
    return Dequantizer::dequantize(words[slice], scales_, slice);
  }

private:
  uint4 words_;
  typename Dequantizer::Scales scales_;
};

// Likewise.
template <int kVariant> class LosslessFragments {
public:
  __device__ __forceinline__ LosslessFragments(const char *stage, const Format &,
                                               const packing::Overflow &overflow, int row, int step,
                                               int lane) {
    constexpr int kSpan = shape_of(WeightKind::lossless, kVariant).span;
    const int slot = static_cast<unsigned>(row) / packing::kPanelRows * kSpan + step;
    bytes_ = Lossless::read(stage + slot * packing::kLosslessStepBytes, lane, overflow);
  }

  __device__ Fragment dequantize(int slice) const { return Lossless::dequantize(bytes_, slice); }

private:
  packing::LaneBytes bytes_;
};

// Of the group that starts at `row`, in both boxes.
template <class Dequantizer, int kVariant> class WidenedFragments {
public:
  __device__ WidenedFragments(const char *stage, const Format &, const packing::Overflow &, int row,
                              int step, int lane)
      : rows_(stage + row * kStepBytes + lane % 4 * 2), own_row_(lane / 4),
        first_piece_(step * packing::kSlices) {
    constexpr int kOffset = shape_of(WeightKind::widened, kVariant).scales_offset();
    scales_ = *reinterpret_cast<const float2 *>(stage + kOffset);
  }

  __device__ Fragment dequantize(int slice) const {
    constexpr int kBoxBytes = shape_of(WeightKind::widened, kVariant).box_rows * kStepBytes;
    const auto dequantize_row = [&](int box, float scale) {
      const auto *pairs = reinterpret_cast<const uint16_t *>(
          rows_ + box * kBoxBytes + swizzled(own_row_, first_piece_ + slice));
      return Dequantizer::dequantize(__byte_perm(pairs[0], pairs[4], 0x5410), scale);
    };
    const uint2 upper = dequantize_row(0, scales_.x);
    const uint2 lower = dequantize_row(1, scales_.y);
    return {{upper.x, lower.x, upper.y, lower.y}};
  }

private:
  const char *rows_;
  int own_row_;
  int first_piece_;
  float2 scales_;
};

template <class Dequantizer, int kVariant>
using Fragments = std::conditional_t<
    kIsLossless<Dequantizer>, LosslessFragments<kVariant>,
    std::conditional_t<kIsPacked<Dequantizer>, PackedFragments<Dequantizer, kVariant>,
                       WidenedFragments<Dequantizer, kVariant>>>;

} // namespace moekern::cuda::sm80
