// The thread of the grouped GEMM that finishes tiles. It tells other CTAs of stored activations,
// and sends down's output by TMA. Either takes many cycles, in which the MMA warps go on.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/shared.cuh"

namespace moekern::cuda::sm90 {

// Of the routes in one half of the tile.
template <class Params>
__device__ void send_half(const Params &params, GemmShared &shared, const Work &work, int last_slot,
                          int half) {
  const GemmBank &bank = bank_of(params, work);
  const int routes = min(work.count - half * kPieceRows, kPieceRows);
  if (routes > 0 && !bank.passes[kDown].output.row_of_route.present()) {
    // See make_output_tensor_map.
    const int end =
        (kHasRecipes<Params> ? bank.first_output_row : 0) + work.first + half * kPieceRows + routes;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      store_box(params.down_output, {kPieceRows - routes, end, 2 * (2 * work.column + box)},
                shared.output_pieces(half, box, last_slot));
    }
  }
  commit_stores();
}

template <class Params>
__device__ void send_output(const Params &params, GemmShared &shared, const Work &work,
                            int last_slot) {
  fence_async_shared();
  send_half(params, shared, work, last_slot, 1);
  send_half(params, shared, work, last_slot, 0);
  if (borrows_stage(work)) {
    wait_for_store_sources<1>();
    for (int rank = 0; rank < (params.plan.paired ? 2 : 1); ++rank) {
      shared.empty[last_slot].arrive_in<kMmaWarps>(rank);
    }
  }
  wait_for_store_sources<0>();
}

template <class Params> __device__ void publish_tiles(const Params &params, GemmShared &shared) {
  for (WorkCursor cursor;; cursor.advance()) {
    const Work work = await_work(shared, cursor);
    if (work.pass == kNoMoreWork) {
      return;
    }
    shared.stored[cursor.slot()].wait(cursor.phase());
    if (work.pass == kDown) {
      send_output(params, shared, work, shared.last_slots[cursor.slot()]);
    } else if (work.count > 0) {
      add_release(params.queue.finished + work.tile, 1);
    }
    shared.retired[cursor.slot()].arrive();
  }
}

} // namespace moekern::cuda::sm90
