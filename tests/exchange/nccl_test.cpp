// What differs between a caller's NCCL communicator and the exchange's own.
#include "nccl.h"
#include "scenario.h"
#include "trip.h"

#include <future>
#include <thread>

#define TEST_OF_NCCL(function, name, tags)                                                         \
  DEFINE_SCENARIO(function);                                                                       \
  TEST_ON_NCCL(function, name, tags)                                                               \
  void function(Rank &rank)

namespace test {
namespace {

TEST_OF_NCCL(own_communicator, "the exchange makes its own communicator, for any stream", "") {
  moekern_exchange_options options = usual_options(rank);
  options.nccl_comm = nullptr;
  options.counts = MOEKERN_COUNTS_EXACT;
  const Exchange exchange(rank, options);
  void *const per_thread = reinterpret_cast<void *>(0x2);
  for (void *stream : {rank.stream, static_cast<void *>(nullptr), per_thread}) {
    rank.stream = stream;
    full_trip(rank, options, stream == nullptr ? Load::single : Load::uniform).run(exchange);
  }
}

TEST_OF_NCCL(unfit_communicator, "a communicator of other ranks is refused", "") {
  const auto create = [&](const moekern_exchange_options &options) {
    return ending_of([&] { const Exchange exchange(rank, options, Exchange::Unconnected{}); });
  };
  moekern_exchange_options options = usual_options(rank);
  options.rank = 1 - rank.index;
  require(create(options), MOEKERN_STATUS_INVALID_ARGUMENT,
          text("options.nccl_comm has rank ", rank.index));
  options.ranks = 4;
  require(create(options), MOEKERN_STATUS_INVALID_ARGUMENT, "options.nccl_comm has ranks 2");
}

TEST_OF_NCCL(absent_peer, "a rank that never connects fails the other", "[deadline]") {
  const Exchange exchange(rank, impatient(usual_options(rank)), Exchange::Unconnected{});
  const std::vector<moekern_exchange_card> cards = rank.swap_cards(exchange.card);
  if (rank.index == 1) {
    return rank.mesh.outlive_peers();
  }
  require(ending_of([&] {
            call(moekern_exchange_connect, &exchange.handle, 1, cards.data(), cards.size());
          }),
          MOEKERN_STATUS_PEER_FAILED, "not all other ranks connected");
  call(moekern_exchange_destroy, exchange.handle);
}

TEST_OF_NCCL(callers_abort, "the status tells the caller to abort its communicator", "[deadline]") {
  moekern_exchange_options options = usual_options(rank);
  options.timeout_ms = impatient(options).timeout_ms;
  const Exchange exchange(rank, options);
  rank.meets = false;
  if (rank.index == 1) {
    rank.meet();
    return nccl::abort_communicator();
  }
  Trip trip = full_trip(rank, options);
  std::future<void> aborted = std::async(std::launch::async, [&] {
    while (exchange.status().status == MOEKERN_STATUS_OK) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    nccl::abort_communicator();
  });
  require(trip.dispatch(exchange), MOEKERN_STATUS_PEER_FAILED, "stayed silent");
  aborted.get();
  require(all_are(trip.received.ids, -1), "no rows came");
  rank.meet();
}

} // namespace
} // namespace test
