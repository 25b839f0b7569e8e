// The dense GEMM for large tiles. Eight warps, four across the rows by two across the tokens, walk
// K together through a ring of stages that cp.async fills. A stage holds two K tiles of every row
// and then of every token. Each warp keeps the sums of the current segment apart from its totals.
#pragma once

#include "kernels/cuda/linear/block.cuh"

namespace moekern::cuda::linear {

constexpr int kRowWarps = 4;
constexpr int kTokenWarps = 2;
constexpr int kTiledThreads = kRowWarps * kTokenWarps * kWarpSize;
constexpr int kStageKtiles = 2;
constexpr int kStepBytes = kStageKtiles * kKtileBytes;
constexpr int kRingBytes = 96 * 1024; // unless that is less than four stages, and there is room

// The weights or the tokens of a stage, with kPieces pieces for each piece of a token.
template <int kRows, int kPieces, bool kInHalves> class Panel {
public:
  static constexpr int kRowPieces = kStageKtiles * kKtilePieces * kPieces;
  static constexpr int kSize = kRows * kRowPieces;

  template <class Locate> __device__ Panel(int rows, Locate locate) : rows_left_(rows - own_row()) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      sources_[i] = locate(own_row() + i * kRowsAtOnce) + own_piece() * kPieceBytes;
    }
  }

  // Starts on the next stage, with `left` bytes of each token to go. Past them it writes zeros.
  // Absent rows keep what was there, which reaches only sums that nobody reads.
  __device__ void copy_next(uint4 *panel, int left) {
    const uint32_t destination = shared_address(panel + place(own_row(), own_piece()));
    const int bytes = own_piece() * kPieceBytes < left * kPieces ? kPieceBytes : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_16_if(i * kRowsAtOnce < rows_left_, destination + i * kTiledThreads * kPieceBytes,
                 sources_[i], bytes);
      sources_[i] += kStepBytes * kPieces;
    }
  }

  // The lane's pieces of a K tile, from the group of rows that starts at `first_row`.
  __device__ static void read(const uint4 *panel, int first_row, int ktile, uint4 *pieces) {
    const uint4 *group = panel + first_row * kRowPieces;
    if constexpr (kInHalves) {
      const int piece = ktile * kKtilePieces + lane_index() / kGroup;
      *pieces = load_matrices(shared_address(group + place(lane_index() % kGroup, piece)));
    } else {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int piece = (ktile * kKtilePieces + piece_in_ktile()) * kPieces + i;
        pieces[i] = group[place(row_in_group(), piece)];
      }
    }
  }

private:
  static constexpr int kRowsAtOnce = kTiledThreads / kRowPieces;
  static constexpr int kCopies = kRows / kRowsAtOnce;

  __device__ static int own_row() { return threadIdx.x / kRowPieces; }
  __device__ static int own_piece() { return threadIdx.x % kRowPieces; }

  // Eight lanes read from two rows at once, or from eight. Each takes banks that the others leave.
  __device__ static int place(int row, int piece) {
    const int swizzle = kInHalves ? row % kGroup : (row & 1) * (kPieces == 1 ? kKtilePieces : 1);
    return row * kRowPieces + (piece ^ swizzle);
  }

  const char *sources_[kCopies];
  int rows_left_;
};

template <Operands kOperands, int kIndex, bool kRoomy = is_roomy(kArchitecture)> struct Tiled {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kRows = kVariant.rows;
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kRowGroups = kRows / kRowWarps / kGroup;
  static constexpr int kTokenGroups = kTokens / kTokenWarps / kGroup;
  // K tiles that are read before the first is multiplied, as registers allow.
  static constexpr int kAhead = kRowGroups * kTokenGroups <= 16 ? kStageKtiles : 1;
  static constexpr int kResident = kRowGroups * kTokenGroups <= 8 ? 2 : 1;

  using Weights = Panel<kRows, weight_pieces(kOperands), in_halves(kOperands)>;
  using Tokens = Panel<kTokens, 1, in_halves(kOperands)>;
  static constexpr int kStageSize = Weights::kSize + Tokens::kSize;
  static constexpr int kStages = std::max(kRingBytes / (kStageSize * kPieceBytes), kRoomy ? 4 : 2);
  static constexpr size_t kSharedBytes = kStages * kStageSize * kPieceBytes;
};

