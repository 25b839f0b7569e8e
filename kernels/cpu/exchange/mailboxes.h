// One rank's mailboxes on the CPU: what is packed into them, moved, and taken out.
#pragma once

#include "kernels/cpu/stages.h"
#include "kernels/exchange/transport.h"
#include "kernels/host/mutex.h"

#include <cstdlib>
#include <mutex>

namespace moekern::cpu {

// Rows of one dtype and width. Absent ones are skipped.
void copy_row(const Rows &to, int64_t to_row, const Rows &from, int64_t from_row);
void fill_bytes(const Rows &rows, int byte);

// Calls that give false have met a fault. The order is that of their declarations.
class Post {
public:
  Post(const Machine &machine, const ExchangeOptions &options);

  [[nodiscard]] bool send_records(const Outgoing &tokens);
  // All that came, with gaps whose ids are kNoExpert.
  Records inbox() const;
  // The rows of the inbox that are no gaps.
  std::span<const int> arrivals() const { return arrivals_; }
  int records_from(int rank) const { return received_[rank].records; }
  // Answers one row of the inbox with replies_per_record() rows of `results`. Threads may share it.
  void reply(int record, const Rows &results, int64_t first_result) const;
  [[nodiscard]] bool send_replies();
  // The sum for the tokens from `first_token` on, with the replies in place of `call.input`.
  void add_replies(const CombineCall &call, int first_token) const;

  [[nodiscard]] bool sum(const SumCall &call);

  Fault fault() const;
  // Gives whether there was none.
  bool note(const Fault &fault);

private:
  template <class T> T *at(size_t offset) const { return reinterpret_cast<T *>(memory_ + offset); }
  Records outbox() const;
  Notice &padded_notice(const Mailboxes::Side &side, int rank) const;
  bool moved(int result) { return result == 0 || note({FaultKind::transport, rank_, 0, result}); }

  void begin_step(StepKind kind, const float *static_scale = nullptr);
  void address(const Outgoing &tokens);
  void address_token(const Outgoing &tokens, int token);
  void pack_payloads(const Outgoing &tokens) const;
  bool swap_notices();
  bool move_padded_records();
  bool judge_notices();
  void list_arrivals();

  const Machine &machine_;
  ExchangeShape shape_;
  int rank_;
  Mailboxes boxes_;
  std::unique_ptr<void, decltype(&std::free)> allocation_;
  std::byte *memory_;
  Transport transport_;

  uint32_t steps_ = 0;
  std::vector<Notice> sent_, received_;
  std::vector<int> routes_to_;      // each rank
  std::vector<int> record_rows_;    // by route: the outbox's row that it opens, or -1
  std::vector<int> reply_of_route_; // a row of the replies that come, or kNoReply
  std::vector<int> arrivals_;
  int inbox_rows_ = 0;

  mutable ForkSafeMutex fault_mutex_;
  Fault fault_;
};

} // namespace moekern::cpu
