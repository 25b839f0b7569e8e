// The warps of the grouped GEMM that feed its MMAs and publish their results.
#pragma once

#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

// Takes tickets, posts them as work and loads their weights. Run by one thread.
class WeightLoader {
public:
  __device__ WeightLoader(const GemmParams &params, GemmShared &shared)
      : params_(params), shared_(shared), rank_(cluster_rank()) {}

  __device__ void run() {
    // Late, so that the ticket goes to the CTA that frees up first, yet early enough for the gather
    // warps to look up their rows while the ring is still full.
    constexpr int kStepsOfNotice = 3;
    tiles_ = *params_.queue.tile_count;
    const Work *next = &post_work();
    while (next->pass != kNoMoreWork) {
      const Work work = *next;
      const int steps = params_.passes[work.pass].steps;
      const uint64_t policy = cache_policy(work.reads_weights_once);
      for (int step = 0; step < steps; ++step) {
        load(work, step, policy);
        if (step == max(steps - kStepsOfNotice, 0)) {
          next = &post_work();
        }
      }
    }
  }

private:
  __device__ int take_ticket() {
    const int slot = cursor_.slot();
    if (rank_ == 1) {
      shared_.ticket[slot].arrive_expecting(sizeof(int));
      shared_.ticket[slot].wait(cursor_.phase());
      return shared_.tickets[slot];
    }
    const int number = atomicAdd(params_.queue.next_ticket, 1);
    if (params_.plan.paired) {
      send_to(1, &shared_.tickets[slot], number, shared_.ticket[slot]);
    }
    return number;
  }

  __device__ Work resolve(int number) const {
    const bool paired = params_.plan.paired;
    const int gated_tickets = tiles_ * tickets_per_tile(params_.passes[kGated].columns, paired);
    const int pass = number < gated_tickets ? kGated : kPlain;
    const int columns = params_.passes[pass].columns;
    number -= pass == kPlain ? gated_tickets : 0;
    if (number >= tiles_ * tickets_per_tile(columns, paired)) {
      return {.pass = kNoMoreWork};
    }
    const Ticket ticket =
        read_ticket(number, tiles_, tickets_per_tile(columns, paired), params_.plan.band);
    const Tile tile = params_.queue.tiles[ticket.tile];
    const Share share = share_of(ticket, tile, paired, rank_);
    return {.pass = pass,
            .expert = tile.expert,
            .first = share.first,
            .count = share.column < columns ? share.count : 0,
            .column = share.column,
            .tile = share.tile,
            .shares_weights = share.shares_weights,
            .reads_weights_once = tile.role == TileRole::only && params_.plan.evict_first};
  }

  __device__ const Work &post_work() {
    const int slot = cursor_.slot();
    const Work work = resolve(take_ticket());
    shared_.retired[slot].wait(cursor_.phase() - 1);
    shared_.work[slot] = work;
    shared_.posted[slot].arrive();
    cursor_.advance();
    return shared_.work[slot];
  }

  __device__ void load(const Work &work, int step, uint64_t policy) {
    const Pass &pass = params_.passes[work.pass];
    Stage &stage = shared_.stages[stage_.slot()];
    Barrier &full = shared_.full[stage_.slot()];
    shared_.empty[stage_.slot()].wait(stage_.phase() - 1);
    full.arrive_expecting(sizeof(stage.weights));
    if (work.shares_weights) {
      load_box_for_pair(stage.weights[rank_], pass.boxes[rank_].map,
                        {step * kStepBytes, box_row(work, rank_), work.expert}, full, policy);
    } else {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        load_box(stage.weights[box], pass.boxes[box].map,
                 {step * kStepBytes, box_row(work, box), work.expert}, full, policy);
      }
    }
    stage_.advance();
  }

  const GemmParams &params_;
  GemmShared &shared_;
  int rank_;
  int tiles_ = 0;
  WorkCursor cursor_;
  StageCursor stage_;
};

// The tile's gate/up columns hold earlier tickets, so they are already running and this wait ends
// however few CTAs are resident.
__device__ inline void await_activations(const GemmParams &params, const Work &work) {
  const int columns = params.passes[kGated].columns;
  if (work.pass == kPlain && columns > 0) {
    while (load_acquire(params.queue.finished + work.tile) < columns) {
    }
  }
}

