// Launchers of the exchange's kernels.
//
// With peer memory, a rank waits for the others in one block: the last of the kernel that sent.
// So a wait never holds the SMs that a peer, or another exchange, needs in order to end it. With
// `lets_next_start`, the next kernel is resident during the wait. It must then have few blocks, and
// must not let its own successor start before the wait has ended.
#pragma once

#include "kernels/cuda/combine/combine.h"
#include "kernels/cuda/exchange/link.h"
#include "kernels/cuda/sort/sort.h"
#include "kernels/exchange/exchanger.h"

namespace moekern::cuda {

struct SendJob {
  Outgoing tokens;
  Prelude prelude{}; // may write what `tokens` holds
  bool lets_next_start = false;
};

// The records that a dispatch has brought.
struct Inbox {
  Records records;
  // A byte for each of a sender's pair_records(), sender by sender: 1 if that record came, else 0.
  const std::byte *marks = nullptr;
  bool packed = false; // `records` has just those, and else all
  int likely_routes = 0;
};

struct UnpackJob {
  Inbox inbox;
  DispatchCall call;
  int *row_of_record; // written for those that came
};

// `results` has a row for each route at `positions`, which lean mode weighs and sums. Or it has
// replies_per_record() rows for each record at `row_of_record`, which go as they are.
struct ReplyJob {
  Records records;
  Rows results;
  const int *positions = nullptr;
  const int *row_of_record = nullptr;
  bool weighs = true;
  bool is_last = true; // of its step
  bool lets_next_start = false;
};

// The cells of a sum from `first` on, counted along its rows.
struct CounterPiece {
  SumCall call;
  int first = 0;

  constexpr int cells() const { return call.input.rows * call.input.cols; }
  constexpr bool is_last() const { return first + kSumPiece >= cells(); }
  constexpr int count() const { return is_last() ? cells() - first : kSumPiece; }
};

void load_send_kernels(Kernels &kernels);
void launch_send(const Link &link, const SendJob &job, int sms, const Stream &stream);

void load_unpack_kernel(Kernels &kernels);
// `few` blocks are enough for an inbox that is small.
int unpack_blocks(const ExchangeShape &shape, int tokens, int few, int sms);
void launch_unpack(const Link &link, const UnpackJob &job, int blocks, const Stream &stream);

void load_reply_kernels(Kernels &kernels);
void launch_reply(const Link &link, const ReplyJob &job, int sms, const Stream &stream);

// In combine.cu. `call.input` are this rank's replies, and `call` has the tokens from `first` on.
int add_replies_blocks(int tokens, int hidden);
void launch_add_replies(const Link &link, const CombineCall &call, int first, const Stream &stream);

void load_counter_kernels(Kernels &kernels);
void launch_sum_with_peers(const Link &link, const SumCall &call, const Stream &stream);
void launch_post_counters(const Link &link, const CounterPiece &piece, const Stream &stream);
// The last piece zeroes the whole output of an exchange that has failed.
void launch_add_counters(const Link &link, const CounterPiece &piece, const Stream &stream);

// The rest is for messages.
void load_message_kernels(Kernels &kernels);
// Opens a dispatch: gives records and replies their rows, and writes notices and padding.
void launch_address(const Link &link, const Outgoing &tokens, const Stream &stream);
void launch_announce_sum(const Link &link, int counters, const Stream &stream);
// Judges the notices that came, and writes an Inbox's `marks` unless that is null.
void launch_judge_notices(const Link &link, std::byte *marks, const Stream &stream);
// Fails if a peer sent its excuse in place of replies.
void launch_judge_replies(const Link &link, const Stream &stream);
void launch_fail(const Link &link, const Fault &fault, const Stream &stream);

} // namespace moekern::cuda
