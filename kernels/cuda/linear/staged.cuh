// The dense GEMM for a few tokens. As in split.cuh a warp takes one segment of K, but the block's
// weights all fit in shared memory. Settled ones go there before the previous kernel ends. That
// takes Hopper's shared memory and bulk copies, so elsewhere it is never launched.
#pragma once

#include "kernels/cuda/linear/split.cuh"

namespace moekern::cuda::linear {

// Tokens go straight to registers.
template <Operands kOperands, int kRowGroups, class Begin>
__device__ void add_staged_pieces(const Params &params, const Block &block, const char *rows,
                                  Barrier &landed, Begin begin_work, Sums<kRowGroups, 1> &sums) {
  constexpr int kPieces = weight_pieces(kOperands);
  constexpr int kInFlight = 5;
  constexpr int kRoundBytes = kInFlight * kKtileBytes;
  const Plan &plan = params.plan;
  const int segment = warp_index();
  // Lanes past the last row read that again, into sums that nobody uses.
  const int first_byte = segment * plan.segment_bytes + piece_in_ktile() * kPieceBytes;
  const char *weights[kRowGroups];
#pragma unroll
  for (int group = 0; group < kRowGroups; ++group) {
    const int row = min(group * kGroup + row_in_group(), block.rows() - 1);
    weights[group] = rows + row * plan.staged_pitch + first_byte * kPieces;
  }
  const char *token = block.token<kOperands>(row_in_group()) + first_byte;
  const bool has_token = row_in_group() < block.tokens();
  int left = min(plan.segment_bytes, plan.row_bytes - segment * plan.segment_bytes);
  begin_work();
  block.fetch_factors();

#pragma unroll 1
  for (; left > 0; left -= kRoundBytes, token += kRoundBytes) {
    uint4 tokens[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      tokens[i] = load_if(has_token && i * kKtileBytes < left, token + i * kKtileBytes);
    }
    landed.wait(0);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i * kKtileBytes < left) {
        Ktile<kOperands, kRowGroups, 1> ktile{.tokens = {tokens[i]}};
#pragma unroll
        for (int slot = 0; slot < kRowGroups * kPieces; ++slot) {
          ktile.weights[slot / kPieces][slot % kPieces] = reinterpret_cast<const uint4 *>(
              weights[slot / kPieces] + i * kKtileBytes * kPieces)[slot % kPieces];
        }
        sums.add(ktile);
      }
    }
#pragma unroll
    for (const char *&row : weights) {
      row += kRoundBytes * kPieces;
    }
  }
}

// Reads one operand of kHeld K tiles, waits for the other, and multiplies while it reads that.
template <class OwnKtile, int kHeld, class OwnSums, class First, class Await, class Second>
__device__ void add_held(OwnSums &sums, int bytes, First read_first, Await await,
                         Second read_second) {
#pragma unroll 1
  for (int begin = 0; begin < bytes; begin += kHeld * kKtileBytes) {
    OwnKtile ktiles[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (begin + i * kKtileBytes >= bytes) {
        break;
      }
      read_first(ktiles[i], begin + i * kKtileBytes);
    }
    await();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (begin + i * kKtileBytes >= bytes) {
        break;
      }
      read_second(ktiles[i], begin + i * kKtileBytes);
      sums.add(ktiles[i]);
    }
  }
}

