// Dispatch, combine and sum alone, and the ways in which steps fail.
#include "scenario.h"
#include "trip.h"

#include <algorithm>
#include <utility>

namespace test {
namespace {

Ending sum(const Rank &rank, const Exchange &exchange, const Table &input, Table &output,
           bool in_place = false) {
  Frame frame(rank.device, true);
  output = in_place ? input : Table(input.dtype, input.rows, input.cols);
  moekern_sum_args args{sizeof args, {}, frame.out(output)};
  args.input = in_place ? args.output : frame.in(input);
  if (input.rows == 1) {
    args = {sizeof args, flat(args.input), flat(args.output)};
  }
  Ending ending = exchange.step(moekern_exchange_sum, exchange.handle, &args);
  frame.finish(rank.stream);
  return ending;
}

// One exchange takes all the trips, so each finds what the one before it left.
TEST_ON_EVERY_TEAM(round_trips, "tokens reach the ranks of their experts, and their rows return") {
  struct Format {
    int dtype, payload;
    size_t scales;
  };
  const size_t ranks = rank.team.ranks;
  Indices uneven(ranks);
  std::ranges::generate(uneven, [next = size_t{5}]() mutable { return (next += 4) % 10; });
  Indices alone(ranks);
  alone.back() = kCapacity;
  for (const Format format : {Format{kBf16, 0, 0}, {kF16, kE4m3, 3}, {kBf16, kE4m3, 0}}) {
    for (const int mode : {MOEKERN_EXCHANGE_EXACT, MOEKERN_EXCHANGE_LEAN}) {
      for (const int counts : {MOEKERN_COUNTS_FIXED, MOEKERN_COUNTS_EXACT}) {
        moekern_exchange_options options = usual_options(rank);
        options.dtype = format.dtype;
        options.payload = format.payload;
        options.payload_scales = format.scales;
        options.mode = mode;
        options.counts = counts;
        const Exchange exchange(rank, options);
        const size_t room = ranks * kCapacity;
        full_trip(rank, options, Load::single).run(exchange); // all routes at one rank
        Trip(rank, options, uneven, Load::wild, room + 3).run(exchange);
        Trip(rank, options, Indices(ranks, 0), Load::uniform, 0).run(exchange);
        Trip(rank, options, alone, Load::uniform, kCapacity).run(exchange);
        full_trip(rank, options, Load::none).run(exchange);
        Trip(rank, options, uneven, Load::uniform, room, 5).run(exchange);
      }
    }
  }
}

TEST_WITH_TAGS_ON_EVERY_TEAM(long_lists, "an exchange takes top-16 of 896 experts, 3584 wide",
                             "[faults]") {
  const moekern_exchange_options options = rank.options(896, 16, 3584, 2);
  Trip(rank, options, Indices(options.ranks, 2), Load::uniform, 2 * options.ranks)
      .run(Exchange(rank, options));
}

TEST_ALONE(lone_steps, "each step runs, and one that is out of room fails") {
  for (const int counts : {MOEKERN_COUNTS_FIXED, MOEKERN_COUNTS_EXACT}) {
    moekern_exchange_options options = usual_options(rank);
    options.counts = counts;
    if (counts == MOEKERN_COUNTS_EXACT) {
      options.dtype = kF16;
      options.payload = kE4m3;
      options.payload_scales = 3;
    }
    const Exchange exchange(rank, options);
    full_trip(rank, options, Load::wild).run(exchange);
    const Table counters(counts == MOEKERN_COUNTS_EXACT ? kI64 : kI32, 1, 3, {5, 0, 7});
    Table total;
    require(sum(rank, exchange, counters, total), MOEKERN_STATUS_OK);
    require(same_bits("total", total, counters), "the sum of one rank");
    require(Trip(rank, options, {kCapacity}, Load::uniform, kCapacity - 1).dispatch(exchange),
            MOEKERN_STATUS_CAPACITY_EXCEEDED);
  }
}

DEFINE_SCENARIO(lone_trip);
TEST_CASE("one cuda rank by NCCL: a trip runs", "[cuda][nccl][memcheck][tiny]") {
  check_alone(lone_trip_scenario, Backend::cuda, MOEKERN_TRANSPORT_NCCL);
}
void lone_trip(Rank &rank) {
  const moekern_exchange_options options = usual_options(rank);
  full_trip(rank, options).run(Exchange(rank, options));
}

DEFINE_SCENARIO(no_padding);
TEST_ON_CALLBACK(no_padding, "exact counts send no padding", "")
void no_padding(Rank &rank) {
  moekern_exchange_options options = rank.options(kExperts, kTopK, kHidden, 500);
  options.counts = MOEKERN_COUNTS_EXACT;
  const Exchange exchange(rank, options);
  Trip(rank, options, Indices(options.ranks, 1), Load::uniform, options.ranks).run(exchange);
  const size_t most_rows = kTopK + options.ranks * kTopK; // out, and back
  require(rank.bytes_sent <= most_rows * (2 * kHidden + 256), "the bytes go by the tokens");
}

TEST_ON_EVERY_TEAM(sums, "counters are summed over ranks, and wrap round") {
  const Exchange exchange(rank, usual_options(rank));
  for (const int dtype : {kI32, kU32, kI64}) {
    for (const size_t layers : {1, 35}) {
      Random random(layers);
      const size_t cols = 257;
      Table own;
      Values want(layers * cols);
      for (size_t other = 0; other < rank.team.ranks; ++other) {
        Table load = make_ids(random, {layers, 1000, cols}, Load::uniform, dtype);
        load.set(0, 0, other < 2 ? 0x1p30 : 0);
        std::ranges::transform(want, load.values(), want.begin(), std::plus());
        own = other == rank.index ? load : own;
      }
      want[0] = dtype == kI64 ? 0x1p31 : -0x1p31;
      Table total;
      require(sum(rank, exchange, own, total, dtype == kU32), MOEKERN_STATUS_OK);
      require(total.values() == want, "the sums are right");
    }
  }
}

TEST_ON_EVERY_TEAM(too_many_tokens, "tokens past the capacity are refused, and that is no step") {
  const moekern_exchange_options options = usual_options(rank);
  const Exchange exchange(rank, options);
  if (rank.index == 1) {
    Trip trip(rank, options, Indices(options.ranks, kCapacity + 1), Load::uniform, 1);
    const bool met = std::exchange(rank.meets, false);
    require(trip.dispatch(exchange), MOEKERN_STATUS_INVALID_ARGUMENT, "args.input.shape[0] is 10");
    rank.meets = met;
  }
  full_trip(rank, options).run(exchange);
}

TEST_ON_EVERY_TEAM(too_many_routes, "routes past route_capacity fail every rank, for good") {
  for (const int counts : {MOEKERN_COUNTS_FIXED, MOEKERN_COUNTS_EXACT}) {
    moekern_exchange_options options = usual_options(rank);
    options.route_capacity = 2 * kTopK;
    options.counts = counts;
    const Exchange exchange(rank, options);
    Indices tokens(options.ranks, 2);
    const size_t room = options.ranks * kCapacity;
    Trip(rank, options, tokens, Load::single, room).run(exchange);
    tokens[1] = 3;
    Trip trip(rank, options, tokens, Load::single, room);
    if (options.transport == MOEKERN_TRANSPORT_PEER_MEMORY) {
      trip.run(exchange); // it has no such limit
      continue;
    }
    const std::string words = "rank 1 had 12 routes at rank ";
    require(trip.dispatch(exchange), MOEKERN_STATUS_CAPACITY_EXCEEDED, words);
    require(all_are(trip.received.ids, -1) && all_are(trip.received_counts, 0), "no rows came");
    require(exchange.status(), MOEKERN_STATUS_CAPACITY_EXCEEDED, words);
    require(trip.combine(exchange), MOEKERN_STATUS_CAPACITY_EXCEEDED, words);
  }
}

TEST_DEADLINE_ON_EVERY_TEAM(too_many_rows,
                            "rows past the receiver's room fail it, and then the others") {
  const moekern_exchange_options options = impatient(usual_options(rank));
  const Exchange exchange(rank, options);
  const size_t rows = options.ranks * kCapacity;
  Trip trip(rank, options, Indices(options.ranks, kCapacity), Load::same, rows - 1);
  const Ending ending = trip.dispatch(exchange);
  rank.meets = false;
  const bool overfull = (rank.index + 1) * kExperts > (kExperts - kTopK) * options.ranks;
  if (overfull) {
    require(ending, MOEKERN_STATUS_CAPACITY_EXCEEDED, text("was sent ", rows, " rows"));
    require(all_are(trip.received.ids, -1) && all_are(trip.received_counts, 0), "no rows came");
  } else {
    require(ending.status != MOEKERN_STATUS_OK ||
                trip.combine(exchange).status != MOEKERN_STATUS_OK,
            "the other ranks fail too");
  }
}

TEST_ON_EVERY_TEAM(disagreement, "ranks that disagree are all refused") {
  using Options = moekern_exchange_options;
  const std::vector<std::pair<const char *, void (*)(Options &)>> changes{
      {"ranks", [](Options &options) { options.ranks *= 2; }},
      {"experts", [](Options &options) { options.experts *= 2; }},
      {"top_k", [](Options &options) { ++options.top_k; }},
      {"hidden", [](Options &options) { options.hidden += 16; }},
      {"capacity", [](Options &options) { ++options.capacity; }},
      {"dtype", [](Options &options) { options.dtype = kF16; }},
      {"payload", [](Options &options) { options.payload = kE4m3; }},
      {"mode", [](Options &options) { options.mode = MOEKERN_EXCHANGE_LEAN; }}};
  for (const auto &[field, change] : changes) {
    Options options = usual_options(rank);
    options.nccl_comm = nullptr; // or it would be what refuses other ranks
    if (rank.index == 1) {
      change(options);
    }
    require(ending_of([&] { const Exchange exchange(rank, options); }),
            MOEKERN_STATUS_INVALID_ARGUMENT, text("cards[1] has ", field, " "));
  }
}

TEST_DEADLINE_ON_EVERY_TEAM(other_steps, "ranks that make different steps all fail") {
  for (const bool dispatches : {false, true}) {
    moekern_exchange_options options = impatient(usual_options(rank));
    options.counts = MOEKERN_COUNTS_EXACT;
    const Exchange exchange(rank, options);
    const Table input(kI32, 1, rank.index == 1 ? 4 : 5);
    Table total;
    require(dispatches && rank.index == 1 ? full_trip(rank, options).dispatch(exchange)
                                          : sum(rank, exchange, input, total),
            MOEKERN_STATUS_PEER_FAILED, "made another step");
    require(all_are(total, 0), "the output is zero");
  }
}

TEST_DEADLINE_ON_EVERY_TEAM(killed_peer,
                            "a rank that is killed between two steps fails the others") {
  const moekern_exchange_options options = impatient(usual_options(rank));
  const Exchange exchange(rank, options);
  Trip trip = full_trip(rank, options);
  require(trip.dispatch(exchange), MOEKERN_STATUS_OK);
  rank.meet();
  rank.meets = false;
  if (rank.index == 1) {
    return rank.die();
  }
  require(trip.combine(exchange), MOEKERN_STATUS_PEER_FAILED);
  require(all_are(trip.output, 0), "the output is zero");
  require(trip.dispatch(exchange), MOEKERN_STATUS_PEER_FAILED);
}

TEST_WITH_TAGS_ON_EVERY_TEAM(silent_peer,
                             "a rank that never calls fails the others, and destroy returns",
                             "[deadline][faults]") {
  moekern_exchange_options options = impatient(usual_options(rank));
  options.timeout_ms = 500;
  const Exchange exchange(rank, options);
  rank.meets = false;
  if (rank.index == 1) {
    return rank.mesh.outlive_peers();
  }
  Trip trip = full_trip(rank, options);
  require(trip.dispatch(exchange), MOEKERN_STATUS_PEER_FAILED);
  require(all_are(trip.received.ids, -1), "no rows came");
  require(exchange.status(), MOEKERN_STATUS_PEER_FAILED);
  call(moekern_exchange_destroy, exchange.handle);
}

} // namespace
} // namespace test
