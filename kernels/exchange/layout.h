// What travels between ranks and where it lies, for the host and the device alike. A token goes to
// a rank as a record, and its results come back as replies. docs/exchange.md has the protocol.
#pragma once

#include "kernels/calls.h"

#include <bit>

namespace moekern {

constexpr int kExchangeLine = 128;    // bytes: records, replies and flags start on such lines
constexpr int kBufferAlignment = 256; // bytes
constexpr int kSumPiece = 4096;       // counters that travel at once, as i64
constexpr int kNoRank = -1;
constexpr int kNoReply = -1;

// In elements, of rows that are `bytes` apart.
constexpr int stride_of(int bytes, DType dtype) {
  const int size = size_of(dtype);
  return size > 0 ? bytes / size : 0;
}

// What all ranks agree on. Defaults are filled in.
struct ExchangeShape {
  int ranks = 1;
  int experts = 1; // of all ranks
  int top_k = 1;
  int hidden = 0;
  int capacity = 0;
  int route_capacity = 0;
  int payload_scales = 0;
  DType dtype = DType::none;
  DType payload = DType::none;
  bool lean = false;
  bool exact_counts = false;

  constexpr int local_experts() const { return experts / ranks; }
  // The most that one rank has for one other.
  constexpr int pair_records() const {
    return capacity < route_capacity ? capacity : route_capacity;
  }
  constexpr int pair_replies() const { return lean ? pair_records() : route_capacity; }
  constexpr int replies_per_record() const { return lean ? 1 : top_k; }
  constexpr int reply_bytes() const { return round_up(hidden * size_of(dtype), kExchangeLine); }

  constexpr Rows replies_at(std::byte *data, int rows) const {
    return {data, dtype, rows, hidden, stride_of(reply_bytes(), dtype)};
  }
};

enum class FaultKind : int {
  none,
  too_many_routes, // `rank` has `amount` routes at `peer`
  too_many_rows,   // `amount` rows came to `rank`, which has room for `limit`
  out_of_step,     // `peer` made another step than `rank`
  silent_peer,     // `rank` waited for `peer` until its timeout
  transport,       // the all-to-all of `rank` gave `amount`
  other_scale,     // `peer` has another static scale than `rank`
  other_capture,   // the step of `peer` is from capture `amount`, and that of `rank` from `limit`
};

// Why an exchange failed. It is the first one that counts.
struct Fault {
  FaultKind kind = FaultKind::none;
  int rank = 0;
  int peer = 0;
  int amount = 0;
  int limit = 0;

  constexpr bool present() const { return kind != FaultKind::none; }
};

// What a rank tells each other one at the start of a dispatch or a sum.
struct alignas(16) Notice {
  uint32_t step = 0; // see step_number
  int records = 0;   // of a sum: its counters
  int replies = 0;
  Fault fault{};      // the sender's, so that all ranks fail in the same step
  uint32_t scale = 0; // see scale_bits
  int capture = 0; // with NCCL, counts the steps that were captured up to this one; 0 if it was not
};

constexpr uint32_t scale_bits(const float *static_scale) {
  return static_scale != nullptr ? std::bit_cast<uint32_t>(*static_scale) : 0;
}

enum class StepKind : uint32_t { dispatch = 1, sum = 2 };

// Never zero, and different for steps that follow each other. `earlier` may wrap round.
constexpr uint32_t step_number(StepKind kind, uint32_t earlier) {
  return earlier << 2U | static_cast<uint32_t>(kind);
}

constexpr StepKind kind_of_step(uint32_t step) { return static_cast<StepKind>(step % 4); }

// Whether `got` follows as many steps as `own` does, of whatever kind it is.
constexpr bool is_same_turn(uint32_t got, uint32_t own) { return got != 0 && got / 4 == own / 4; }

// What is wrong with the notice that `rank` got from `peer`, if anything, going by one that it
// sent.
constexpr Fault judge_notice(const ExchangeShape &shape, const Notice &own, const Notice &got,
                             int rank, int peer) {
  const bool is_sum = kind_of_step(own.step) == StepKind::sum;
  const bool fits = is_sum ? got.records == own.records
                           : got.records >= 0 && got.records <= shape.pair_records() &&
                                 got.replies >= 0 && got.replies <= shape.pair_replies();
  if (got.step != own.step || !fits) {
    return {FaultKind::out_of_step, rank, peer};
  }
  if (got.capture != own.capture) {
    return {FaultKind::other_capture, rank, peer, got.capture, own.capture};
  }
  const bool both_static = got.scale != 0 && own.scale != 0;
  return both_static && got.scale != own.scale ? Fault{FaultKind::other_scale, rank, peer}
                                               : got.fault;
}

// Records as views that share a stride, so that the experts read them where they arrive.
struct Records {
  Rows payload, scales;
  Rows ids, weights; // counted at the receiver; kNoExpert and 0 for routes that are not its own
  Rows reply_rows;   // the place of each route's reply at the sender, or kNoReply
  Rows senders;      // one column

  constexpr Records slice(int first, int count) const {
    return {payload.slice(first, count),    scales.slice(first, count),
            ids.slice(first, count),        weights.slice(first, count),
            reply_rows.slice(first, count), senders.slice(first, count)};
  }
};

// Offsets in bytes. The payload comes first.
struct RecordLayout {
  int scales = 0, ids = 0, weights = 0, reply_rows = 0, sender = 0;
  int notice = 0; // used in the first record of a padded message
  int bytes = 0;

