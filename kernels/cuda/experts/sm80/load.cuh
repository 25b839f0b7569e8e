// The copies that fill a stage of the portable GEMM. Rows that are absent keep what was there,
// which reaches only sums that are never stored. Outside K, both operands are zero. Fills count the
// stages' worth of K, and none past the last copies anything.
#pragma once

#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/experts/routes.cuh"
#include "kernels/cuda/experts/sm80/pass.h"
#include "kernels/cuda/formats/blocks.cuh"

#include <type_traits>

namespace moekern::cuda::sm80 {

// Routes of one expert, at one column.
struct Work {
  int expert; // within its bank
  int first;
  int count;
  int first_channel;

  constexpr int first_row(const Pass &pass, int box, int box_rows) const {
    return first_channel + (pass.gated ? 0 : box * box_rows);
  }
};

// Opaque, or all that the start and the end of a turn compute from it would hold registers between.
__device__ inline unsigned own_thread() { return opaque(threadIdx.x); }

// A thread's piece in rows of kStepBytes, which the block copies a few at a time.
struct OwnPiece {
  unsigned thread = own_thread();

  __device__ int row() const { return thread / kStepPieces; }
  __device__ int byte() const { return thread % kStepPieces * kPieceBytes; }
  __device__ uint32_t place(char *stage) const {
    return shared_address(stage) + swizzled(row(), thread % kStepPieces);
  }
};

// What there is to copy of a piece. Only a shard that cuts a scale block starts late.
template <bool kCuts> __device__ int bytes_at(const Activations &input, int byte) {
  return (kCuts ? input.holds(byte) : byte < input.row_bytes) ? kPieceBytes : 0;
}

// Weights that are used where they lie.
template <WeightKind kKind, int kVariant> class RowLoader {
public:
  __device__ RowLoader(const Params &params, const Work &work, const OwnPiece &own, int)
      : params_(params), own_(own) {
    const Pass &pass = params.pass;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const Weights &source = params.boxes[box];
      // Negative before a shard's start.
      const int row =
          work.first_row(pass, box, kBoxRows) + own.row() - (kCuts ? pass.first_row : 0);
      const unsigned rows = pass.channels - (kCuts ? pass.first_row : 0);
      sources_[box] = source.data + work.expert * source.expert_stride +
                      int64_t{row} * source.row_stride +
                      (own.byte() - (kCuts ? pass.first_col : 0));
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        present_ |= (static_cast<unsigned>(row + i * kRowsAtOnce) < rows) << (box * kCopies + i);
      }
    }
  }

  __device__ void copy(char *stage, int fill, const Format &) const {
    const Pass &pass = params_.pass;
    const unsigned present = fill * kSpan < pass.steps ? present_ : 0;
    const int bytes = bytes_at<kCuts>(pass.input, (fill * kStepBytes + own_.byte()) * kSpan);
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      // Opaque, so that each copy takes one instruction for its address and one for its predicate.
      const char *source = opaque(sources_[box] + static_cast<unsigned>(fill * kStepBytes));
#pragma unroll
      for (int i = box * kCopies; i < (box + 1) * kCopies; ++i) {
        if (i > box * kCopies) {
          source = opaque(source + int64_t{params_.boxes[box].row_stride} * kRowsAtOnce);
        }
        copy_16_if(opaque(present & 1U << i) != 0, own_.place(stage) + i * kRowsAtOnce * kStepBytes,
                   source, bytes);
      }
    }
  }

private:
  static constexpr int kBoxRows = shape_of(kKind, kVariant).box_rows;
  static constexpr int kSpan = shape_of(kKind, kVariant).span;
  static constexpr bool kCuts = shape_of(kKind, kVariant).scaled();
  static constexpr int kRowsAtOnce = shape_of(kKind, kVariant).threads() / kStepPieces;
  static constexpr int kCopies = kBoxRows / kRowsAtOnce; // for each box

  const Params &params_;
  OwnPiece own_;
  const char *sources_[2];
  unsigned present_ = 0; // a bit for each copy, if its row exists
};

// The panels that a warp multiplies, which lie in one box.
template <WeightKind kKind, int kVariant> struct WarpPanels {
  static constexpr int kBoxRows = shape_of(kKind, kVariant).box_rows;
  static constexpr int kRows = shape_of(kKind, kVariant).row_groups() * packing::kPanelRows;

  __device__ WarpPanels(const Params &params, const Work &work, unsigned warp)
      : source(params.boxes[warp * kRows / kBoxRows]),
        row(work.first_row(params.pass, warp * kRows / kBoxRows, kBoxRows) +
            warp * kRows % kBoxRows) {}

  __device__ const char *start(const Work &work, int panel) const {
    return source.data + work.expert * source.expert_stride +
           int64_t{row / packing::kPanelRows + panel} * source.row_stride;
  }

  const Weights &source;
  int row; // the first
};

