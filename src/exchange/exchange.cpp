// The life of an exchange: creation, connection, failure and destruction.
#include "src/exchange/exchange.h"

#include "src/core/edge.h"
#include "src/exchange/card.h"
#include "src/exchange/options.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <thread>

namespace moekern {
namespace {

using Exchanges = std::vector<std::shared_ptr<Exchange>>;

// It needs no heap. The step has been made, so OUT_OF_MEMORY must not take its failure's place:
// callers would take it for a refusal.
[[noreturn]] void fail_step(moekern_status status, const char *format,
                            std::same_as<int> auto... numbers) {
  moekern_error failure{status, {}};
  std::snprintf(failure.message, sizeof failure.message, format, numbers...);
  throw moekern_error(failure);
}

void check_own_card(const Exchange &exchange, int index,
                    std::span<const moekern_exchange_card> cards) {
  const auto rank = static_cast<size_t>(exchange.options().rank);
  if (rank >= cards.size() || !exchange.has_card(cards[rank])) {
    refuse({"exchanges[", index, "] is of rank ", rank, ", so cards[", rank,
            "] must be the card that was created with it"});
  }
  if (exchange.connected) {
    refuse({"exchanges[", index, "] is connected already, but may be connected only once"});
  }
}

// The exchanges of this process that the cards were created with.
Exchanges find_neighbours(std::span<const moekern_exchange_card> cards) {
  Exchanges found;
  for (const moekern_exchange_card &card : cards) {
    const auto exchange = std::static_pointer_cast<Exchange>(
        find_object_if_live(Kind::exchange, handle_in(card).opaque));
    if (exchange && exchange->has_card(card)) {
      found.push_back(exchange);
    }
  }
  return found;
}

// They take turns, since each may need the others to get on.
void connect_all(Exchanges waiting, std::span<const Address> addresses) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    std::erase_if(waiting, [&](const auto &exchange) {
      return exchange->connected = exchange->exchanger().try_to_connect(addresses);
    });
    if (waiting.empty()) {
      return;
    }
    const ExchangeOptions &options = waiting.front()->options();
    if (std::chrono::steady_clock::now() - start > std::chrono::milliseconds(options.timeout_ms)) {
      fail(MOEKERN_STATUS_PEER_FAILED, {"rank ", options.rank, " waited ", options.timeout_ms,
                                        " ms, but not all other ranks connected"});
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

} // namespace

Exchange::Turn::Turn(Exchange &exchange) : exchange_(exchange) {
  if (exchange.busy_.test_and_set(std::memory_order_acquire)) {
    refuse({"exchange is in use by another call, but must make one at a time"});
  }
}

Exchange::Exchange(std::shared_ptr<Context> context, const moekern_exchange_options *options)
    : context_(std::move(context)), options_(read_exchange_options(*context_->backend, options)),
      exchanger_(context_->backend->make_exchanger(options_)),
      card_(make_card(options_, exchanger_->address())) {}

void Exchange::sign(moekern_exchange handle) {
  const std::scoped_lock lock(card_mutex_);
  sign_card(card_, handle);
}

bool Exchange::has_card(const moekern_exchange_card &card) const {
  const std::scoped_lock lock(card_mutex_);
  return std::memcmp(&card, &card_, sizeof card) == 0;
}

void Exchange::meet(const Exchange &neighbour) {
  if (&neighbour != this && options_.transport == TransportKind::peer_memory) {
    neighbours_.push_back(neighbour.context_);
    exchanger_->meet(*neighbour.exchanger_);
  }
}

void Exchange::check_healthy() const {
  if (abandoned_) {
    fail_step(MOEKERN_STATUS_PEER_FAILED, "the thread of rank %d ended inside its all-to-all",
              options_.rank);
  }
  const Fault fault = exchanger_->fault();
  switch (fault.kind) {
  case FaultKind::none:
    return;
  case FaultKind::too_many_routes:
    fail_step(MOEKERN_STATUS_CAPACITY_EXCEEDED,
              "rank %d had %d routes at rank %d, but route_capacity is %d", fault.rank,
              fault.amount, fault.peer, fault.limit);
  case FaultKind::too_many_rows:
    fail_step(MOEKERN_STATUS_CAPACITY_EXCEEDED,
              "rank %d was sent %d rows, but its args.received has %d", fault.rank, fault.amount,
              fault.limit);
  case FaultKind::silent_peer:
    fail_step(MOEKERN_STATUS_PEER_FAILED,
              "rank %d heard nothing from rank %d within its timeout_ms", fault.rank, fault.peer);
  case FaultKind::transport:
    fail_step(MOEKERN_STATUS_PEER_FAILED,
              "the all-to-all of rank %d gave %d: a peer died or stayed silent, or the transport "
              "failed",
              fault.rank, fault.amount);
  case FaultKind::other_scale:
    fail_step(MOEKERN_STATUS_PEER_FAILED,
              "the banks of rank %d have another input_scale than those of rank %d, but with an "
              "e4m3 payload all ranks must have the same",
              fault.peer, fault.rank);
  case FaultKind::other_capture:
    fail_step(
        MOEKERN_STATUS_PEER_FAILED,
        "rank %d ran its captured step %d and rank %d its captured step %d (0 means outside a "
        "graph), but with NCCL all ranks must capture the same steps and replay the same graphs",
        fault.peer, fault.amount, fault.rank, fault.limit);
  case FaultKind::out_of_step:
    break;
  }
  fail_step(MOEKERN_STATUS_PEER_FAILED,
            "rank %d made another step than rank %d, but all ranks must make the same steps in the "
            "same order",
            fault.peer, fault.rank);
}

void Exchange::check_ready(bool combines, void *stream) const {
  context_->check_stream(stream);
  check_healthy();
  if (!connected) {
    refuse({"exchange is not connected, but must have been given to moekern_exchange_connect"});
  }
  exchanger_->check_stream(stream);
  if (combines && !dispatched) {
    refuse({"exchange has no dispatch to combine, but each combine must follow one"});
  }
  if (!combines && dispatched) {
    refuse({"exchange has dispatched, so its next step must be moekern_exchange_combine"});
  }
}

} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_exchange_create(moekern_context context,
                                                      const moekern_exchange_options *options,
                                                      moekern_exchange *exchange,
                                                      moekern_exchange_card *card,
                                                      moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(exchange, "exchange");
    check_not_null(card, "card");
    const auto made = std::make_shared<Exchange>(owner, options);
    *exchange = publish(made);
    made->sign(*exchange);
    *card = made->card();
  });
}

