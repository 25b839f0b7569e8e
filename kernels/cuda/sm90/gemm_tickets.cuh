// How the CTAs of the grouped GEMM get their work, and tell each other of its progress.
#pragma once

#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

// Takes tickets and posts them as work. Run by one thread.
template <class Params> class TicketTaker {
public:
  __device__ TicketTaker(const Params &params, GemmShared &shared)
      : params_(params), shared_(shared), rank_(cluster_rank()) {
    load_bounds();
  }

  __device__ Work post_work() {
    const int slot = cursor_.slot();
    const Work work = resolve(take_ticket());
    shared_.retired[slot].wait(cursor_.phase() - 1);
    shared_.work[slot] = work;
    shared_.posted[slot].arrive();
    cursor_.advance();
    return work;
  }

private:
  __device__ int take_ticket() {
    const int slot = cursor_.slot();
    if (rank_ == 1) {
      shared_.ticket[slot].arrive_expecting(sizeof(int));
      shared_.ticket[slot].wait(cursor_.phase());
      return shared_.tickets[slot];
    }
    const int number = atomicAdd(params_.queue.next_tickets, 1);
    if (params_.plan.paired) {
      send_to(1, &shared_.tickets[slot], number, shared_.ticket[slot]);
    }
    return number;
  }

  __device__ const GemmBank &bank() const { return params_.banks[kHasRecipes<Params> ? bank_ : 0]; }

  __device__ void load_bounds() {
    first_tile_ = kHasRecipes<Params> ? params_.queue.bounds[bank().list] : 0;
    end_tile_ = params_.queue.bounds[bank().list + 1];
  }

  // Tickets run through the activated pass of each bank, then through the plain ones. A CTA's
  // tickets only grow, so it never looks back. Returns false past the last.
  __device__ bool advance_to(int number) {
    const auto tickets_of = [&](int pass) {
      return (end_tile_ - first_tile_) *
             tickets_per_tile(bank().passes[pass].columns, params_.plan.paired);
    };
    if constexpr (!kHasRecipes<Params>) {
      pass_ = number < tickets_of(kActivated) ? kActivated : kPlain;
      first_ticket_ = pass_ == kPlain ? tickets_of(kActivated) : 0;
      return number < tickets_of(kActivated) + tickets_of(kPlain);
    } else {
      for (;;) {
        const int tickets = tickets_of(pass_);
        if (number - first_ticket_ < tickets) {
          return true;
        }
        first_ticket_ += tickets;
        if (++bank_ == params_.bank_count) {
          bank_ = 0;
          if (++pass_ > kPlain) {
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
    Ticket ticket = read_ticket(number - first_ticket_, end_tile_ - first_tile_,
                                tickets_per_tile(columns, paired), bank().band);
    ticket.tile += first_tile_;
    const Tile tile = params_.queue.tiles[ticket.tile];
    const Share share = share_of(ticket, tile, paired, rank_);
    return {.pass = pass_,
            .expert = tile.expert - bank().first_expert,
            .first = share.first,
            .count = share.column < columns ? share.count : 0,
            .column = share.column,
            .tile = share.tile,
            .shares_weights = share.shares_weights,
            .reads_weights_once = tile.role == TileRole::only && params_.plan.evict_first,
            .gated = kHasRecipes<Params> ? bank().passes[pass_].gated : pass_ == kActivated,
            .bank = static_cast<uint8_t>(bank_),
            .turn = static_cast<uint8_t>(cursor_.count % kStages)};
  }

  const Params &params_;
  GemmShared &shared_;
  int rank_;
  int pass_ = kActivated; // with the next four, where the last ticket fell
  int bank_ = 0;
  int first_ticket_ = 0;
  int first_tile_ = 0;
  int end_tile_ = 0;
  WorkCursor cursor_;
};

// The tile's activated columns hold earlier tickets, so they are already running and this wait ends
// however few CTAs are resident.
__device__ inline void await_activations(const GemmJob &params, const GemmBank &bank,
                                         const Work &work) {
  const int columns = bank.passes[kActivated].columns;
  if (work.pass == kPlain && columns > 0) {
    while (load_acquire(params.queue.finished + work.tile) < columns) {
      __nanosleep(100);
    }
  }
}

// Tells other CTAs of stored activations. The release takes a round trip to L2, which is why it is
// not left to the MMA warps. Run by one thread.
__device__ inline void publish_tiles(const GemmJob &params, GemmShared &shared) {
  for (WorkCursor cursor;; cursor.advance()) {
    const Work work = await_work(shared, cursor);
    if (work.pass == kNoMoreWork) {
      return;
    }
    shared.stored[cursor.slot()].wait(cursor.phase());
    if (work.pass == kActivated && work.count > 0) {
      add_release(params.queue.finished + work.tile, 1);
    }
    shared.retired[cursor.slot()].arrive();
  }
}

} // namespace moekern::cuda::sm90
