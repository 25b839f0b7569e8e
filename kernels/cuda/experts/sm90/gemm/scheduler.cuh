// How the CTAs of the grouped GEMM get their work, and tell each other of its progress.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/shared.cuh"

namespace moekern::cuda::sm90 {

// Draws work indices from the launch's counter, and posts each as a Work. Run by one thread.
template <class Params> class TileScheduler {
public:
  __device__ TileScheduler(const Params &params, GemmShared &shared)
      : params_(params), shared_(shared), rank_(cluster_rank()) {
    load_bounds();
  }

  __device__ Work post_work() {
    const int slot = cursor_.slot();
    const Work work = resolve(next_index());
    shared_.retired[slot].wait(cursor_.phase() - 1);
    shared_.work[slot] = work;
    shared_.posted[slot].arrive();
    cursor_.advance();
    return work;
  }

private:
  __device__ int next_index() {
    const int slot = cursor_.slot();
    if (rank_ == 1) {
      shared_.index_sent[slot].arrive_expecting(sizeof(int));
      shared_.index_sent[slot].wait(cursor_.phase());
      return shared_.indices[slot];
    }
    const int number = atomicAdd(params_.queue.next_work, 1);
    if (params_.plan.paired) {
      send_to(1, &shared_.indices[slot], number, shared_.index_sent[slot]);
    }
    return number;
  }

  __device__ const GemmBank &bank() const { return params_.banks[kHasRecipes<Params> ? bank_ : 0]; }

  __device__ void load_bounds() {
    first_tile_ = kHasRecipes<Params> ? params_.queue.bounds[bank().list] : 0;
    end_tile_ = params_.queue.bounds[bank().list + 1];
  }

  // Work indices run through each bank's gate/up, then through each bank's down. A CTA's
  // indices only grow, so it never looks back. Returns false past the last.
  __device__ bool advance_to(int number) {
    const auto works_of = [&](int pass) {
      return (end_tile_ - first_tile_) *
             works_per_tile(bank().passes[pass].columns, params_.plan.paired);
    };
    if constexpr (!kHasRecipes<Params>) {
      pass_ = number < works_of(kGateUp) ? kGateUp : kDown;
      first_index_ = pass_ == kDown ? works_of(kGateUp) : 0;
      return number < works_of(kGateUp) + works_of(kDown);
    } else {
      for (;;) {
        const int works = works_of(pass_);
        if (number - first_index_ < works) {
          return true;
        }
        first_index_ += works;
        if (++bank_ == params_.bank_count) {
          bank_ = 0;
          if (++pass_ > kDown) {
            return false;
          }
        }
        if (params_.bank_count > 1) {
          load_bounds();
        }
      }
    }
  }

  __device__ Work resolve(int number) {
    if (!advance_to(number)) {
      return {.pass = kNoMoreWork};
    }
    const bool paired = params_.plan.paired;
    const int columns = bank().passes[pass_].columns;
    TileCoord coord = tile_coord(number - first_index_, end_tile_ - first_tile_,
                                 works_per_tile(columns, paired), bank().raster_group);
    coord.tile += first_tile_;
    const Tile tile = params_.queue.tiles[coord.tile];
    const Share share = share_of(coord, tile, paired, rank_);
    return {.pass = pass_,
            .expert = tile.expert - bank().first_expert,
            .first = share.first,
            .count = share.column < columns ? share.count : 0,
            .column = share.column,
            .tile = share.tile,
            .shares_weights = share.shares_weights,
            .reads_weights_once = tile.role == TileRole::only && params_.plan.evict_first,
            .gated = kHasRecipes<Params> ? bank().passes[pass_].gated : pass_ == kGateUp,
            .bank = static_cast<uint8_t>(bank_),
            .turn = static_cast<uint8_t>(cursor_.count % kStages)};
  }

  const Params &params_;
  GemmShared &shared_;
  int rank_;
  int pass_ = kGateUp; // with the next four, where the last index fell
  int bank_ = 0;
  int first_index_ = 0;
  int first_tile_ = 0;
  int end_tile_ = 0;
  WorkCursor cursor_;
};

// The tile's columns of gate/up have lower work indices, so they are already running and this wait
// ends however few CTAs are resident.
__device__ inline void await_activations(const GemmJob &params, const GemmBank &bank,
                                         const Work &work) {
  const int columns = bank.passes[kGateUp].columns;
  if (work.pass == kDown && columns > 0) {
    while (load_acquire(params.queue.finished + work.tile) < columns) {
      __nanosleep(100);
    }
  }
}

} // namespace moekern::cuda::sm90