  constexpr explicit RecordLayout(const ExchangeShape &shape)
      : scales(shape.hidden * size_of(shape.payload)),
        ids(round_up(scales + 4 * shape.payload_scales, 16)), weights(ids + 4 * shape.top_k),
        reply_rows(weights + 4 * shape.top_k), sender(reply_rows + 4 * shape.top_k),
        notice(round_up(sender + 4, 16)),
        bytes(round_up(notice + static_cast<int>(sizeof(Notice)), kExchangeLine)) {}
};

constexpr Records records_at(const ExchangeShape &shape, std::byte *data, int rows) {
  const RecordLayout layout(shape);
  const auto field = [&](int offset, DType dtype, int cols) {
    return cols == 0 ? Rows{}
                     : Rows{data + offset, dtype, rows, cols, stride_of(layout.bytes, dtype)};
  };
  return {field(0, shape.payload, shape.hidden),
          field(layout.scales, DType::f32, shape.payload_scales),
          field(layout.ids, DType::i32, shape.top_k),
          field(layout.weights, DType::f32, shape.top_k),
          field(layout.reply_rows, DType::i32, shape.top_k),
          field(layout.sender, DType::i32, 1)};
}

// Where one route goes.
struct Destination {
  int rank = kNoRank;
  int expert = kNoExpert; // counted at that rank
};

// `slot` is what ExpertIds::resolve gives.
constexpr Destination destination_of(const ExchangeShape &shape, int slot) {
  return slot < 0 ? Destination{}
                  : Destination{slot / shape.local_experts(), slot % shape.local_experts()};
}

// `opens_record`: no earlier route of the token goes to the same rank.
constexpr bool gets_reply(const ExchangeShape &shape, bool opens_record) {
  return opens_record || !shape.lean;
}

// One route's share of the sum at its token's rank.
struct Term {
  int source; // a row of the replies, kIdentityExpert or kNoExpert
  float weight;
};

// `reply` is what the dispatch kept for the route.
constexpr Term term_of(const ExchangeShape &shape, const CombineCall &call, int token, int slot,
                       int reply) {
  const float weight = call.weights.row<float>(token)[slot];
  if (reply != kNoReply) {
    return {reply, shape.lean || !call.weighs ? 1.0F : weight};
  }
  const bool identity =
      call.ids.present() && call.meaning.resolve(call.ids.index(token, slot)) == kIdentityExpert;
  return {identity ? kIdentityExpert : kNoExpert, weight};
}

// Deals out the offsets of buffers that follow each other.
class BufferOffsets {
public:
  constexpr size_t take(size_t count, size_t bytes_each) {
    const size_t offset = end_;
    end_ += round_up<size_t>(count * bytes_each, kBufferAlignment);
    return offset;
  }
  constexpr size_t end() const { return end_; }

private:
  size_t end_ = 0;
};

// The buffers of a transport that carries messages. Each has an equal part for each rank, which
// holds that rank's records or replies without gaps, in the order of tokens and then of routes.
struct Mailboxes {
  struct Side {
    size_t notices = 0, records = 0, replies = 0, counters = 0;
  };

  Side out, in;
  size_t bytes = 0;

  constexpr explicit Mailboxes(const ExchangeShape &shape) {
    const auto ranks = static_cast<size_t>(shape.ranks);
    BufferOffsets offsets;
    for (Side *side : {&out, &in}) {
      *side = {offsets.take(ranks, sizeof(Notice)),
               offsets.take(ranks * shape.pair_records(), RecordLayout(shape).bytes),
               offsets.take(ranks * shape.pair_replies(), shape.reply_bytes()),
               offsets.take(ranks * kSumPiece, sizeof(int64_t))};
    }
    bytes = offsets.end();
  }
};

// The memory of a rank that its peers write into. Records and replies have places that follow from
// their token alone, so a sender needs no count of its other tokens.
struct Window {
  size_t notices = 0;  // a line for each sender, in two halves that steps use in turn
  size_t replied = 0;  // a line for each sender: the number of the step whose replies are there
  size_t records = 0;  // see record_row
  size_t replies = 0;  // see reply_row
  size_t counters = 0; // a piece for each sender, in two halves likewise
  size_t marks = 0;    // a byte for each record: 1 if it has a route here, else 0
  size_t bytes = 0;

  constexpr explicit Window(const ExchangeShape &shape) {
    const auto ranks = static_cast<size_t>(shape.ranks);
    const auto capacity = static_cast<size_t>(shape.capacity);
    BufferOffsets offsets;
    notices = offsets.take(2 * ranks, kExchangeLine);
    replied = offsets.take(ranks, kExchangeLine);
    records = offsets.take(ranks * capacity, RecordLayout(shape).bytes);
    replies = offsets.take(capacity * shape.top_k, shape.reply_bytes());
    counters = offsets.take(2 * ranks * kSumPiece, sizeof(int64_t));
    marks = offsets.take(ranks * capacity, 1);
    bytes = offsets.end();
  }

  static constexpr int record_row(const ExchangeShape &shape, int sender, int token) {
    return sender * shape.capacity + token;
  }
  static constexpr int reply_row(const ExchangeShape &shape, int token, int slot) {
    return token * shape.top_k + slot;
  }
  // Of a notice, or a piece of counters, in the step that follows `earlier` ones.
  static constexpr int place_in_turn(const ExchangeShape &shape, int sender, uint32_t earlier) {
    return static_cast<int>(earlier % 2) * shape.ranks + sender;
  }
};

static_assert(sizeof(Notice) <= kExchangeLine);

} // namespace moekern