// Four-bit weights. A warp copies the panels that it multiplies. Every step
// gets the record that applies to it, so that a stage is laid out alike for all formats.
template <WeightKind kKind, int kVariant> class PanelLoader {
public:
  __device__ PanelLoader(const Params &params, const Work &work, const OwnPiece &own, int warp)
      : params_(params), lane_(own.thread % kWarpSize), first_slot_(warp * kPanels * kSpan) {
    const WarpPanels<kKind, kVariant> panels(params, work, warp);
    rows_left_ = params.pass.channels - panels.row;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      sources_[panel] = panels.start(work, panel) + lane_ * kPieceBytes;
    }
  }

  __device__ void copy(char *stage, int fill, const Format &format) const {
    using namespace packing;
    constexpr int kRecordsOffset = shape_of(kKind, kVariant).records_offset();
    constexpr int kRecordLanes = 8;
    static_assert(kSpan * kRecordLanes <= kWarpSize &&
                  kMostRecordBytes <= kRecordLanes * kPieceBytes);
    const int steps_left = steps() - fill * kSpan;
    // Offsets repeat from every even step.
    const int odd = fill & kSpan & 1;
    const unsigned start = four_bit_offset(format, 2) * (static_cast<unsigned>(fill) * kSpan / 2);
    const int own_step = kSpan > 1 ? lane_ / kRecordLanes : 0;
    const int own_byte = (kSpan > 1 ? lane_ % kRecordLanes : lane_) * kPieceBytes;
    const int record = four_bit_offset(format, (odd + own_step) & (format.coarse ? ~1 : ~0)) +
                       own_byte - lane_ * kPieceBytes;
    const uint32_t values = shared_address(stage) + first_slot_ * kValueBytes + lane_ * kPieceBytes;
    const uint32_t records = shared_address(stage) + kRecordsOffset +
                             (first_slot_ + own_step) * kMostRecordBytes + own_byte;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool wanted = steps_left > 0 && panel * kPanelRows < rows_left_;
      const char *source = sources_[panel] + start;
      copy_16_if(wanted && own_step < kSpan && own_byte < record_bytes(format),
                 records + panel * kSpan * kMostRecordBytes, source + record,
                 kSpan == 1 || own_step < steps_left ? kPieceBytes : 0);
#pragma unroll
      for (int step = 0; step < kSpan; ++step) {
        copy_16_if(wanted, values + (panel * kSpan + step) * kValueBytes,
                   source + (four_bit_offset(format, odd + step + 1) - kValueBytes),
                   step == 0 || step < steps_left ? kPieceBytes : 0);
      }
    }
  }

private:
  static constexpr int kPanels = shape_of(kKind, kVariant).row_groups();
  static constexpr int kSpan = shape_of(kKind, kVariant).panel_span();

  __device__ int steps() const { // of a panel
    return kKind == WeightKind::expanded
               ? ceil_div<unsigned>(params_.pass.input.row_bytes, packing::kStepCols)
               : params_.pass.steps;
  }

  const Params &params_;
  int lane_;
  int first_slot_;
  int rows_left_;
  const char *sources_[kPanels];
};

// Lossless weights and packed blocks. Here too a warp copies the panels that it multiplies.
template <int kVariant> class WideLoader {
public:
  __device__ WideLoader(const Params &params, const Work &work, const OwnPiece &own, int warp)
      : params_(params), own_byte_(own.thread % kWarpSize * kPieceBytes),
        place_(warp * kPanels * kFillBytes + own_byte_) {
    const WarpPanels<WeightKind::wide, kVariant> panels(params, work, warp);
    rows_left_ = params.pass.channels - panels.row;
    overflow_ = panels.source.overflow(work.expert, params.pass.channels);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      sources_[panel] = panels.start(work, panel) + own_byte_;
    }
  }

  __device__ void copy(char *stage, int fill, const Format &format) const {
    constexpr int kRunBytes = kWarpSize * kPieceBytes;
    const int step_bytes = packing::step_offset(format, 1);
    const int fill_bytes = kSpan * step_bytes;
    const int bytes_left = (params_.pass.steps - fill * kSpan) * step_bytes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool wanted = bytes_left > 0 && panel * packing::kPanelRows < rows_left_;
      const char *source = sources_[panel] + static_cast<unsigned>(fill) * fill_bytes;
#pragma unroll
      for (int byte = 0; byte < kFillBytes && byte < fill_bytes; byte += kRunBytes) {
        copy_16_if(wanted && (byte + kRunBytes <= fill_bytes || byte + own_byte_ < fill_bytes),
                   shared_address(stage) + place_ + panel * kFillBytes + byte, source + byte,
                   kSpan == 1 || byte + own_byte_ < bytes_left ? kPieceBytes : 0);
      }
    }
  }

  __device__ const packing::Overflow &overflow() const { return overflow_; }

