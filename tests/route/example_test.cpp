// Answers worked out by hand, which pin the oracle's reading of the header too.
#include "support/option_names.h"
#include "support/suite.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace test {
namespace {

Table row_of(const Values &values, int dtype = kF32) { return {dtype, 1, values.size(), values}; }

Verdict is_near(const Table &got, const Values &want) {
  WrongCells wrong;
  for (size_t cell = 0; cell < got.rows * got.cols; ++cell) {
    if (!(std::abs(got.at(0, cell) - want.at(cell)) <= 1e-5 * std::abs(want.at(cell)))) {
      wrong.add(cell / got.cols, cell % got.cols, got.at(0, cell), want.at(cell));
    }
  }
  return wrong.verdict("weights");
}

TEST_ON_EVERY_BACKEND(examples, "route picks the experts worked out by hand", "[route][memcheck]") {
  const auto routed = [&](const Router &router, const Values &logits) {
    return route(device, router, row_of(logits));
  };
  const auto biased = [](size_t top_k, const Values &bias) {
    return Router{{.score = kSigmoid, .groups = 2, .top_groups = 1}, top_k, row_of(bias)};
  };
  SECTION("a row of NaN takes the first experts, in equal shares") {
    const Routed got = routed({{}, 2}, Values(8, NAN));
    CHECK(got.ids.values() == Values{0, 1});
    CHECK(got.weights.values() == Values{0.5, 0.5});
  }
  SECTION("an expert of a losing group never beats a negative key") {
    CHECK(routed(biased(2, {-3, -4, -2, -1}), Values(4, 0)).ids.values() == Values{3, 2});
  }
  SECTION("nor a NaN key") {
    Router router = biased(3, {1, 1, 1, NAN, 5, NAN});
    router.recipe.group_rank = kByMax;
    const Routed got = routed(router, Values(6, 0));
    CHECK(got.ids.values() == Values{4, 3, 5});
    CHECK(std::ranges::all_of(got.weights.values(), [](double w) { return w > 0.33 && w < 0.34; }));
  }
  SECTION("the two group ranks can disagree") {
    Router router = biased(1, {3, 0, 2, 2});
    CHECK(routed(router, Values(4, 0)).ids.values() == Values{2});
    router.recipe.group_rank = kByMax;
    CHECK(routed(router, Values(4, 0)).ids.values() == Values{0});
  }
  SECTION("given scores near the largest float still share the weight") {
    CHECK(is_near(routed({{.score = kGiven}, 2}, {2e38, 0, 1e38}).weights, {2.0 / 3, 1.0 / 3}));
  }
  SECTION("every expert can win") {
    Table logits(kBf16, 600, 600, Values(size_t{600} * 600, -1));
    Values winners;
    for (size_t token = 0; token < logits.rows; ++token) {
      logits.set(token, token, 1);
      winners.push_back(static_cast<double>(token));
    }
    CHECK(same_bits("ids", route(device, {{}, 1}, logits).ids, Table(kI32, 600, 1, winners)));
  }
}

TEST_ON_EVERY_BACKEND(dropped, "a dropped group beats no negative score", "[route][faults]") {
  Router router{{.score = kGiven, .groups = 2, .top_groups = 1}, 2};
  CHECK(route(device, router, row_of({-0.1, -0.2, -0.8, -0.9})).ids.values() == Values{0, 1});
  router.recipe.score = kSigmoid;
  router.bias = row_of({-0.6, -0.7, -1.3, -1.4}); // to scores of a half
  CHECK(route(device, router, row_of(Values(4, 0))).ids.values() == Values{0, 1});
}

TEST_ON_EVERY_BACKEND(far_winner, "experts past the 256th compete too", "[route][faults]") {
  Random random("far winner");
  Table logits = normal_table(random, kF32, 1, 512);
  logits.set(0, 338, 10);
  for (const size_t top_k : {1, 10}) {
    CHECK(route(device, {{}, top_k}, logits).ids.at(0, 0) == 338);
  }
}

TEST_ON_EVERY_BACKEND(scores, "route gives the weights worked out by hand", "[route][memcheck]") {
  const auto weights = [&](const Router &router, const Values &logits) {
    return route(device, router, row_of(logits)).weights;
  };
  SECTION("Llama-4 takes the last of equal logits, and the sigmoid of a negative one") {
    const Router router{{.score = kSigmoid, .renormalize = kRaw, .ties = MOEKERN_TIES_HIGHER}, 1};
    const Routed got = route(device, router, row_of({-1, -3, -1, -2}, kBf16));
    CHECK(got.ids.values() == Values{2});
    CHECK(is_near(got.weights, {0.26894142}));
  }
  SECTION("sqrt softplus neither overflows nor rounds to zero") {
    CHECK(is_near(
        weights({{.score = MOEKERN_SCORE_SQRT_SOFTPLUS, .renormalize = kRaw}, 3}, {0, 100, -20}),
        {10, 0.83255461, 4.5399930e-5}));
  }
  SECTION("sparsemixer shares among logits within 2% of each winner") {
    const Recipe recipe{
        .score = MOEKERN_SCORE_SPARSEMIXER, .renormalize = kRaw, .sparsemixer_epsilon = 0.01F};
    CHECK(is_near(weights({recipe, 2}, {97.5, 100, 99, 50}), {0.73105858, 0.81757448}));
  }
  SECTION("the renormalisations differ for tiny sums") {
    Router router{{.score = kGiven}, 2};
    CHECK(is_near(weights(router, {1e-20, 2e-20}), {0.5, 0.25}));
    router.recipe.renormalize = MOEKERN_RENORMALIZE_FLOORED;
    CHECK(is_near(weights(router, {1e-20, 2e-20}), {2e-8, 1e-8}));
  }
  SECTION("both scales follow the renormalisation") {
    const Router router{
        .recipe = {.score = kGiven, .scale = 2}, .top_k = 2, .expert_scales = row_of({10, 7, 100})};
    CHECK(is_near(weights(router, {1, 0, 3}), {150, 5}));
  }
}

TEST_ON_EVERY_BACKEND(redundant, "route stands in for noaux_tc_redundant", "[route][memcheck]") {
  Router router{.recipe = {.score = kGiven, .groups = 3, .top_groups = 1, .scale = 2},
                .top_k = 2,
                .replica_slots = Table(kI32, 6, 2, {7, 1, 6, -1, 5, 0, 4, -1, 3, -1, 2, -1}),
                .replica_counts = row_of({2, 1, 2, 1, 1, 1}, kI32),
                .load = row_of({10, 10, 10, 10, 10, 10}, kI32)};
  const auto routed = [&](const Values &keys) {
    return route(device, router, row_of({9, 9, 3, 1, 9, 9}), {row_of(keys)}, {kI64, false, true});
  };
  SECTION("keys choose, scores weigh, and all but the ids go by logical expert") {
    const Routed got = routed({5, 0, 2, 4, 3, 3});
    CHECK(got.ids.values() == Values{4, 5});
    CHECK(is_near(got.weights, {0.5, 1.5}));
    CHECK(is_near(got.masked_scores, {0, 0, 1.5, 0.5, 0, 0}));
    CHECK(got.load.values() == Values{10, 10, 11, 11, 10, 10});
  }
  SECTION("with no finite key the first experts share equally, unscaled") {
    const Routed got = routed({NAN, INFINITY, -INFINITY, NAN, INFINITY, INFINITY});
    CHECK(got.ids.values() == Values{7, 6});
    CHECK(got.weights.values() == Values{0.5, 0.5});
    CHECK(got.load.values() == Values{11, 11, 10, 10, 10, 10});
  }
  SECTION("a bad count or slot gives no expert, and leaves the weight and the counter") {
    router.replica_counts.set(0, 3, 0);
    router.replica_slots.set(2, 0, MOEKERN_MAX_EXPERTS);
    const Routed got = routed({5, 0, 2, 4, 3, 3});
    CHECK(got.ids.values() == Values{-1, -1});
    CHECK(is_near(got.weights, {0.5, 1.5}));
    CHECK(got.load.values() == Values{10, 10, 11, 11, 10, 10});
  }
}

TEST_ON_EVERY_BACKEND(replicas, "route picks FastDeploy's replica", "[route][memcheck]") {
  for (const size_t experts : {2, 600}) {
    for (const int dtype : {kI32, kI64}) {
      CAPTURE(experts, name_of(dtype));
      // Slots name themselves, so ids are the hash modulo 1100 and modulo 100.
      Router router{.recipe = {},
                    .top_k = 2,
                    .replica_slots = Table(dtype, experts, 1100),
                    .replica_counts = Table(dtype, 1, experts)};
      for (size_t slot = 0; slot < 2200; ++slot) {
        router.replica_slots.set(0, slot, static_cast<double>(slot % 1100));
      }
      router.replica_counts.set(0, 0, 1100);
      router.replica_counts.set(0, 1, 100);
      const Table logits(kF32, 201, experts, Values(201 * experts, 0));
      CHECK(route(device, router, logits).ids.select({0, 1, 2, 200}).values() ==
            Values{0, 0, 513, 13, 1026, 26, 103109 % 1100, 9});
    }
  }
}

TEST_ON_EVERY_BACKEND(types, "route keeps a token to its type's experts", "[route][memcheck]") {
  SECTION("FastDeploy's two experts, and types out of range") {
    const std::array<moekern_expert_range, 2> ranges{{{0, 1}, {1, 1}}};
    const Routed got = route(device, {{.renormalize = kRaw, .type_ranges = ranges}, 1},
                             Table(kF32, 4, 2, {-5, 9, 9, -5, 1, 2, 1, 2}),
                             {.types = row_of({0, 1, 2, -1}, kI32)});
    CHECK(got.ids.values() == Values{0, 1, -1, -1});
    CHECK(is_near(got.weights, {1, 1, 0, 0}));
  }
  for (const size_t experts : {6, 600}) {
    const std::array<moekern_expert_range, 2> ranges{{{experts - 4, 4}, {0, 2}}};
    DYNAMIC_SECTION("no bias reaches another type's, of " << experts << " experts") {
      Values bias(experts, 100);
      std::ranges::copy(Values{0, 0, 1, 0}, bias.end() - 4);
      const Router biased{{.renormalize = kRaw, .type_ranges = ranges}, 1, row_of(bias)};
      const Table logits(kF32, 2, experts, Values(2 * experts, 3));
      const auto favourite = static_cast<double>(experts - 2);
      const Routed got = route(device, biased, logits, {.types = row_of({0, 1}, kI64)});
      CHECK(got.ids.values() == Values{favourite, 0});
      CHECK(is_near(got.weights, {0.25, 0.5}));
      const Routed untyped = route(device, biased, logits);
      CHECK(untyped.ids.values() == Values{favourite, favourite});
      CHECK(is_near(untyped.weights, {0.25, 0.25}));
    }
  }
}

TEST_ON_EVERY_BACKEND(table, "route takes winners from a token table", "[route][memcheck]") {
  const Router router{.recipe = {.score = MOEKERN_SCORE_SQRT_SOFTPLUS},
                      .top_k = 2,
                      .token_table = Table(kI64, 2, 2, {0, 2, 3, 1})};
  const Table logits = row_of({100, 2500, 900}).select({0, 0, 0, 0});
  const Routed got = route(device, router, logits, {.token_ids = row_of({0, 1, 2, -1}, kI32)});
  CHECK(got.ids.values() == Values{0, 2, -1, 1, -1, -1, -1, -1});
  CHECK(is_near(got.weights, {0.25, 0.75, 0, 1, 0, 0, 0, 0}));
}

} // namespace
} // namespace test
