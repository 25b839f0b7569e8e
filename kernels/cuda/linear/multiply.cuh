// A warp's product over one K tile: the one place that says which k meets which slot of an
// MMA.
//
// Rows of weights and tokens come in groups of eight. Lane l holds 16 bytes of the K tile, from row
// l / 4 of each group, and each MMA takes the next four values of those. They are piece l % 4, or
// for operands in_halves a quarter of each half. Hopper's MMAs do not heed the order of their 16
// products, so those then have the bits of wgmma.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/linear/plan.h"

namespace moekern::cuda::linear {

constexpr int kGroup = 8;
constexpr int kKtilePieces = kKtileBytes / kPieceBytes;

// Pieces of weights that meet one piece of a token.
constexpr int weight_pieces(Operands operands) {
  return weights_of(operands) == DType::f32 ? 2 : 1;
}

__device__ inline int row_in_group() { return lane_index() / kKtilePieces; }
__device__ inline int piece_in_ktile() { return lane_index() % kKtilePieces; }

// The lane's values, if each lane has loaded its piece. That is faster than two loads of 8 bytes.
template <Operands kOperands> __device__ uint4 own_values(const uint4 &piece) {
  if constexpr (in_halves(kOperands)) {
    const uint32_t z = __shfl_xor_sync(kAllLanes, piece.z, 2);
    const uint32_t w = __shfl_xor_sync(kAllLanes, piece.w, 2);
    return piece_in_ktile() < 2 ? uint4{piece.x, piece.y, z, w} : uint4{z, w, piece.x, piece.y};
  } else {
    return piece;
  }
}

// Rows in shared memory for load_matrices are an odd number of K tiles apart, and their bytes'
// places are xored with this. Eight rows then take all banks. Padding by a piece would slow the
// copies.
__device__ inline int row_swizzle(int row) { return row / 2 % kKtilePieces * kPieceBytes; }

// What the lane gives load_matrices for the first K tile of the group that starts at row `first`.
// Lanes past the last of `count` rows read that again, into sums that nobody uses.
__device__ inline uint32_t swizzled_group(uint32_t rows, int pitch, int first, int count) {
  const int row = min(first + lane_index() % kGroup, count - 1);
  return rows + row * pitch + (lane_index() / kGroup * kPieceBytes ^ row_swizzle(row));
}

// Values 4 * step and the next three of a piece, as 16 bits each.
template <Operands kOperands> __device__ uint2 operand(const uint4 &piece, int step) {
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
  if constexpr (kOperands == Operands::e4m3) {
    return widen_e4m3(words[step]);
  } else {
    return {words[2 * step], words[2 * step + 1]};
  }
}

// The leading bf16 of two f32 values, which keep the rest. Three terms use up all 24 bits.
__device__ inline uint32_t take_term(uint32_t &low, uint32_t &high) {
  const uint32_t pair = __byte_perm(low, high, 0x7632);
  low = __float_as_uint(__fsub_rn(__uint_as_float(low), Half{}.high(low)));
  high = __float_as_uint(__fsub_rn(__uint_as_float(high), Half{}.high(high)));
  return pair;
}

// Four f16 values as two terms of bf16, which have room for all 11 bits.
__device__ inline void split_f16(const uint2 &pairs, uint2 &leading, uint2 &rest) {
  const auto split = [](uint32_t pair, uint32_t &first, uint32_t &second) {
    constexpr Half kF16{true};
    uint32_t low = __float_as_uint(kF16.low(pair));
    uint32_t high = __float_as_uint(kF16.high(pair));
    first = take_term(low, high);
    second = take_term(low, high);
  };
  split(pairs.x, leading.x, rest.x);
  split(pairs.y, leading.y, rest.y);
}

template <Operands kOperands, int kRowGroups, int kTokenGroups> struct Ktile {
  uint4 weights[kRowGroups][weight_pieces(kOperands)];
  uint4 tokens[kTokenGroups];

  // For f32, each call gives the next term.
  __device__ uint2 take_weights(int group, int step) {
    if (group >= kRowGroups) {
      uint2 unused{};
      if constexpr (in_halves(kOperands)) {
        asm volatile("" : "=r"(unused.x), "=r"(unused.y)); // any registers, with no move
      }
      return unused;
    }
    if constexpr (weights_of(kOperands) == DType::f32) {
      uint4 &rest = weights[group][step];
      return {take_term(rest.x, rest.y), take_term(rest.z, rest.w)};
    } else if constexpr (size_of(weights_of(kOperands)) == 2 && kTokenGroups > 1) {
      const uint2 values = operand<kOperands>(weights[group][0], step);
      // An MMA wants two rows' words in alternate registers. The compiler would move them there
      // anew for each MMA, but it keeps a copy that it cannot see through.
      return {whole(values.x), whole(values.y)};
    } else {
      return operand<kOperands>(weights[group][0], step);
    }
  }
};

// Floats between two tokens' sums in shared memory. The padding spreads a warp over all banks.
constexpr int sums_stride(int rows) { return rows + 4; }

template <int kRowGroups, int kTokenGroups> struct Sums {
  static constexpr int kPairs = ceil_div(kRowGroups, 2);

  float values[kPairs][kTokenGroups][4] = {};

  template <Operands kOperands>
  __device__ void add(Ktile<kOperands, kRowGroups, kTokenGroups> ktile) {
    constexpr int kSteps = kOperands == Operands::e4m3 ? 4 : 2;
    constexpr int kTerms = weights_of(kOperands) == DType::f32 ? 3 : 1;
#pragma unroll
    for (int pass = 0; pass < kSteps * kTerms; ++pass) {
      const int step = pass / kTerms;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint2 upper = ktile.take_weights(2 * pair, step);
        const uint2 lower = ktile.take_weights(2 * pair + 1, step);
#pragma unroll
        for (int group = 0; group < kTokenGroups; ++group) {
          uint2 column = operand<kOperands>(ktile.tokens[group], step);
          if constexpr (kOperands == Operands::f32_by_f16) {
            uint2 leading;
            split_f16(uint2{column}, leading, column);
            mma<false>(values[pair][group], upper, lower, leading);
          }
          mma<kOperands == Operands::e4m3 || kOperands == Operands::f16>(values[pair][group], upper,
                                                                         lower, column);
        }
      }
    }
  }

  // Calls visit(row, token, pair, group, index) for each value, counting from the lane's first.
  template <class Visit> __device__ static void for_each(Visit visit) {
#pragma unroll
    for (int rows = 0; rows < kRowGroups; ++rows) {
#pragma unroll
      for (int i = 0; i < 2 * kTokenGroups; ++i) {
        visit(rows * kGroup, i / 2 * kGroup + i % 2, rows / 2, i / 2, rows % 2 * 2 + i % 2);
      }
    }
  }

  // Adds a finished segment, and clears it for the next.
  __device__ void fold(Sums &segment) {
    for_each([&](int, int, int pair, int group, int index) {
      float &total = values[pair][group][index];
      total = __fadd_rn(total, segment.values[pair][group][index]);
    });
    segment = {};
  }

  // To sums[token * stride + row].
  __device__ void store(float *sums, int stride) const {
    float *const own = sums + 2 * piece_in_ktile() * stride + row_in_group();
    for_each([&](int row, int token, int pair, int group, int index) {
      own[token * stride + row] = values[pair][group][index];
    });
  }
};

} // namespace moekern::cuda::linear
