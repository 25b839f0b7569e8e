// The warps of the grouped GEMM that feed its MMAs and publish their results.
#pragma once

#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

// Takes tickets, posts them as work and loads their weights and weight scales. Run by one thread.
template <DType kType, class Params> class WeightLoader {
public:
  __device__ WeightLoader(const Params &params, GemmShared &shared)
      : params_(params), shared_(shared), rank_(cluster_rank()) {}

  // A ticket is taken only once the last is loaded, so it goes to the CTA that frees up first. The
  // stages in the ring cover the time that it takes.
  __device__ void run() {
    load_bounds();
    for (Work work = post_work(); work.pass != kNoMoreWork; work = post_work()) {
      load(work);
    }
    wait_for_copies();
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
            .bank = static_cast<uint8_t>(bank_)};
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

  __device__ void load(const Work &work) {
    const GemmBank &bank = bank_of(params_, work);
    const Pass &pass = bank.passes[work.pass];
    const int end = pass.steps * kStepBytes;
    const uint64_t policy = cache_policy(work.reads_weights_once);
    const BankMaps &maps = params_.maps[bank_index<Params>(work)];
    const int first = work.shares_weights ? rank_ : 0;
    const CUtensorMap &first_map = maps.of[matrix_of(work, first)];
    const CUtensorMap &second_map = maps.of[matrix_of(work, 1)];
    const int first_row = opaque(box_row(work, first));
    const int second_row = opaque(box_row(work, 1));
    [[maybe_unused]] const float *scales[2];
    [[maybe_unused]] int scale_strides[2];
    if constexpr (kType == DType::e4m3) {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const WeightTerms &terms = bank.terms[matrix_of(work, box)];
        scales[box] = terms.first_scale(work.expert, min(box_row(work, box), pass.channels - 1));
        scale_strides[box] = opaque(terms.scale_col_stride);
      }
    }
#pragma unroll 1
    for (int byte = 0; byte < end; byte += kStepBytes, stage_.advance()) {
      Stage &stage = shared_.stages[stage_.slot()];
      Barrier &full = shared_.full[stage_.slot()];
      shared_.empty[stage_.slot()].wait(stage_.phase() - 1);
      full.arrive_expecting(sizeof(stage.weights));
      if (work.shares_weights) {
        load_box_for_pair(stage.weights[first], first_map, {byte, first_row, work.expert}, full,
                          policy);
      } else {
        load_box(stage.weights[0], first_map, {byte, first_row, work.expert}, full, policy);
        load_box(stage.weights[1], second_map, {byte, second_row, work.expert}, full, policy);
      }
      if constexpr (kType == DType::e4m3) {
#pragma unroll
        for (int box = 0; box < 2; ++box) {
          copy_4_if(true, &shared_.scales[stage_.slot()].weights[box], scales[box]);
          scales[box] += scale_strides[box];
        }
        full.arrive_after_copies();
      }
    }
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
  StageCursor stage_;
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

// Copies the tile's token rows and their scales into the stages. Where there is no route a stage
// holds row 0 or stale bytes, which only reach outputs that are never stored.
template <DType kType, class Params>
__device__ void gather_tile(const Params &params, GemmShared &shared, const Work &work,
                            unsigned thread, StageCursor &stage) {
  constexpr int kRowsAtOnce = kGatherThreads / 8;
  constexpr int kCopies = kTileRoutes / kRowsAtOnce;
  constexpr int kRoundBytes = 2 * kStepBytes;
  const GemmBank &bank = bank_of(params, work);
  const Pass &pass = bank.passes[work.pass];
  const Activations &input = pass.input;
  // A shuffle keeps these in registers: ptxas would read them from constant memory at every use.
  const int steps = uniform(pass.steps);
  const int count = uniform(work.count);
  int bytes_left = uniform(input.row_bytes) - static_cast<int>(thread % 8 * 16);

  int rows[kCopies];
  find_rows<kRowsAtOnce>(params, input, work, thread / 8, rows);
  const float *token_scales[2];
  int scale_stride = 0;
  if constexpr (kType == DType::e4m3) {
    int scale_rows[2];
    find_rows<kGatherThreads>(params, input, work, thread, scale_rows);
    token_scales[0] = input.scale(max(scale_rows[0], 0), 0);
    token_scales[1] = input.scale(max(scale_rows[1], 0), 0);
    scale_stride = uniform(input.scale_block_stride);
  }
  const char *sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    sources[i] = address_now(input.data + thread % 8 * 16, max(rows[i], 0), input.stride);
  }
  await_activations(params, bank, work);

  // Every instruction here takes an issue slot from the MMA warps. So the steps of a round share
  // their addresses, and differ by constants.
#pragma unroll 1
  for (int left = steps; left > 0;) {
#pragma unroll
    for (int offset = 0; offset < kRoundBytes; offset += kStepBytes) {
      const uint32_t destination =
          shared_address(shared.stages[stage.slot()].tokens) + swizzled(thread / 8, thread % 8);
      shared.empty[stage.slot()].wait(stage.phase() - 1);
      // Past the end of K the weights are zero, but a stale NaN would still spoil the sum.
      const int bytes = bytes_left > offset ? 16 : 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int fewest = i < 4 ? i / 2 * kRouteStep : i / 4 * 2 * kRouteStep; // few predicates
        copy_16_if(i < 2 || fewest < count, destination + i * kRowsAtOnce * kStepBytes,
                   sources[i] + offset, bytes);
      }
      if constexpr (kType == DType::e4m3) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int route = i * kGatherThreads + thread;
          copy_4_if(route < count, &shared.scales[stage.slot()].tokens[route], token_scales[i]);
          token_scales[i] += scale_stride;
        }
      }
      shared.full[stage.slot()].arrive_after_copies();
      stage.advance();
      if (--left == 0) {
        return;
      }
    }
    bytes_left -= kRoundBytes;
#pragma unroll
    for (const char *&source : sources) {
      source += kRoundBytes;
    }
  }
}

template <DType kType, class Params>
__device__ void gather_tokens(const Params &params, GemmShared &shared, unsigned thread) {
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

// Runs before the wait for the previous kernel, until the first ticket is in. It keeps below the
// memory's speed, or routing and sorting would queue behind it. Run by one thread.
__device__ inline void prefetch_guess(const WeightGuess &guess, GemmShared &shared) {
  constexpr unsigned kCyclesPerRun = 380; // some 2.5 TB/s over all SMs
  unsigned due = clock();
  for (int run = static_cast<int>(blockIdx.x); run < guess.runs && !shared.posted[0].has_passed(0);
       run += static_cast<int>(gridDim.x)) {
    prefetch_to_l2(guess.data + run / guess.runs_per_expert * guess.expert_stride +
                       run % guess.runs_per_expert * WeightGuess::kRunBytes,
                   WeightGuess::kRunBytes);
    for (due += kCyclesPerRun; static_cast<int>(due - static_cast<unsigned>(clock())) > 0;) {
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