// Copies the tile's token rows, and all scales, into the stages. Rows past the tile's count keep
// stale bytes: they only reach outputs that are never stored.
template <DType kType>
__device__ void gather_tile(const GemmParams &params, GemmShared &shared, const Work &work,
                            int thread, StageCursor &stage) {
  constexpr int kRowsAtOnce = kGatherThreads / 8;
  constexpr int kScalesPerThread = kTileRoutes / kGatherThreads;
  const Pass &pass = params.passes[work.pass];
  const Activations &input = pass.input;

  int rows[kTileRoutes / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kTileRoutes / kRowsAtOnce; ++i) {
    rows[i] = row_of(params, input, work, i * kRowsAtOnce + thread / 8);
  }
  int scale_rows[kScalesPerThread];
  const float *weight_scales = nullptr;
  if constexpr (kType == DType::e4m3) {
#pragma unroll
    for (int i = 0; i < kScalesPerThread; ++i) {
      scale_rows[i] = row_of(params, input, work, i * kGatherThreads + thread);
    }
    if (thread < 2 && box_row(work, thread) < pass.channels) {
      const WeightBox &box = pass.boxes[thread];
      weight_scales = box.scales + work.expert * box.scale_expert_stride +
                      box_row(work, thread) / kScaleBlock * box.scale_row_stride;
    }
  }
  await_activations(params, work);

  for (int step = 0; step < pass.steps; ++step, stage.advance()) {
    // Past the end of K the weights are zero, but a stale NaN would still spoil the sum.
    const int byte = step * kStepBytes + thread % 8 * 16;
    const bool inside = byte < input.row_bytes;
    const char *source = input.data + (inside ? byte : 0);
    const uint32_t destination =
        shared_address(shared.stages[stage.slot()].tokens) + swizzled(thread / 8, thread % 8);
    shared.empty[stage.slot()].wait(stage.phase() - 1);
#pragma unroll
    for (int i = 0; i < kTileRoutes / kRowsAtOnce; ++i) {
      if (rows[i] >= 0) {
        copy_async_16(destination + i * kRowsAtOnce * kStepBytes,
                      source + static_cast<int64_t>(opaque(rows[i])) * input.stride,
                      inside ? 16 : 0);
      }
    }
    if constexpr (kType == DType::e4m3) {
      StageScales &scales = shared.scales[stage.slot()];
#pragma unroll
      for (int i = 0; i < kScalesPerThread; ++i) {
        if (scale_rows[i] >= 0) {
          copy_async_4(shared_address(&scales.tokens[i * kGatherThreads + thread]),
                       input.scale(opaque(scale_rows[i]), step));
        }
      }
      if (weight_scales != nullptr) {
        copy_async_4(shared_address(&scales.weights[thread]), weight_scales + step);
      }
    }
    shared.full[stage.slot()].arrive_after_copies();
  }
}

template <DType kType>
__device__ void gather_tokens(const GemmParams &params, GemmShared &shared, int thread) {
  StageCursor stage;
  for (WorkCursor cursor;; cursor.advance()) {
    const Work work = await_work(shared, cursor);
    if (work.pass == kNoMoreWork) {
      wait_for_copies();
      return;
    }
    gather_tile<kType>(params, shared, work, thread, stage);
  }
}

// Tells other CTAs of stored activations. The release takes a round trip to L2, which is why it is
// not left to the MMA warps. Run by one thread.
__device__ inline void publish_tiles(const GemmParams &params, GemmShared &shared) {
  for (WorkCursor cursor;; cursor.advance()) {
    const Work work = await_work(shared, cursor);
    if (work.pass == kNoMoreWork) {
      return;
    }
    shared.stored[cursor.slot()].wait(cursor.phase());
    if (work.pass == kGated && work.count > 0) {
      add_release(params.queue.finished + work.tile, 1);
    }
    shared.retired[cursor.slot()].arrive();
  }
}

} // namespace moekern::cuda::sm90
