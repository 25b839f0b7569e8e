// The life of a window that other processes map.
#include "scenario.h"
#include "trip.h"

#include <algorithm>
#include <filesystem>

#define TEST_OF_PEERS(function, name)                                                              \
  DEFINE_SCENARIO(function);                                                                       \
  TEST_ON_PEER_MEMORY(function, name, "", kPeerProcesses)                                          \
  void function(Rank &rank)

namespace test {
namespace {

// Each that this process has not yet freed or closed holds that directory open, for its lease.
size_t windows() {
  namespace fs = std::filesystem;
  return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"), [](const auto &file) {
    std::error_code closed;
    return fs::read_symlink(file, closed) == "/dev/shm";
  });
}

TEST_OF_PEERS(late_peer, "a window is freed only once its peer has closed it") {
  const size_t before = windows();
  const moekern_exchange_options options = usual_options(rank);
  const Exchange exchange(rank, options);
  full_trip(rank, options).run(exchange);
  require(windows() == before + 2, "a rank has its own window and its peer's");
  if (rank.index == 1) {
    rank.meet();
  }
  call(moekern_exchange_destroy, exchange.handle);
  require(windows() == before + (rank.index == 0 ? 1 : 0), "only the first to end keeps its own");
  if (rank.index == 0) {
    rank.meet();
  }
  rank.meet();
  const Exchange next(rank, options, Exchange::Unconnected{});
  require(windows() == before + 1, "the next exchange frees it");
}

TEST_OF_PEERS(dead_peer, "a dead peer keeps no window") {
  const size_t before = windows();
  const Exchange exchange(rank, usual_options(rank));
  rank.meet();
  if (rank.index == 1) {
    return rank.die();
  }
  rank.mesh.outlive_peers();
  call(moekern_exchange_destroy, exchange.handle);
  require(windows() == before, "the window is freed");
}

TEST_OF_PEERS(ended_peer, "the window of an exchange that has ended is not opened") {
  const Exchange exchange(rank, usual_options(rank), Exchange::Unconnected{});
  const std::vector<moekern_exchange_card> cards = rank.swap_cards(exchange.card);
  if (rank.index == 1) {
    call(moekern_exchange_destroy, exchange.handle);
  }
  rank.meet();
  if (rank.index == 0) {
    require(ending_of([&] {
              call(moekern_exchange_connect, &exchange.handle, 1, cards.data(), cards.size());
            }),
            MOEKERN_STATUS_UNAVAILABLE, "rank 1 has ended its exchange");
  }
}

} // namespace
} // namespace test
