// The copies that fill a stage of the portable GEMM. Rows that are absent keep what was there,
// which reaches only sums that are never stored. Past the end of K, both operands are zero.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/routes.cuh"
#include "kernels/cuda/sm80/pass.h"

namespace moekern::cuda::sm80 {

// Routes of one expert, at one column.
struct Work {
  int expert; // within its bank
  int first;
  int count;
  int first_channel;
};

// Opaque, or all that the start and the end of a turn compute from it would hold registers between.
__device__ inline unsigned own_thread() { return opaque(threadIdx.x); }

template <DType kWeights, int kVariant> class Loader {
public:
  __device__ Loader(const Params &params, const Work &work) : params_(params), work_(work) {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const BoxSource &source = params.boxes[box];
      const int row = first_row(box) + own_row();
      weights_[box] = source.data + work.expert * source.expert_stride +
                      int64_t{row} * source.row_stride + own_byte();
      rows_left_[box] = params.pass.channels - row;
    }
  }

  // Comes before copy_tokens, and after the wait for the previous kernel.
  __device__ void find_tokens() {
    const Activations &input = params_.pass.input;
    find_rows<kRowsAtOnce>(params_.job, input, work_, own_row(), token_rows_);
    if constexpr (kScaled) {
      const int thread = static_cast<int>(thread_);
      int row[1];
      find_rows<1>(params_.job, input, work_, thread, row);
      if (const int box = thread - kRoutes; box == 0 || box == 1) {
        const WeightTerms &terms = params_.boxes[box].terms;
        scales_ = terms.first_scale(work_.expert, min(first_row(box), params_.pass.channels - 1));
        scale_stride_ = terms.scale_col_stride;
      } else if (row[0] >= 0) {
        scales_ = input.scale(row[0], 0);
        scale_stride_ = input.scale_block_stride;
      }
    }
  }

  // Neither copies anything past the last step.
  __device__ void copy_weights(char *stage, int step) const {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
#pragma unroll
      for (int row = 0; row < kBoxRows; row += kRowsAtOnce) {
        copy_16_if(
            has(step) && row < rows_left_[box],
            own_place(stage) + (box * kBoxRows + row) * kStepBytes,
            address_now(weights_[box] + step * kStepBytes, row, params_.boxes[box].row_stride),
            bytes_at(step));
      }
    }
  }

  // With all scales.
  __device__ void copy_tokens(char *stage, int step) const {
    const Activations &input = params_.pass.input;
    const char *start = input.data + own_byte() + step * kStepBytes;
#pragma unroll
    for (int i = 0; i < kRoutes / kRowsAtOnce; ++i) {
      copy_16_if(has(step) && token_rows_[i] >= 0,
                 own_place(stage) + (2 * kBoxRows + i * kRowsAtOnce) * kStepBytes,
                 address_now(start, token_rows_[i], input.stride), bytes_at(step));
    }
    if constexpr (kScaled) {
      constexpr int kOffset = shape_of(kWeights, kVariant).scales_offset();
      copy_4_if(has(step) && scales_ != nullptr, stage + kOffset + thread_ * sizeof(float),
                scales_ + int64_t{step} * scale_stride_);
    }
  }

private:
  static constexpr int kBoxRows = shape_of(kWeights, kVariant).box_rows;
  static constexpr int kRoutes = shape_of(kWeights, kVariant).routes;
  static constexpr bool kScaled = shape_of(kWeights, kVariant).scaled;
  static constexpr int kRowsAtOnce = shape_of(kWeights, kVariant).threads() / kStepPieces;

  __device__ int own_row() const { return thread_ / kStepPieces; }
  __device__ int own_byte() const { return thread_ % kStepPieces * kPieceBytes; }
  __device__ uint32_t own_place(char *stage) const {
    return shared_address(stage) + swizzled(own_row(), thread_ % kStepPieces);
  }

  __device__ int first_row(int box) const {
    return work_.first_channel + (params_.pass.gated ? 0 : box * kBoxRows);
  }
  __device__ bool has(int step) const { return step < params_.pass.steps; }
  __device__ int bytes_at(int step) const {
    return step * kStepBytes + own_byte() < params_.pass.input.row_bytes ? kPieceBytes : 0;
  }

  const Params &params_;
  const Work &work_;
  unsigned thread_ = own_thread();
  const char *weights_[2];
  int rows_left_[2];
  int token_rows_[kRoutes / kRowsAtOnce];
  const float *scales_ = nullptr; // those that this thread copies, if any
  int scale_stride_ = 0;
};

} // namespace moekern::cuda::sm80