template <Operands kOperands, int kIndex>
__global__ void __launch_bounds__(kTiledThreads, Tiled<kOperands, kIndex>::kResident)
    tiled(const __grid_constant__ Params params) {
  using Shape = Tiled<kOperands, kIndex>;
  constexpr int kStride = sums_stride(Shape::kRows);
  static_assert(Shape::kTokens * kStride * sizeof(float) <= Shape::kSharedBytes);
  alignas(128) extern __shared__ uint4 ring[];
  allow_next_kernel();
  const Block block(params);
  block.prefetch<kOperands, kTiledThreads>();

  typename Shape::Weights weights(block.rows(),
                                  [&](int row) { return block.weights<kOperands>(row); });
  typename Shape::Tokens tokens(block.tokens(),
                                [&](int token) { return block.token<kOperands>(token); });
  const auto fill = [&](int stage, int left) {
    if (left > 0) {
      weights.copy_next(ring + stage * Shape::kStageSize, left);
      tokens.copy_next(ring + stage * Shape::kStageSize + Shape::Weights::kSize, left);
    }
    commit_copies();
  };
  const int warp = warp_index();
  const int first_row = warp % kRowWarps * Shape::kRowGroups * kGroup;
  const int first_token = warp / kRowWarps * Shape::kTokenGroups * kGroup;
  const auto read = [&](int stage, int index) {
    const uint4 *panels = ring + stage * Shape::kStageSize;
    Ktile<kOperands, Shape::kRowGroups, Shape::kTokenGroups> ktile;
#pragma unroll
    for (int group = 0; group < Shape::kRowGroups; ++group) {
      Shape::Weights::read(panels, first_row + group * kGroup, index, ktile.weights[group]);
    }
#pragma unroll
    for (int group = 0; group < Shape::kTokenGroups; ++group) {
      Shape::Tokens::read(panels + Shape::Weights::kSize, first_token + group * kGroup, index,
                          &ktile.tokens[group]);
    }
    return ktile;
  };
  warm_up(params);
  wait_for_previous_kernel();
  block.fetch_factors();
#pragma unroll 1
  for (int stage = 0; stage < Shape::kStages - 1; ++stage) {
    fill(stage, params.plan.row_bytes - stage * kStepBytes);
  }

  Sums<Shape::kRowGroups, Shape::kTokenGroups> totals, segment;
  int left_in_segment = params.plan.segment_bytes;
  int stage = 0;
  int spent_stage = Shape::kStages - 1;
#pragma unroll 1
  for (int left = params.plan.row_bytes; left > 0; left -= kStepBytes) {
    wait_for_commits<Shape::kStages - 2>();
    __syncthreads(); // everyone's part of this stage has landed, and nobody reads the last one
    decltype(read(0, 0)) ktiles[kStageKtiles];
#pragma unroll
    for (int i = 0; i < Shape::kAhead; ++i) {
      ktiles[i] = read(stage, i);
    }
    fill(spent_stage, left - (Shape::kStages - 1) * kStepBytes);
#pragma unroll
    for (int i = 0; i < kStageKtiles; ++i) {
      if (i * kKtileBytes < left) {
        segment.add(i < Shape::kAhead ? ktiles[i] : read(stage, i));
        left_in_segment -= kKtileBytes;
        if (left_in_segment == 0) {
          totals.fold(segment);
          left_in_segment = params.plan.segment_bytes;
        }
      }
    }
    spent_stage = stage;
    stage = stage + 1 < Shape::kStages ? stage + 1 : 0;
  }
  totals.fold(segment);
  __syncthreads(); // the sums take the ring's place
  float *const sums = reinterpret_cast<float *>(ring);
  totals.store(sums + first_token * kStride + first_row, kStride);
  block.finish<Shape::kRows, Shape::kTokens, 1, kTiledThreads>(sums);
}

} // namespace moekern::cuda::linear