private:
  static constexpr int kPanels = shape_of(WeightKind::wide, kVariant).row_groups();
  static constexpr int kSpan = shape_of(WeightKind::wide, kVariant).span;
  static constexpr int kFillBytes = kSpan * packing::kLosslessStepBytes; // a panel has room for

  const Params &params_;
  int own_byte_;
  int place_; // in a stage
  int rows_left_;
  packing::Overflow overflow_;
  const char *sources_[kPanels];
};

// Blocks, whose chunks take turns in two places. A warp copies the panels that it multiplies, and
// reads them too.
template <int kVariant> class BlockLoader {
public:
  __device__ BlockLoader(const Params &params, const Work &work, const OwnPiece &own, int warp)
      : params_(params), panels_(params, work, warp), expert_(work.expert),
        lane_(own.thread % kWarpSize), first_panel_(warp * kPanels) {}

  __device__ void copy(char *, int fill, const Format &) const {
    const Chunks &chunks = params_.chunks;
    const int rows_left = params_.pass.channels - panels_.row;
    if ((fill & (chunks.steps - 1)) != 0 || fill >= params_.pass.steps || rows_left <= 0) {
      return;
    }
    const Weights &source = panels_.source;
    const int index = fill >> (__ffs(chunks.steps) - 1);
    const PanelChunk chunk(
        chunks,
        address_now(source.data + expert_ * source.expert_stride, panels_.row, source.row_stride),
        index * chunks.bytes, params_.row_bytes, params_.pass.input.row_bytes % kStepBytes != 0);
#pragma unroll 1
    for (int offset = lane_ * kPieceBytes; offset < chunks.panel_bytes();
         offset += kWarpSize * kPieceBytes) {
      const ChunkPiece piece(chunks, source.row_stride, offset);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int row = panel * packing::kPanelRows;
        copy_16_if(chunk.wants(piece) && row < rows_left, place(index, panel) + offset,
                   address_now(piece.source(chunk.first), row, source.row_stride),
                   chunk.bytes_of(piece));
      }
    }
  }

  // Once the step's stage has landed.
  template <int kCount>
  __device__ __forceinline__ void read(unsigned step, StepCodes (&codes)[kCount]) const {
    const Pass &pass = params_.pass;
    visit_blocks(
        pass.format.layout, [&]<Layout kLayout>() __attribute__((always_inline)) {
          constexpr Chunks kChunks = gemm_chunks_of(kBlocksOf<kLayout>);
          const int index = step / kChunks.steps;
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            const int row = panels_.row + panel * packing::kPanelRows;
            BlockReader reader(panels_.source, expert_, row < pass.channels ? row : 0,
                               pass.input.row_bytes / 2, opaque(lane_));
            reader.open<kLayout>(kChunks, index, opaque(place(index, panel)));
            codes[panel] = reader.read<kLayout>(step % kChunks.steps);
          }
        });
  }

private:
  static constexpr int kPanels = shape_of(WeightKind::blocks, kVariant).row_groups();

  __device__ uint32_t place(unsigned chunk, int panel) const {
    constexpr Shape kShape = shape_of(WeightKind::blocks, kVariant);
    alignas(128) extern __shared__ char stages[];
    return shared_address(stages) + kShape.chunk_offset(chunk % 2) +
           (first_panel_ + panel) * packing::kPanelRows * kMostGemmPitch;
  }

  const Params &params_;
  WarpPanels<WeightKind::blocks, kVariant> panels_;
  int expert_;
  unsigned lane_;
  int first_panel_;
};

template <WeightKind kKind, int kVariant>
using WeightLoader = std::conditional_t<
    has_four_bits(kKind), PanelLoader<kKind, kVariant>,
    std::conditional_t<kKind == WeightKind::wide, WideLoader<kVariant>,
                       std::conditional_t<kKind == WeightKind::blocks, BlockLoader<kVariant>,
                                          RowLoader<kKind, kVariant>>>>;