MOEKERN_EXPORT moekern_status moekern_exchange_connect(const moekern_exchange *exchanges,
                                                       size_t exchange_count,
                                                       const moekern_exchange_card *cards,
                                                       size_t card_count, moekern_error *error) {
  return guarded(error, [&] {
    const int count =
        check_count(exchange_count, "exchange_count", {1, MOEKERN_MAX_EXCHANGE_RANKS, "ranks"});
    check_not_null(exchanges, "exchanges");
    const std::vector<Address> addresses = read_cards(cards, card_count);
    Exchanges own;
    std::deque<Exchange::Turn> turns;
    for (int index = 0; index < count; ++index) {
      const auto exchange = find<Exchange>(exchanges[index]);
      if (std::ranges::count(own, exchange) != 0) {
        refuse({"exchanges[", index, "] repeats an earlier one, but each must be given once"});
      }
      turns.emplace_back(*own.emplace_back(exchange));
      check_own_card(*exchange, index, {cards, card_count});
      // NCCL needs one group round the transfers of all GPUs of a thread, and a step has its own.
      if (index > 0 && exchange->options().transport == TransportKind::nccl) {
        fail(MOEKERN_STATUS_UNSUPPORTED, {"exchange_count is ", count,
                                          ", but must be 1 for MOEKERN_TRANSPORT_NCCL, whose ranks "
                                          "each need a thread or a process of their own"});
      }
    }
    for (const auto &neighbour : find_neighbours({cards, card_count})) {
      for (const auto &exchange : own) {
        exchange->meet(*neighbour);
      }
    }
    connect_all(own, addresses);
  });
}

MOEKERN_EXPORT moekern_status moekern_exchange_destroy(moekern_exchange exchange,
                                                       moekern_error *error) {
  return guarded(error, [&] { erase_object(Kind::exchange, exchange.opaque); });
}

MOEKERN_EXPORT moekern_status moekern_exchange_status(moekern_exchange exchange,
                                                      moekern_error *error) {
  return guarded(error, [&] { find<Exchange>(exchange)->check_healthy(); });
}
