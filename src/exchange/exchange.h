#pragma once

#include "kernels/exchange/exchanger.h"
#include "kernels/host/mutex.h"
#include "src/api/context.h"
#include "src/core/edge.h"
#include "src/core/fields.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

namespace moekern {

class Exchange {
public:
  using Handle = moekern_exchange;
  static constexpr Kind kKind = Kind::exchange;

  // The sizes of a dispatch that awaits its combine.
  struct Dispatched {
    int tokens, received_rows;
  };

  // A call's sole use of the exchange. A second one is refused rather than queued, since no order
  // that a lock picked would be the same on all ranks.
  class Turn {
  public:
    explicit Turn(Exchange &exchange);
    ~Turn() { exchange_.busy_.clear(std::memory_order_release); }
    Turn(const Turn &) = delete;
    Turn &operator=(const Turn &) = delete;

  private:
    Exchange &exchange_;
  };

  Exchange(std::shared_ptr<Context> context, const moekern_exchange_options *options);

  const Context &context() const { return *context_; }
  const ExchangeOptions &options() const { return options_; }
  const ExchangeShape &shape() const { return options_.shape; }
  const moekern_exchange_card &card() const { return card_; }
  bool has_card(const moekern_exchange_card &card) const;
  Exchanger &exchanger() const { return *exchanger_; }
  Range tokens() const { return {0, shape().capacity, "the exchange's capacity"}; }

  // Completes the card, before the caller gets it.
  void sign(moekern_exchange handle);
  // Introduces another rank of this process. It needs a Turn.
  void meet(const Exchange &neighbour);

  // Throws the fault, if there is one.
  void check_healthy() const;

  // Runs `work`, which checks its arguments and makes a step.
  template <class Work> void step(bool combines, void *stream, const Work &work) {
    const Turn turn(*this);
    check_ready(combines, stream);
    try {
      work();
    } catch (...) {
      abandoned_ = thread_is_ending();
      throw;
    }
    check_healthy();
  }

  // These need a Turn.
  bool connected = false;
  std::optional<Dispatched> dispatched;

private:
  void check_ready(bool combines, void *stream) const;

  std::shared_ptr<Context> context_;                 // first, so that it outlives the exchanger
  std::vector<std::shared_ptr<Context>> neighbours_; // likewise
  ExchangeOptions options_;
  std::unique_ptr<Exchanger> exchanger_;
  mutable ForkSafeMutex
      card_mutex_; // another process's card may name the handle before it is signed
  moekern_exchange_card card_;
  std::atomic_flag busy_;
  std::atomic<bool> abandoned_ = false; // a thread ended in the caller's all-to-all
};

} // namespace moekern