// Tokens go through shared memory too, for load_matrices. Whichever operand is there first goes on
// to registers, while the other is on its way.
template <Operands kOperands, int kRowGroups, class Begin>
__device__ void add_staged_halves(const Params &params, const Block &block,
                                  const char *staged_tokens, const char *rows, Barrier &landed,
                                  Begin begin_work, Sums<kRowGroups, 1> &sums) {
  constexpr int kRun = kWarpSize * kPieceBytes;
  const Plan &plan = params.plan;
  const int lane = lane_index();
  const int begin = warp_index() * plan.segment_bytes;
  const int bytes = min(plan.segment_bytes, plan.row_bytes - begin);
  // Two groups are loaded as an MMA takes them: a piece of each, and then the next.
  constexpr int kTogether = std::min(kRowGroups, 2) * kGroup;
  uint32_t weights[ceil_div(kRowGroups, 2)];
#pragma unroll
  for (int pair = 0; pair < ceil_div(kRowGroups, 2); ++pair) {
    const int row = min(pair * kTogether + lane % kTogether, block.rows() - 1);
    weights[pair] =
        shared_address(rows) + row * plan.staged_pitch + begin + lane / kTogether * kPieceBytes;
  }
  const uint32_t destination = shared_address(staged_tokens) + begin;
  const uint32_t tokens = swizzled_group(destination, plan.token_pitch, 0, block.tokens());
  const char *source = block.token<kOperands>(0) + begin;
  begin_work();
#pragma unroll 1
  for (int first = 0; first < bytes; first += 2 * kRun) {
    const int byte = first + lane * kPieceBytes;
#pragma unroll 1
    for (int token = 0; token < block.tokens(); ++token) {
      const uint32_t to = destination + token * plan.token_pitch + (byte ^ row_swizzle(token));
      const char *from = source + token * params.input.stride * 2 + byte;
      copy_16_if(byte < bytes, to, from, kPieceBytes);
      copy_16_if(byte + kRun < bytes, to + kRun, from + kRun, kPieceBytes);
    }
  }
  block.fetch_factors();

  using OwnKtile = Ktile<kOperands, kRowGroups, 1>;
  const auto read_weights = [&](OwnKtile &ktile, int byte) {
    if constexpr (kRowGroups == 1) {
      ktile.weights[0][0] = load_matrices(weights[0] + byte);
    } else {
#pragma unroll
      for (int pair = 0; pair < kRowGroups / 2; ++pair) {
        const uint4 one = load_matrices(weights[pair] + byte);
        const uint4 next = load_matrices(weights[pair] + byte + kKtileBytes / 2);
        ktile.weights[2 * pair][0] = {one.x, one.z, next.x, next.z};
        ktile.weights[2 * pair + 1][0] = {one.y, one.w, next.y, next.w};
      }
    }
  };
  const auto read_tokens = [&](OwnKtile &ktile, int byte) {
    ktile.tokens[0] = load_matrices(tokens + byte);
  };
  const auto await_tokens = [] {
    wait_for_copies();
    __syncwarp();
  };
  constexpr int kMostHeld = 14; // K tiles, as registers allow
  if (__all_sync(kAllLanes, landed.has_passed(0))) {
    add_held<OwnKtile, std::min(20 / kRowGroups, kMostHeld)>(sums, bytes, read_weights,
                                                             await_tokens, read_tokens);
  } else {
    await_tokens();
    add_held<OwnKtile, kMostHeld>(
        sums, bytes, read_tokens, [&] { landed.wait(0); }, read_weights);
  }
}

template <Operands kOperands, int kIndex>
__global__ void __launch_bounds__(kSplitThreads,
                                  kVariants[kIndex].rows <= 16 && !in_halves(kOperands) ? 2 : 1)
    staged([[maybe_unused]] const __grid_constant__ Params params) {
#if __CUDA_ARCH__ == 900
  using Shape = Split<kOperands, kIndex>;
  constexpr int kPieces = weight_pieces(kOperands);
  static_assert(Shape::kTokenGroups == 1);
  alignas(128) extern __shared__ uint4 staging[]; // the segments' sums, any tokens, and the rows
  __shared__ sm90::Barrier landed;
  allow_next_kernel();
  const Plan &plan = params.plan;
  const Block block(params);
  const int segment = warp_index();
  char *const staged_tokens = reinterpret_cast<char *>(staging) + Shape::kSharedBytes;
  char *const rows = staged_tokens + (in_halves(kOperands) ? plan.tokens * plan.token_pitch : 0);
  const bool early = !in_halves(kOperands) || is_settled(params);
  const auto copy_weights = [&] {
    if (lane_index() < block.rows()) {
      sm90::load_bytes(rows + lane_index() * plan.staged_pitch,
                       block.weights<kOperands>(lane_index()), plan.row_bytes * kPieces, landed);
    }
  };
  if (segment == kMostSegments - 1) {
    if (lane_index() == 0) {
      landed.init(1);
      sm90::fence_barrier_init();
      landed.arrive_expecting(block.rows() * plan.row_bytes * kPieces);
    }
    __syncwarp();
    if (early) {
      copy_weights();
    }
  } else if (segment == 0) {
    block.prefetch_scales();
  }
  if (!early) {
    block.prefetch<kOperands, kSplitThreads>();
  }
  const auto begin_work = [&] {
    warm_up(params);
    __syncthreads();
    wait_for_previous_kernel();
    if (!early && segment == kMostSegments - 1) {
      copy_weights();
    }
  };

  Sums<Shape::kRowGroups, 1> sums;
  if constexpr (in_halves(kOperands)) {
    add_staged_halves<kOperands>(params, block, staged_tokens, rows, landed, begin_work, sums);
  } else {
    add_staged_pieces<kOperands>(params, block, rows, landed, begin_work, sums);
  }
  float *const segment_sums = reinterpret_cast<float *>(staging);
  sums.store(segment_sums + segment * Shape::kSegmentSums, sums_stride(Shape::kRows));
  block.finish<Shape::kRows, Shape::kTokens, kMostSegments, kSplitThreads>(segment_sums);
#endif
}

} // namespace moekern::cuda::linear
