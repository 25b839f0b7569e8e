// Sends the results of a rank's experts back to where their records say. A warp takes every so
// many pieces of one record's rows.
#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/exchange/copy.cuh"
#include "kernels/cuda/exchange/launches.h"
#include "kernels/cuda/exchange/signals.cuh"

namespace moekern::cuda {
namespace {

using Piece = BytePiece<2>;
constexpr int kRowsInFlight = 8;
constexpr int kBlocksPerSm = 2; // for their registers

struct ReplyParams : ReplyJob {
  Link link;
  size_t replied; // in a window
  int warps_per_record;
};

// Lane j has route j of a record. Either pointer may be null. A transport may garble what it
// carries, so no value of the record is trusted as an index.
struct Answer {
  const std::byte *result = nullptr;
  std::byte *reply = nullptr;
  float weight = 1.0F;

  __device__ Answer(const ReplyParams &params, int record, bool sums) {
    const Link &link = params.link;
    const ExchangeShape &shape = link.shape;
    const int slot = lane_index();
    if (slot >= shape.top_k) {
      return;
    }
    const int id = params.records.ids.row<int>(record)[slot];
    const int sender = *params.records.senders.row<int>(record);
    const int to = params.records.reply_rows.row<int>(record)[slot];
    const int from = params.positions != nullptr ? params.positions[record * shape.top_k + slot]
                     : shape.lean                ? params.row_of_record[record]
                                  : params.row_of_record[record] * shape.top_k + slot;
    if (sums && params.weighs) {
      weight = params.records.weights.row<float>(record)[slot];
    }
    if (id < 0 || !is_expert(from, params.results.rows) || !is_expert(sender, shape.ranks)) {
      return;
    }
    result = params.results.start_of(from);
    if (is_expert(to, link.replies.rows)) {
      reply = link.part_for(sender, link.replies) + int64_t{to} * shape.reply_bytes();
    }
  }
};

// Loads a piece of the next kRowsInFlight of `slots`. Those that are missing get -1, and zeros.
__device__ void load_rows(const Answer &answer, unsigned &slots, int index, int bytes,
                          int (&taken)[kRowsInFlight], Piece (&pieces)[kRowsInFlight]) {
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) {
    taken[i] = take_lane(slots);
    pieces[i].load(pointer_of_lane(answer.result, max(taken[i], 0)), index,
                   taken[i] >= 0 ? bytes : 0);
  }
}

__device__ void copy_rows(const Answer &answer, unsigned slots, int index, int bytes) {
  while (slots != 0) {
    int taken[kRowsInFlight];
    Piece pieces[kRowsInFlight];
    load_rows(answer, slots, index, bytes, taken, pieces);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      pieces[i].store(pointer_of_lane(answer.reply, max(taken[i], 0)), index,
                      taken[i] >= 0 ? bytes : 0);
    }
  }
}

// In slot order, as the combine kernel adds.
__device__ void sum_rows(const Answer &answer, int replying_slot, int index, int bytes, Half half) {
  float sums[2][8] = {};
  for (unsigned slots = __ballot_sync(kAllLanes, answer.result != nullptr); slots != 0;) {
    int taken[kRowsInFlight];
    Piece pieces[kRowsInFlight];
    load_rows(answer, slots, index, bytes, taken, pieces);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const float weight = __shfl_sync(kAllLanes, answer.weight, max(taken[i], 0));
      add_row(sums[0], taken[i] >= 0 ? weight : -0.0F, pieces[i].values[0], half);
      add_row(sums[1], taken[i] >= 0 ? weight : -0.0F, pieces[i].values[1], half);
    }
  }
  const Piece sum{{half.pack(sums[0]), half.pack(sums[1])}};
  sum.store(pointer_of_lane(answer.reply, replying_slot), index, bytes);
}

__device__ void send_excuses(const Link &link) {
  for (int peer = static_cast<int>(threadIdx.x); peer < link.shape.ranks; peer += kCopyThreads) {
    *reinterpret_cast<Excuse *>(link.part_for(peer, link.replies)) = {.fault = fault_to_tell(link)};
  }
}

template <bool kSums>
__global__ void __launch_bounds__(kCopyThreads, kBlocksPerSm)
    send_replies(const __grid_constant__ ReplyParams params) {
  const Link &link = params.link;
  if (params.lets_next_start) {
    allow_next_kernel();
  }
  warm_up<kCopyThreads>(params);
  wait_for_previous_kernel();
  const bool failed = has_failed(link);
  const uint32_t steps = link.state->steps;
  const int bytes = params.results.row_bytes();
  const int each = params.warps_per_record;
#pragma unroll 1
  for (int job = static_cast<int>(blockIdx.x) * kCopyWarps + warp_index();
       job < params.records.ids.rows * each; job += static_cast<int>(gridDim.x) * kCopyWarps) {
    const Answer answer(params, job / each, kSums);
    unsigned slots = __ballot_sync(kAllLanes, answer.reply != nullptr && !failed);
#pragma unroll 1
    for (int index = job % each; slots != 0 && index < Piece::count_in(bytes); index += each) {
      if constexpr (kSums) {
        sum_rows(answer, __ffs(static_cast<int>(slots)) - 1, index, bytes,
                 half_of(link.shape.dtype));
      } else {
        copy_rows(answer, slots, index, bytes);
      }
    }
  }
  if (failed && !link.direct && blockIdx.x == 0) {
    send_excuses(link);
  }
  if (!failed && link.direct && params.is_last && is_last_block(link)) {
    meet_peers(link, params.replied, {step_number(StepKind::dispatch, steps - 1)});
  }
}

} // namespace

void load_reply_kernels(Kernels &kernels) {
  kernels.load(send_replies<false>);
  kernels.load(send_replies<true>);
}

void launch_reply(const Link &link, const ReplyJob &job, int sms, const Stream &stream) {
  constexpr int kFewestWarps = 4; // for a record, since few of an inbox's rows may be in use
  const int records = job.records.ids.rows;
  const int resident_warps = kBlocksPerSm * kCopyWarps * sms;
  const int warps_per_record =
      std::min(std::max(resident_warps / std::max(records, 1), kFewestWarps),
               Piece::count_in(job.results.row_bytes()));
  launch(link.shape.lean && job.positions != nullptr ? send_replies<true> : send_replies<false>,
         {.blocks = copy_blocks(int64_t{records} * warps_per_record, sms, kBlocksPerSm),
          .threads = kCopyThreads},
         stream, {job, link, Window(link.shape).replied, warps_per_record});
}

} // namespace moekern::cuda
