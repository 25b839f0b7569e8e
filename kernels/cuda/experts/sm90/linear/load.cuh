// The warps that fill the ring of the dense GEMM on wgmma.
#pragma once

#include "kernels/cuda/experts/sm90/linear/shared.cuh"

namespace moekern::cuda::sm90 {

// By one lane of each of four warps, which load a box each. Two are of tokens, so that two blocks
// can each load one for both, and two of weights, which may be gate and up.
template <class Block> __device__ void load_boxes(const Block &block) {
  const LinearParams &params = block.params;
  const LinearPlan &plan = block.plan;
  const int box = block.warp % Block::kGroupWarps;
  const int half = box % 2;
  const bool of_weights = box >= 2;
  const bool is_shared = plan.cluster.width == 2 && !of_weights;
  const bool loads = !is_shared || half == block.rank;
  if (!loads && box != 0) {
    return;
  }
  const bool gated = params.up.present();
  const CUtensorMap &map = params.maps[of_weights ? 1 + half : 0];
  const int first_row = half * (of_weights ? Block::kRows : Block::kTokens) / 2;
  char *const boxes =
      block.ring + (of_weights ? Block::kWeights + half * Block::kBoxBytes + Block::kLanding
                               : first_row * Block::kStepBytes);
  const bool waits = !of_weights || !(gated && half == 1 ? params.up : params.matrix).settled;
  RingCursor cursor;
#pragma unroll 1
  for (int work = blockIdx.x; work < plan.works(); work += plan.blocks) {
    const linear::Tile tile = plan.tile(work, params.output);
    const int row = opaque(of_weights ? tile.first_channel + (gated ? 0 : first_row)
                                      : tile.first_token + first_row);
    if (waits) {
      wait_for_previous_kernel(); // only now, since finding the tile takes divisions
    }
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step; ++step, cursor.advance(plan.stages)) {
      Barrier &full = block.barriers.full[cursor.slot];
      char *const to = boxes + cursor.slot * Block::kStageBytes;
      const BoxOrigin origin{step * Block::kStepBytes, row, 0};
      block.barriers.empty[cursor.slot].wait(cursor.phase - 1);
      if (box == 0) {
        full.arrive_expecting((Block::kTokens + Block::kRows) * Block::kStepBytes);
      }
      if (!is_shared) {
        load_box(to, map, origin, full, cache_policy(false));
      } else if (loads) {
        load_box_for_pair(to, map, origin, full, cache_policy(false));
      }
    }
  }
}

// By four warps, which take a box of every other stage and rewrite its e4m3 weights as f16. Each
// wgmma then has the next four values of every piece, as in linear/multiply.cuh. Going up, a group
// of rows overwrites only groups that have been read.
template <class Block> __device__ void widen_weights(const Block &block) {
  constexpr int kGroup = linear::kGroup;
  constexpr int kGroups = Block::kBoxRows / kGroup;
  constexpr int kAtOnce = kGroups % 4 == 0 ? 4 : 2;
  RingCursor cursor;
#pragma unroll 1
  for (int left = block.steps(); left > 0; --left, cursor.advance(block.plan.stages)) {
    if (cursor.slot % 2 != block.warp / 2 % 2) {
      continue;
    }
    char *const box = block.ring + cursor.slot * Block::kStageBytes + Block::kWeights +
                      block.warp % 2 * Block::kBoxBytes;
    block.barriers.full[cursor.slot].wait(cursor.phase);
#pragma unroll
    for (int first = 0; first < kGroups; first += kAtOnce) {
      uint4 pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = *reinterpret_cast<const uint4 *>(
            box + Block::kLanding + (first + i) * kGroup * Block::kStepBytes + Block::own_piece());
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int group = i / 2, half = i % 2;
        const uint2 one = linear::operand<linear::Operands::e4m3>(pieces[group], 2 * half);
        const uint2 next = linear::operand<linear::Operands::e4m3>(pieces[group], 2 * half + 1);
        store_matrices<false>(box + (first + group) * kGroup * kLinearRowBytes +
                                  swizzled(lane_index() % kGroup, 4 * half + lane_index() / kGroup),
                              {one.x, one.y, next.x, next.y});
      }
    }
    fence_async_shared();
    block.barriers.widened[cursor.slot].arrive_as_warp();
  }
}

} // namespace moekern::cuda::sm90
