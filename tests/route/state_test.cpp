// What outlasts one call of moekern_route: its counters, and its tables under a graph.
#include "support/replay.h"
#include "support/suite.h"

namespace test {
namespace {

// Every round changes all tables and inputs in place, and runs once more than the last.
void check_rounds(const Device &device, const Shape &shape, const Recipe &recipe) {
  Random random(shape.experts);
  Router router = make_router(random, shape, recipe);
  Table logits = normal_table(random, kF32, shape.tokens, shape.experts);
  TokenRouting tokens = make_token_routing(random, shape, recipe);
  PlacedRouter placed(device, router);
  Frame frame(device, false);
  Routed routed;
  moekern_route_args args = route_args(frame, placed, logits, kI64, routed);
  moekern_token_routing extras = place(frame, tokens);
  routed.masked_scores = Table(kF32, shape.tokens, shape.experts);
  extras.masked_scores = frame.out(routed.masked_scores);
  args.token_routing = &extras;
  const Replay replay(device,
                      [&](void *stream) { call(moekern_route, device.handle, &args, stream); });

  Table load = router.load;
  for (int round = 0; round < 3; ++round) {
    CAPTURE(round);
    router = make_router(random, shape, recipe);
    logits = normal_table(random, kF32, shape.tokens, shape.experts);
    tokens = make_token_routing(random, shape, recipe);
    placed.refresh();
    frame.refresh();
    const Table winners = route(device, without_bookkeeping(router), logits, tokens, {kI64}).ids;
    for (int run = 0; run <= round; ++run) {
      replay.run();
      load = oracle::counted_load(load, winners);
    }
    frame.finish(replay.stream());
    REQUIRE(obeys_route(router, logits, routed.ids, routed.weights, tokens));
    REQUIRE(same_bits("ids", routed.ids, oracle::replica_ids(router, winners)));
    REQUIRE(same_bits("masked scores", routed.masked_scores,
                      oracle::masked_scores(winners, routed.weights, shape.experts)));
    REQUIRE(same_bits("load", placed.load(replay.stream()), load));
  }
}

TEST_ON_EVERY_BACKEND(replays, "route keeps counting, and follows changed tables",
                      "[route][streams]") {
  for (const size_t experts : {64, 1024}) {
    const Shape shape{70, experts, 4};
    Recipe recipe{.expert_scales = true, .replicas = 4, .load = true};
    DYNAMIC_SECTION(experts << " experts by a token table") {
      recipe.vocabulary = 100;
      check_rounds(device, shape, recipe);
    }
    for (const size_t types : {2, 300}) {
      DYNAMIC_SECTION(experts << " experts by a bias and " << types << " types") {
        std::vector<moekern_expert_range> ranges;
        ranges.reserve(types);
        for (size_t type = 0; type < types; ++type) {
          ranges.push_back({type % 23, experts - 22 - type % 7});
        }
        recipe.bias_deviation = 0.02;
        recipe.type_ranges = ranges;
        recipe.index_dtype = kI64;
        check_rounds(device, shape, recipe);
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(wraps, "route's counters wrap round or carry", "[route][memcheck]") {
  for (const size_t experts : {4, 600}) {
    // Every token takes experts 0 and 1.
    const Table logits(kF32, 300, experts, Values(300 * experts, 0));
    const auto counted = [&](int dtype, Values load) {
      load.resize(experts);
      const Router router{.recipe = {}, .top_k = 2, .load = Table(dtype, 1, experts, load)};
      load = route(device, router, logits).load.values();
      load.resize(3);
      return load;
    };
    CAPTURE(experts);
    CHECK(counted(kI32, {0x1p31 - 100, -100, 7}) == Values{200 - 0x1p31, 200, 7});
    CHECK(counted(kU32, {0x1p31 - 100, -100, 7}) == Values{200 - 0x1p31, 200, 7});
    CHECK(counted(kI64, {0x1p31 - 100, 0x1p32 - 100, 7}) == Values{0x1p31 + 200, 0x1p32 + 200, 7});
  }
}

} // namespace
} // namespace test
