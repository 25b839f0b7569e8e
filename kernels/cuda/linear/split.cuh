// The dense GEMM for small tiles. Each of 16 warps multiplies the whole tile over one segment of K,
// loading straight into registers, and the segments' sums meet in shared memory.
#pragma once

#include "kernels/cuda/linear/block.cuh"

namespace moekern::cuda::linear {

constexpr int kSplitThreads = kMostSegments * kWarpSize;

template <Operands kOperands, int kIndex> struct Split {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kRows = kVariant.rows;
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kRowGroups = kRows / kGroup;
  static constexpr int kTokenGroups = kTokens / kGroup;
  static constexpr int kSegmentSums = kTokens * sums_stride(kRows);
  static constexpr size_t kSharedBytes = kMostSegments * kSegmentSums * sizeof(float);
  static constexpr bool kGathers = kVariant.algorithm == Algorithm::gathered;
  static constexpr bool kJoins = kVariant.algorithm == Algorithm::joint;
  // Small tiles leave half of the SM to the next launch, so that its prefetch overlaps this one.
  static constexpr int kResident = kTokenGroups == 1 ? 2 : 1;
  // What is left for loads beside the sums, the addresses, and splitting f32 or shuffling.
  static constexpr int kLoadRegisters = kResident == 1
                                            ? 80 - kRows * kTokens / kWarpSize
                                            : (weights_of(kOperands) == DType::f32      ? 36
                                               : in_halves(kOperands) && kRowGroups > 1 ? 32
                                                                                        : 40);
  static constexpr int kKtileRegisters =
      (kJoins ? kPieceBytes : sizeof(Ktile<kOperands, kRowGroups, kTokenGroups>)) /
      sizeof(uint32_t);
  static constexpr int kInFlight = kGathers ? 1 : kLoadRegisters / kKtileRegisters;
};

// A piece, of which only the first `bytes` exist. The rest are zeros.
template <class Element> __device__ uint4 gather_piece(const char *address, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int byte = 0; byte < kPieceBytes; byte += sizeof(Element)) {
    const uint32_t value = byte < bytes ? *reinterpret_cast<const Element *>(address + byte) : 0;
    words[byte / 4] |= value << (byte % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <bool kGathers, int kElementBytes>
__device__ uint4 load_piece(bool wanted, const char *address, int bytes) {
  if constexpr (kGathers) {
    using Element = std::conditional_t<kElementBytes == 4, uint32_t,
                                       std::conditional_t<kElementBytes == 2, uint16_t, uint8_t>>;
    return gather_piece<Element>(address, wanted ? bytes : 0);
  } else {
    return load_if(wanted && bytes > 0, address);
  }
}

template <Operands kOperands, int kIndex>
__global__ void __launch_bounds__(kSplitThreads, Split<kOperands, kIndex>::kResident)
    split(const __grid_constant__ Params params) {
  using Shape = Split<kOperands, kIndex>;
  constexpr int kPieces = weight_pieces(kOperands);
  constexpr int kWeightBytes = size_of(weights_of(kOperands));
  constexpr int kRoundBytes = Shape::kInFlight * kKtileBytes;
  extern __shared__ float segment_sums[];
  allow_next_kernel();
  const Block block(params);
  block.prefetch<kOperands, kSplitThreads>();

  const int segment = warp_index();
  const int begin = segment * params.plan.segment_bytes;
  const int lane_byte = piece_in_ktile() * kPieceBytes;
  const char *weights[Shape::kRowGroups];
  const char *tokens[Shape::kTokenGroups];
#pragma unroll
  for (int group = 0; group < Shape::kRowGroups; ++group) {
    weights[group] =
        block.weights<kOperands>(group * kGroup + row_in_group()) + (begin + lane_byte) * kPieces;
  }
#pragma unroll
  for (int group = 0; group < Shape::kTokenGroups; ++group) {
    tokens[group] = block.token<kOperands>(group * kGroup + row_in_group()) + begin + lane_byte;
  }
  // Joined, the tokens follow the rows, and that one group is both operands of each MMA.
  const int first_column = Shape::kJoins ? block.rows() : 0;
  if (Shape::kJoins && row_in_group() >= first_column) {
    weights[0] = block.token<kOperands>(row_in_group() - first_column) + begin + lane_byte;
  }
  const int rows_left = block.rows() + (Shape::kJoins ? block.tokens() : 0) - row_in_group();
  const int tokens_left = block.tokens() - row_in_group();
  int left = min(params.plan.segment_bytes, params.plan.row_bytes - begin);
  warm_up(params);
  wait_for_previous_kernel();
  block.fetch_factors();

  Sums<Shape::kRowGroups, Shape::kTokenGroups> sums;
#pragma unroll 1
  for (; left > 0; left -= kRoundBytes) {
    Ktile<kOperands, Shape::kRowGroups, Shape::kTokenGroups> ktiles[Shape::kInFlight];
#pragma unroll
    for (int i = 0; i < Shape::kInFlight; ++i) {
      const int offset = i * kKtileBytes;
      const int bytes = left - lane_byte - offset;
#pragma unroll
      for (int slot = 0; slot < Shape::kRowGroups * kPieces; ++slot) {
        const int group = slot / kPieces;
        const int skipped = slot % kPieces * kPieceBytes;
        ktiles[i].weights[group][slot % kPieces] = load_piece<Shape::kGathers, kWeightBytes>(
            group * kGroup < rows_left, weights[group] + offset * kPieces + skipped,
            Shape::kGathers ? bytes * kPieces - skipped : bytes);
      }
#pragma unroll
      for (int group = 0; group < (Shape::kJoins ? 0 : Shape::kTokenGroups); ++group) {
        ktiles[i].tokens[group] = load_piece<Shape::kGathers, kWeightBytes / kPieces>(
            group * kGroup < tokens_left, tokens[group] + offset, bytes);
      }
    }
    __syncwarp(); // keeps every load ahead of the first MMA
#pragma unroll
    for (int i = 0; i < Shape::kInFlight; ++i) {
      // This branch also keeps ptxas from putting loads off until after the first shuffles.
      if (Shape::kJoins && i % 2 == 0 && static_cast<int>(whole(i * kKtileBytes)) >= left) {
        break;
      }
      auto &ktile = ktiles[i];
#pragma unroll
      for (auto &pieces : ktile.weights) {
        pieces[0] = own_values<kOperands>(pieces[0]);
      }
#pragma unroll
      for (uint4 &piece : ktile.tokens) {
        piece = Shape::kJoins ? ktile.weights[0][0] : own_values<kOperands>(piece);
      }
      if (Shape::kJoins || i * kKtileBytes < left) {
        sums.add(ktile);
      }
    }
#pragma unroll
    for (const char *&row : weights) {
      row += kRoundBytes * kPieces;
    }
#pragma unroll
    for (const char *&row : tokens) {
      row += kRoundBytes;
    }
  }
  sums.store(segment_sums + segment * Shape::kSegmentSums, sums_stride(Shape::kRows));
  block.finish<Shape::kRows, Shape::kTokens, kMostSegments, kSplitThreads>(
      segment_sums + first_column * sums_stride(Shape::kRows));
}

} // namespace moekern::cuda::linear
