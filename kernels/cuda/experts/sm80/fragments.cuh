// A lane's quantised weights for the MMAs of one step, read from a stage. A dequantised column
// lands in the slot that it has with 16-bit weights, since tensor cores may add the slots in parts.
#pragma once

#include "kernels/cuda/experts/panel_reader.cuh"
#include "kernels/cuda/experts/sm80/operands.cuh"
#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/formats/expand.cuh"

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
template <class Dequantizer, int kVariant> class WideFragments : public PanelReader<Dequantizer> {
public:
  __device__ __forceinline__ WideFragments(const char *stage, const Format &format,
                                           const packing::Overflow &overflow, int row, int step,
                                           int) {
    using namespace packing;
    constexpr int kFillBytes = shape_of(WeightKind::wide, kVariant).span * kLosslessStepBytes;
    const char *record =
        stage + static_cast<unsigned>(row) / kPanelRows * kFillBytes + step_offset(format, step);
    if constexpr (kIsLossless<Dequantizer>) {
      this->use_overflow(overflow);
    }
    this->read(format, step, record, record + record_bytes(format));
  }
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

template <class Dequantizer>
constexpr bool kIsWide = kIsPacked<Dequantizer> && !is_four_bit(Dequantizer::known({}).layout);

template <class Dequantizer, int kVariant>
using Fragments = std::conditional_t<
    kIsWide<Dequantizer>, WideFragments<Dequantizer, kVariant>,
    std::conditional_t<kIsPacked<Dequantizer>, PackedFragments<Dequantizer, kVariant>,
                       WidenedFragments<Dequantizer, kVariant>>>;

// Of 16 rows of a stage: the upper and the lower eight's first pieces, and then their second ones.
__device__ inline Fragment read_slice(uint32_t rows, int slice, unsigned lane) {
  using packing::kPanelRows;
  const uint4 words =
      load_matrices(rows + at_slice(swizzled(lane % kPanelRows, lane / kPanelRows), slice));
  return {{words.x, words.y, words.z, words.w}};
}

// The e4m3 values of a warp's panel `index`, where its rows start at `first_row` of the block's two
// boxes. kSlices slices share a scale.
template <int kVariant> class StoredPanel {
public:
  static constexpr int kSlices = kStepSlices;

  StoredPanel() = default;
  __device__ StoredPanel(const char *stage, const Format &, unsigned first_row, int index, int lane)
      : rows_(shared_address(stage) + (first_row + index * packing::kPanelRows) * kStepBytes),
        lane_(lane) {
    constexpr Shape kShape = shape_of(WeightKind::e4m3, kVariant);
    const auto *scales = reinterpret_cast<const float *>(stage + kShape.scales_offset());
    scale_ = scales[kShape.routes + first_row / kShape.box_rows] * E4m3Operands::kMakeUp;
  }

  __device__ Fragment read(int slice) const { return read_slice(rows_, slice, lane_); }
  // For the products of a slice, in the upper or the lower row.
  __device__ float scale(int /*slice*/, int /*half*/) const { return scale_; }

private:
  uint32_t rows_;
  int lane_;
  float scale_;
};

// Likewise, from two steps of four-bit weights.
template <class Expander, int kVariant> class ExpandedPanel {
public:
  static constexpr int kSlices = Expander::kGroups;

  ExpandedPanel() = default;
  __device__ ExpandedPanel(const char *stage, const Format &format, unsigned first_row, int index,
                           int lane)
      : format_(format) {
    using namespace packing;
    constexpr int kRecordsOffset = shape_of(WeightKind::expanded, kVariant).records_offset();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int slot = (first_row / kPanelRows + index) * 2 + step;
      const char *record = stage + kRecordsOffset + slot * kMostRecordBytes + (lane & ~3);
      words_[step] =
          *reinterpret_cast<const uint4 *>(stage + slot * kValueBytes + lane * kPieceBytes);
      scales_[step] = has_record(format, step) ? Expander::read(format, record) : scales_[0];
    }
  }

  __device__ Fragment read(int slice) const {
    const uint4 &words = words_[slice / 2];
    return slice % 2 == 0 ? Expander::expand(words.x, words.y, scales_[slice / 2], 0)
                          : Expander::expand(words.z, words.w, scales_[slice / 2], 1);
  }

  __device__ float scale(int slice, int half) const {
    return Expander::scale(format_, scales_[slice / 2], slice % 2, half) *
           (Expander::kMakeUp * E4m3Operands::kMakeUp);
  }

private:
  Format format_;
  uint4 words_[2];
  typename Expander::Scales scales_[2];
};

template <class Operands, int kVariant>
using E4m3Panel = std::conditional_t<kIsPacked<Operands>, ExpandedPanel<Operands, kVariant>,
                                     StoredPanel<kVariant>>;

} // namespace moekern::cuda::sm80