// The routes' rows, and all scales that are not packed. Made after the wait for the previous
// kernel.
template <WeightKind kKind, int kVariant> class TokenLoader {
public:
  __device__ TokenLoader(const Params &params, const Work &work, const OwnPiece &own)
      : params_(params), work_(work), own_(own) {
    const Activations &input = params.pass.input;
    find_rows<kRowsAtOnce>(params.job, input, work, own.row(), rows_);
    if constexpr (kScaled) {
      int row[1] = {-1};
      if constexpr (kRouteScales > 0) {
        find_rows<1>(params.job, input, work, static_cast<int>(own.thread), row);
      }
      if (brings_box_scales() && !params.converts_scales) {
        const Weights &weights = params.boxes[own_box()];
        scales_ = static_cast<const float *>(weights.scales.data) + first_box_scale();
        scale_stride_ = weights.scale_col_stride;
      } else if (row[0] >= 0) {
        scales_ = input.scale(row[0], 0);
        scale_stride_ = input.scale_block_stride;
      }
    }
  }

  __device__ void copy(char *stage, int fill) const {
    constexpr Shape kShape = shape_of(kKind, kVariant);
    const Activations &input = params_.pass.input;
    const bool exists = fill * kShape.span < params_.pass.steps;
    const int byte = fill * kShape.span * kStepBytes + own_.byte();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const char *source = address_now(input.data + byte, rows_[i], input.stride);
#pragma unroll
      for (int step = 0; step < kShape.span; ++step) {
        copy_16_if(exists && rows_[i] >= 0,
                   shared_address(stage) + own_place() + kShape.routes_offset(step) +
                       i * kCopyBytes,
                   source + step * kStepBytes, bytes_at<kScaled>(input, byte + step * kStepBytes));
      }
    }
    if constexpr (kScaled) {
      float *scale = reinterpret_cast<float *>(stage + kShape.scales_offset()) + own_.thread;
      copy_4_if(exists && scales_ != nullptr, scale,
                address_now(reinterpret_cast<const char *>(scales_), fill * sizeof(float),
                            scale_stride_));
      if (params_.converts_scales && exists && brings_box_scales()) {
        *scale = converted_scale(fill);
      }
    }
  }

  // Turns the pieces that this thread has copied into f16. The first pair of each word stays in the
  // piece's place, and the second goes eight rows further on.
  __device__ void widen(char *stage) const {
    constexpr int kOffset = shape_of(kKind, kVariant).routes_offset();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      auto *piece = reinterpret_cast<uint4 *>(stage + own_place() + kOffset + i * kCopyBytes);
      const uint4 words = *piece;
      const uint2 pairs[] = {widen_e4m3_small(words.x), widen_e4m3_small(words.y),
                             widen_e4m3_small(words.z), widen_e4m3_small(words.w)};
      piece[0] = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
      piece[kGroup * kStepPieces] = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
    }
  }

private:
  static constexpr bool kScaled = shape_of(kKind, kVariant).scaled();
  static constexpr int kRouteScales = shape_of(kKind, kVariant).route_scales();
  static constexpr int kRowsAtOnce = shape_of(kKind, kVariant).threads() / kStepPieces;
  static constexpr int kCopies = shape_of(kKind, kVariant).routes / kRowsAtOnce;
  static constexpr bool kWidens = shape_of(kKind, kVariant).widens_tokens;
  static constexpr int kCopyBytes = (kWidens ? 2 : 1) * kRowsAtOnce * kStepBytes;

  __device__ int own_place() const {
    return swizzled(kWidens ? widened_row(own_.row()) : own_.row(), own_.thread % kStepPieces);
  }

  // The threads after those with routes bring the scales of a box each.
  __device__ unsigned own_box() const { return opaque(own_.thread) - kRouteScales; }
  __device__ bool brings_box_scales() const { return !has_panels(kKind) && own_box() < 2; }

  __device__ int64_t first_box_scale() const {
    constexpr int kBoxRows = shape_of(kKind, kVariant).box_rows;
    const int row = work_.first_row(params_.pass, own_box(), kBoxRows);
    return params_.boxes[own_box()].first_scale(work_.expert, min(row, params_.pass.channels - 1));
  }

  __device__ float converted_scale(int block) const {
    const Weights &weights = params_.boxes[own_box()];
    return weights.scales.present()
               ? load_value(weights.scales.data, weights.scales.dtype,
                            first_box_scale() + block * weights.scale_col_stride)
               : 1.0F;
  }

  const Params &params_;
  const Work &work_;
  OwnPiece own_;
  int rows_[kCopies];
  const float *scales_ = nullptr; // those that this thread copies, if any
  int scale_stride_ = 0;
};

} // namespace moekern::cuda::sm80
