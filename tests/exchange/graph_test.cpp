// Steps in graphs, and ranks that are streams of one thread.
#include "replayer.h"
#include "scenario.h"
#include "trip.h"

namespace test {
namespace {

void replay(std::span<const Replayer *const> ranks, size_t first, size_t count,
            bool failed = false) {
  for (size_t number = first; number < first + count; ++number) {
    for (const auto part : {&Replayer::load, &Replayer::launch, &Replayer::log}) {
      for (const Replayer *rank : ranks) {
        (rank->*part)(number);
      }
    }
  }
  for (const Replayer *rank : ranks) {
    rank->check(first, count, failed);
  }
}

void replay(const Replayer &rank, size_t first, size_t count, bool failed = false) {
  replay(std::array{&rank}, first, count, failed);
}

void replay_as_streams(size_t count, int format) {
  std::deque<Rank> ranks;
  std::deque<Exchange> exchanges;
  std::vector<moekern_exchange> handles;
  std::vector<moekern_exchange_card> cards;
  for (size_t index = 0; index < count; ++index) {
    Rank &rank = ranks.emplace_back(Team{Backend::cuda, kPeerMemory, count, true}, index, Mesh({}));
    const Exchange &exchange =
        exchanges.emplace_back(rank, Replayer::options(rank, format), Exchange::Unconnected{});
    handles.push_back(exchange.handle);
    cards.push_back(exchange.card);
  }
  call(moekern_exchange_connect, handles.data(), count, cards.data(), count);
  std::deque<Replayer> replayers;
  std::vector<const Replayer *> all(count);
  for (size_t index = 0; index < count; ++index) {
    all[index] = &replayers.emplace_back(ranks[index], exchanges[index], format);
  }
  for (size_t first = 0; first < 10000; first += Replayer::kLogged) {
    replay(all, first, Replayer::kLogged);
  }
}

// The team of one only lends its process.
template <size_t kRanks> void streams(Rank & /*rank*/) {
  replay_as_streams(kRanks, kRanks % 3 == 2 ? kE4m3 : kBf16);
}

const std::array kStreams{Scenario("2-streams", streams<2>), Scenario("3-streams", streams<3>),
                          Scenario("4-streams", streams<4>), Scenario("5-streams", streams<5>),
                          Scenario("6-streams", streams<6>), Scenario("7-streams", streams<7>),
                          Scenario("8-streams", streams<8>)};

TEST_CASE("cuda ranks as streams of one thread: 10000 replays with changing counts keep their bits",
          "[cuda][peer][replays]") {
  for (const Scenario &scenario : kStreams) {
    DYNAMIC_SECTION(scenario.name) { check_on(scenario, {{Backend::cuda, kPeerMemory, 1}}); }
  }
}

// Processes take turns on the GPU, so each replay costs milliseconds.
DEFINE_SCENARIO(replays);
TEST_CASE("cpu ranks: steps with changing counts keep their bits", "[exchange]") {
  check_on(replays_scenario, {cpu_team(2), cpu_team(3, true)});
}
TEST_ON_PEER_MEMORY(replays, "replays with changing counts keep their bits", "", kPeerProcesses)
TEST_ON_NCCL(replays, "replays with changing counts keep their bits", "")
void replays(Rank &rank) {
  for (const int format : {kBf16, kE4m3}) {
    moekern_exchange_options options = Replayer::options(rank, format);
    options.nccl_comm = format == kBf16 ? options.nccl_comm : nullptr;
    const Exchange exchange(rank, options);
    const Replayer replayer(rank, exchange, format);
    rank.meet();
    replay(replayer, 0, 40);
  }
}

DEFINE_SCENARIO(failed_replays);
TEST_ON_PEER_MEMORY(failed_replays, "replays without a peer give zeros", "[deadline]",
                    kPeerProcesses)
TEST_ON_NCCL(failed_replays, "replays without a peer give zeros", "[deadline]")
void failed_replays(Rank &rank) {
  const Exchange exchange(rank, impatient(Replayer::options(rank, kBf16)));
  const Replayer replayer(rank, exchange, kBf16);
  rank.meet();
  replay(replayer, 0, 3);
  if (rank.index == 1) {
    return rank.mesh.outlive_peers();
  }
  replay(replayer, 3, 12, true);
  call(moekern_exchange_destroy, exchange.handle); // while its graphs still exist
}

DEFINE_SCENARIO(captured_trips);
TEST_ON_PEER_MEMORY(captured_trips, "the first dispatch can be captured", "", kPeerProcesses)
TEST_ON_NCCL(captured_trips, "the first dispatch can be captured", "")
void captured_trips(Rank &rank) {
  const moekern_exchange_options options = usual_options(rank);
  const Exchange exchange(rank, options);
  for (const bool captures : {true, false, true}) {
    rank.captures = captures;
    full_trip(rank, options, captures ? Load::wild : Load::uniform).run(exchange);
  }
}

DEFINE_SCENARIO(captured_counts);
TEST_CASE("cuda ranks by callback: exact counts refuse a capture", "[cuda][callback]") {
  check_on(captured_counts_scenario, {kCallbackProcesses});
}
TEST_ON_NCCL(captured_counts, "exact counts refuse a capture", "")
void captured_counts(Rank &rank) {
  moekern_exchange_options options = usual_options(rank);
  options.counts = MOEKERN_COUNTS_EXACT;
  const Exchange exchange(rank, options);
  Trip trip = full_trip(rank, options);
  rank.captures = true;
  require(trip.dispatch(exchange), MOEKERN_STATUS_INVALID_ARGUMENT, "captur");
  rank.captures = false;
  trip.run(exchange);
}

} // namespace
} // namespace test
