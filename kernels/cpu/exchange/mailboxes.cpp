#include "kernels/cpu/exchange/mailboxes.h"

#include "kernels/failure.h"

#include <cstring>

namespace moekern::cpu {
namespace {

// Zeroed, since padding travels too.
void *allocate_mailboxes(size_t bytes) {
  void *data = std::calloc(bytes + kBufferAlignment, 1);
  if (data == nullptr) {
    throw Failure(
        MOEKERN_STATUS_OUT_OF_MEMORY,
        "options need buffers of " + std::to_string(bytes) +
            " bytes, more than the system can allocate: lower capacity or route_capacity");
  }
  return data;
}

} // namespace

void copy_row(const Rows &to, int64_t to_row, const Rows &from, int64_t from_row) {
  if (to.present()) {
    std::memcpy(to.start_of(to_row), from.start_of(from_row), to.row_bytes());
  }
}

void fill_bytes(const Rows &rows, int byte) {
  for (int row = 0; row < rows.rows; ++row) {
    std::memset(rows.start_of(row), byte, rows.row_bytes());
  }
}

Post::Post(const Machine &machine, const ExchangeOptions &options)
    : machine_(machine), shape_(options.shape), rank_(options.rank), boxes_(shape_),
      allocation_(allocate_mailboxes(boxes_.bytes), std::free),
      memory_(BasicScratch<kBufferAlignment>(allocation_.get()).take<std::byte>(boxes_.bytes)),
      transport_(options, memory_), sent_(shape_.ranks), received_(shape_.ranks),
      routes_to_(shape_.ranks), record_rows_(static_cast<size_t>(shape_.capacity) * shape_.top_k),
      reply_of_route_(record_rows_.size()) {
  arrivals_.reserve(static_cast<size_t>(shape_.ranks) * shape_.pair_records());
}

Fault Post::fault() const {
  const std::scoped_lock lock(fault_mutex_);
  return fault_;
}

bool Post::note(const Fault &fault) {
  const std::scoped_lock lock(fault_mutex_);
  if (!fault_.present()) {
    fault_ = fault;
  }
  return !fault.present();
}

Records Post::outbox() const {
  return records_at(shape_, memory_ + boxes_.out.records, shape_.ranks * shape_.pair_records());
}

Records Post::inbox() const { return records_at(shape_, memory_ + boxes_.in.records, inbox_rows_); }

Notice &Post::padded_notice(const Mailboxes::Side &side, int rank) const {
  const RecordLayout layout(shape_);
  const size_t first_record = static_cast<size_t>(rank) * shape_.pair_records();
  return *at<Notice>(side.records + first_record * layout.bytes + layout.notice);
}

void Post::begin_step(StepKind kind, const float *static_scale) {
  std::ranges::fill(sent_,
                    Notice{.step = step_number(kind, steps_++), .scale = scale_bits(static_scale)});
}

bool Post::send_records(const Outgoing &tokens) {
  begin_step(StepKind::dispatch, tokens.static_scale);
  address(tokens);
  pack_payloads(tokens);
  const bool arrived =
      shape_.exact_counts
          ? swap_notices() && moved(transport_.move_records(sent_, received_, nullptr))
          : move_padded_records();
  if (arrived) {
    list_arrivals();
  }
  return arrived;
}

// Writes all of the records but their payloads. If one rank's are too many, every notice says so.
void Post::address(const Outgoing &tokens) {
  std::ranges::fill(routes_to_, 0);
  for (int token = 0; token < tokens.ids.rows; ++token) {
    address_token(tokens, token);
  }
  const auto most = std::ranges::max_element(routes_to_);
  if (*most > shape_.route_capacity) {
    const Fault fault{FaultKind::too_many_routes, rank_,
                      static_cast<int>(most - routes_to_.begin()), *most, shape_.route_capacity};
    for (Notice &notice : sent_) {
      notice.fault = fault;
    }
  }
}

void Post::address_token(const Outgoing &tokens, int token) {
  const Records records = outbox();
  std::array<int, MOEKERN_MAX_TOP_K> ranks{};
  for (int slot = 0; slot < shape_.top_k; ++slot) {
    const int route = token * shape_.top_k + slot;
    const auto [rank, expert] =
        destination_of(shape_, tokens.meaning.resolve(tokens.ids.index(token, slot)));
    ranks[slot] = rank;
    record_rows_[route] = -1;
    reply_of_route_[route] = kNoReply;
    if (rank == kNoRank || ++routes_to_[rank] > shape_.route_capacity) {
      continue;
    }
    Notice &notice = sent_[rank];
    const bool opens = std::count(ranks.begin(), ranks.begin() + slot, rank) == 0;
    notice.records += opens ? 1 : 0;
    const int row = rank * shape_.pair_records() + notice.records - 1;
    if (opens) {
      record_rows_[route] = row;
      std::fill_n(records.ids.row<int32_t>(row), shape_.top_k, kNoExpert);
      std::fill_n(records.weights.row<float>(row), shape_.top_k, 0.0F);
      std::fill_n(records.reply_rows.row<int32_t>(row), shape_.top_k, kNoReply);
      *records.senders.row<int32_t>(row) = rank_;
    }
    records.ids.row<int32_t>(row)[slot] = expert;
    records.weights.row<float>(row)[slot] = tokens.weights.row<float>(token)[slot];
    if (gets_reply(shape_, opens)) {
      records.reply_rows.row<int32_t>(row)[slot] = notice.replies;
      reply_of_route_[route] = rank * shape_.pair_replies() + notice.replies++;
    }
  }
}

void Post::pack_payloads(const Outgoing &tokens) const {
  const Records records = outbox();
  machine_.pool.for_each_row(tokens.ids.rows * shape_.top_k, shape_.hidden, [&](int route) {
    if (const int row = record_rows_[route]; row >= 0) {
      copy_row(records.payload, row, tokens.payload, route / shape_.top_k);
      copy_row(records.scales, row, tokens.scales, route / shape_.top_k);
    }
  });
}

bool Post::swap_notices() {
  std::ranges::copy(sent_, at<Notice>(boxes_.out.notices));
  if (!moved(transport_.move_notices(nullptr))) {
    return false;
  }
  std::copy_n(at<Notice>(boxes_.in.notices), shape_.ranks, received_.begin());
  return judge_notices();
}

bool Post::move_padded_records() {
  const int part = shape_.pair_records();
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    const int used = sent_[rank].records;
    fill_bytes(outbox().ids.slice(rank * part + used, part - used), kNoExpert);
    padded_notice(boxes_.out, rank) = sent_[rank];
  }
  if (!moved(transport_.move_records(sent_, received_, nullptr))) {
    return false;
  }
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    received_[rank] = padded_notice(boxes_.in, rank);
  }
  return judge_notices();
}

