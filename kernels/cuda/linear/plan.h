// How a dense GEMM is cut up, as a pure function of the call and the SM count.
//
// K is read in tiles, and a run of these K tiles is a segment. Every kernel chains MMAs through a
// segment from zero, and adds the segments' sums in ascending order. Segments depend on K and the
// dtype alone, so the choice of kernel and tile changes no bit.
#pragma once

#include "kernels/calls.h"

#include <algorithm>

namespace moekern::cuda::linear {

constexpr int kPieceBytes = 16;              // what a lane loads at once
constexpr int kKtileBytes = 4 * kPieceBytes; // of a token; f32 weights have twice as many
constexpr int kMostSegments = 16;
constexpr int kMostStagedBytes = 204 * 1024;

// Of a token whose row has `row_bytes`. wgmma takes the K tiles of 16-bit weights in pairs.
constexpr int segment_bytes(int row_bytes, int weight_bytes) {
  constexpr int kFewestKtiles = 4; // each segment costs the tiled kernel a round of additions
  const int ktiles = std::max(ceil_div(row_bytes, kKtileBytes * kMostSegments), kFewestKtiles);
  return round_up(ktiles, weight_bytes == 2 ? 2 : 1) * kKtileBytes;
}

// Whether rows are whole aligned pieces.
inline bool in_pieces(const void *data, DType dtype, int cols, int64_t stride) {
  return reinterpret_cast<uintptr_t>(data) % kPieceBytes == 0 &&
         cols * size_of(dtype) % kPieceBytes == 0 && stride * size_of(dtype) % kPieceBytes == 0;
}

inline bool in_pieces(const Matrix &matrix) {
  return in_pieces(matrix.data, matrix.dtype, matrix.cols, matrix.row_stride);
}

inline bool in_pieces(const Rows &rows) {
  return in_pieces(rows.data, rows.dtype, rows.cols, rows.stride);
}

inline bool all_in_pieces(const LinearCall &call) {
  return in_pieces(call.input) && in_pieces(call.matrix) &&
         (!call.up.present() || in_pieces(call.up));
}

constexpr bool is_settled(const LinearCall &call) {
  return call.matrix.settled && (call.up.settled || !call.up.present());
}

// The dtype of both weights and input, or of each.
enum class Operands { bf16, f16, e4m3, f32_by_bf16, f32_by_f16 };

constexpr DType weights_of(Operands operands) {
  return operands == Operands::bf16   ? DType::bf16
         : operands == Operands::f16  ? DType::f16
         : operands == Operands::e4m3 ? DType::e4m3
                                      : DType::f32;
}

// Whether each MMA takes one half of a K tile, as wgmma does. Else it takes part of every piece.
constexpr bool in_halves(Operands operands) { return size_of(weights_of(operands)) == 2; }

constexpr Operands operands_of(const LinearCall &call) {
  const bool f16 = call.input.dtype == DType::f16;
  if (call.matrix.dtype == DType::f32) {
    return f16 ? Operands::f32_by_f16 : Operands::f32_by_bf16;
  }
  return call.matrix.dtype == DType::e4m3 ? Operands::e4m3 : f16 ? Operands::f16 : Operands::bf16;
}

enum class Algorithm {
  split,    // a warp for each segment, loading straight into registers
  joint,    // the same, but rows and tokens together are eight at most, and share each load
  staged,   // as split, but weights of whole K tiles wait in shared memory
  gathered, // as split, one element at a time, for rows that are not whole aligned pieces
  tiled     // all warps walk K together, through shared memory
};

struct Variant {
  Algorithm algorithm;
  int rows; // of weights that a block can hold, gate and up together
  int tokens;
  int ktile_cycles; // a block's time for a K tile of bf16, given enough bandwidth

  // Splitting both operands takes more registers than the tallest tiles have left.
  constexpr bool takes(Operands operands) const {
    return algorithm == Algorithm::joint ? in_halves(operands)
                                         : operands != Operands::f32_by_f16 || rows <= 64;
  }
};

inline constexpr std::array kVariants = {
    Variant{Algorithm::staged, 8, 8, 2},      Variant{Algorithm::staged, 16, 8, 3},
    Variant{Algorithm::staged, 32, 8, 5},     Variant{Algorithm::split, 8, 8, 6},
    Variant{Algorithm::split, 16, 8, 10},     Variant{Algorithm::split, 32, 16, 20},
    Variant{Algorithm::split, 32, 32, 36},    Variant{Algorithm::gathered, 32, 16, 200},
    Variant{Algorithm::tiled, 64, 64, 400},   Variant{Algorithm::tiled, 128, 64, 580},
    Variant{Algorithm::tiled, 128, 128, 840}, Variant{Algorithm::joint, 8, 8, 4}};

// A block's outputs.
struct Tile {
  int first_channel;
  int channels;
  int first_token;
  int tokens;
};

struct Plan {
  int variant = 0;  // in kVariants
  int channels = 0; // of a whole tile, which need not fill the variant
  int tokens = 0;
  int channel_tiles = 0;
  int blocks = 0;
  int row_bytes = 0; // of a token
  int segment_bytes = 0;
  int staged_pitch = 0; // bytes between staged rows; 0 for other algorithms
  int staged_bytes = 0;
  int token_pitch = 0; // likewise, where tokens are staged too
  // The first blocks prefetch their weights to L2. Those with the same weights take turns by row.
  int prefetching_blocks = 0;
  int prefetch_step = 1;
  float cycles = std::numeric_limits<float>::infinity(); // by the cost model

  // Neighbours share tokens, so that those come from memory once.
  constexpr Tile tile(unsigned block, const Rows &output) const {
    const int first_channel = static_cast<int>(block % channel_tiles) * channels;
    const int first_token = static_cast<int>(block / channel_tiles) * tokens;
    return {first_channel, std::min(channels, output.cols - first_channel), first_token,
            std::min(tokens, output.rows - first_token)};
  }
};

// The plan that should be fastest. The call has at least one token. Only a roomy GPU can stage.
Plan plan_call(const LinearCall &call, int sms, bool roomy = true);

} // namespace moekern::cuda::linear
