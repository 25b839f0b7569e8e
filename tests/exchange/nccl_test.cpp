// What differs between a caller's NCCL communicator and the exchange's own.
#include "nccl.h"
#include "scenario.h"
#include "trip.h"

#include <array>
#include <atomic>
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

TEST_OF_NCCL(one_thread, "one thread cannot drive two ranks", "") {
  std::deque<Exchange> both;
  for (const size_t index : {0, 1}) {
    moekern_exchange_options options = usual_options(rank);
    options.rank = index;
    options.nccl_comm = nullptr;
    both.emplace_back(rank, options, Exchange::Unconnected{});
  }
  const std::array handles{both[0].handle, both[1].handle};
  const std::array cards{both[0].card, both[1].card};
  require(ending_of([&] { call(moekern_exchange_connect, handles.data(), 2, cards.data(), 2); }),
          MOEKERN_STATUS_UNSUPPORTED, "exchange_count is 2");
}

// A sum of one counter, in place.
struct Sum {
  Sum(const Rank &rank, const Exchange &chosen)
      : exchange(chosen), frame(rank.device, false), view(flat(frame.out(counter))) {
    counter.set(0, 0, 1);
    frame.refresh();
  }

  void enqueue(void *stream) const {
    const moekern_sum_args args{sizeof args, view, view};
    call(moekern_exchange_sum, exchange.handle, &args, stream);
  }

  const Exchange &exchange;
  Table counter{kI32, 1, 1};
  Frame frame;
  moekern_tensor view;
};

TEST_OF_NCCL(lone_capture, "ranks that do not capture alike get a status", "") {
  for (const bool both_capture : {false, true}) {
    const Exchange exchange(rank, usual_options(rank));
    const Sum sum(rank, exchange);
    std::vector<driver::Handle> graphs;
    while (graphs.size() < 2 && (both_capture || rank.index == 0)) {
      graphs.push_back(driver::capture(rank.stream, [&] { sum.enqueue(rank.stream); }));
    }
    rank.meet();
    if (graphs.empty()) {
      ending_of([&] { sum.enqueue(rank.stream); });
    } else {
      driver::call("cuGraphLaunch", graphs[rank.index].get(), rank.stream);
    }
    rank.device.synchronize(rank.stream);
    require(exchange.status(), MOEKERN_STATUS_PEER_FAILED, "replay the same graphs");
    rank.meet();
  }
}

// Rank 0 holds back the first exchange's stream. The second's step must then not run either.
TEST_OF_NCCL(two_exchanges, "two exchanges' transfers run in the order of their calls", "") {
  moekern_exchange_options options = usual_options(rank);
  const Exchange first(rank, options);
  options.nccl_comm = nullptr;
  const Exchange second(rank, options);
  const driver::Handle other = driver::new_stream();
  const std::array streams{rank.stream, other.get()};
  for (const bool captures : {false, true}) {
    std::array sums{Sum(rank, first), Sum(rank, second)};
    std::vector<driver::Handle> graphs;
    for (size_t index = 0; captures && index < 2; ++index) {
      graphs.push_back(
          driver::capture(streams[index], [&] { sums[index].enqueue(streams[index]); }));
      driver::call("cuGraphUpload", graphs.back().get(), streams[index]);
    }
    rank.device.synchronize(rank.stream);
    rank.meet();
    void *gate = nullptr;
    driver::call("cuMemAllocHost_v2", &gate, sizeof(int));
    const driver::Handle owner = driver::own(gate, "cuMemFreeHost");
    const std::atomic_ref open(*static_cast<int *>(gate));
    open = static_cast<int>(rank.index);
    driver::call("cuStreamWaitValue32_v2", rank.stream, gate, 1U, 0U);
    for (size_t index = 0; index < 2; ++index) {
      captures ? driver::call("cuGraphLaunch", graphs[index].get(), streams[index])
               : sums[index].enqueue(streams[index]);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    const bool waits = driver::try_call("cuStreamQuery", other.get()) != 0;
    rank.meet();
    open = 1;
    for (size_t index = 0; index < 2; ++index) {
      sums[index].frame.finish(streams[index]);
      require(sums[index].counter.at(0, 0) == 2, "the sum has both ranks' counters");
    }
    require(waits, "the second exchange waits for the first");
    rank.meet();
  }
}

} // namespace
} // namespace test