bool Post::judge_notices() {
  for (int peer = 0; peer < shape_.ranks; ++peer) {
    if (!note(judge_notice(shape_, sent_[peer], received_[peer], rank_, peer))) {
      return false;
    }
  }
  return true;
}

void Post::list_arrivals() {
  arrivals_.clear();
  inbox_rows_ = 0;
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    const int first = shape_.exact_counts ? inbox_rows_ : rank * shape_.pair_records();
    inbox_rows_ = first + received_[rank].records;
    for (int row = first; row < inbox_rows_; ++row) {
      arrivals_.push_back(row);
    }
  }
}

// A transport may garble what it carries, so no value of the record is trusted as an index.
void Post::reply(int record, const Rows &results, int64_t first_result) const {
  const Records records = inbox();
  const Rows replies = shape_.replies_at(memory_ + boxes_.out.replies, 0);
  const int sender = *records.senders.row<int32_t>(record);
  for (int slot = 0; slot < shape_.top_k && sender >= 0 && sender < shape_.ranks; ++slot) {
    const int row = records.reply_rows.row<int32_t>(record)[slot];
    if (row >= 0 && row < shape_.pair_replies()) {
      copy_row(replies, sender * shape_.pair_replies() + row, results,
               first_result + (shape_.lean ? 0 : slot));
    }
  }
}

bool Post::send_replies() { return moved(transport_.move_replies(sent_, received_, nullptr)); }

// The kernel of moekern_combine adds the terms, so that the bits are the same. It wants a token's
// rows side by side, so they are gathered a piece at a time.
void Post::add_replies(const CombineCall &call, int first_token) const {
  constexpr int kGathered = 2048; // values, on the stack
  const int top_k = shape_.top_k;
  const int most = kGathered / top_k / MOEKERN_WIDTH_MULTIPLE * MOEKERN_WIDTH_MULTIPLE;
  const Rows replies = shape_.replies_at(memory_ + boxes_.in.replies, 0);
  machine_.pool.for_each_row(call.output.rows, int64_t{top_k} * shape_.hidden, [&](int token) {
    std::array<int32_t, MOEKERN_MAX_TOP_K> sources{}, ids{};
    std::array<float, MOEKERN_MAX_TOP_K> weights{};
    for (int slot = 0; slot < top_k; ++slot) {
      const Term term =
          term_of(shape_, call, token, slot, reply_of_route_[(first_token + token) * top_k + slot]);
      sources[slot] = term.source;
      ids[slot] = term.source == kNoExpert ? kNoExpert : term.source == kIdentityExpert ? 1 : 0;
      weights[slot] = term.weight;
    }
    std::array<float, kGathered> gathered;
    for (int first = 0; first < shape_.hidden; first += most) {
      const int width = std::min(most, shape_.hidden - first);
      const auto piece = [&](const Rows &rows, int row) {
        return rows.present() ? Rows{rows.start_of(row) + int64_t{first} * size_of(rows.dtype),
                                     rows.dtype, 1, width, width}
                              : Rows{};
      };
      const Rows input{gathered.data(), shape_.dtype, top_k, width, width};
      for (int slot = 0; slot < top_k; ++slot) {
        if (const int source = sources[slot]; source >= 0) {
          copy_row(input, slot, piece(replies, source), 0);
        }
      }
      machine_.kernels.combine_token({.input = input,
                                      .weights = {weights.data(), DType::f32, 1, top_k, top_k},
                                      .ids = {ids.data(), DType::i32, 1, top_k, top_k},
                                      .output = piece(call.output, token),
                                      .meaning = {.experts = 1, .identity_experts = 1},
                                      .identity_input = piece(call.identity_input, token),
                                      .shared = piece(call.shared, token),
                                      .shared_weights = call.shared_weights.slice(token, 1)},
                                     0);
    }
  });
}

bool Post::sum(const SumCall &call) {
  const int cols = call.input.cols;
  const int total = call.input.rows * cols;
  begin_step(StepKind::sum);
  for (Notice &notice : sent_) {
    notice.records = total;
  }
  if (!swap_notices()) {
    return false;
  }
  for (int first = 0; first < total; first += kSumPiece) {
    const int count = std::min(kSumPiece, total - first);
    for (int cell = first; cell < first + count; ++cell) {
      at<int64_t>(boxes_.out.counters)[cell - first] = call.input.index(cell / cols, cell % cols);
    }
    if (!moved(transport_.move_counters(count, nullptr))) {
      return false;
    }
    for (int cell = first; cell < first + count; ++cell) {
      uint64_t sum = 0;
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        sum += at<uint64_t>(boxes_.in.counters)[rank * count + cell - first];
      }
      if (call.output.dtype == DType::i64) {
        call.output.row<uint64_t>(cell / cols)[cell % cols] = sum;
      } else {
        call.output.row<uint32_t>(cell / cols)[cell % cols] = static_cast<uint32_t>(sum);
      }
    }
  }
  return true;
}

} // namespace moekern::cpu
