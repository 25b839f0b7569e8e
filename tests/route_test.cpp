#include "suite.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace test {
namespace {

enum class Logits { normal, spread, tied, wild };

struct Case {
  const char *name;
  Shape shape;
  Recipe recipe{};
  Logits logits = Logits::normal;
};

constexpr int kSigmoid = MOEKERN_SCORE_SIGMOID;
constexpr int kByMax = MOEKERN_GROUP_RANK_MAX;
constexpr int kRaw = MOEKERN_RENORMALIZE_OFF;

const std::vector<Case> kSmallCases{
    {"no tokens", {0, 8, 2}},
    {"one expert", {5, 1, 1}},
    {"every expert chosen", {33, 32, 32}},
    {"8 experts", {67, 8, 2}},
    {"33 experts", {67, 33, 5}, {.score = kSigmoid, .renormalize = kRaw}},
    {"60 experts, not renormalised", {130, 60, 4}, {.renormalize = kRaw}},
    {"128 experts", {257, 128, 8}},
    {"a single token", {1, 128, 8}},
    {"384 experts, biased", {64, 384, 8}, {.score = kSigmoid, .bias_deviation = 1, .scale = 2.8F}},
    {"512 experts", {100, 512, 10}},
    {"biased softmax", {64, 768, 12}, {.bias_deviation = 0.01, .renormalize = kRaw, .scale = 6}},
    {"1025 experts", {40, 1025, 16}, {.scale = -1.5F}},
    {"4096 experts, top-32", {19, 4096, 32}},
    {"4 of 8 groups", {200, 256, 8}, kDeepSeekV3},
    {"3 of 8 groups by their largest",
     {100, 160, 6},
     {.groups = 8, .top_groups = 3, .group_rank = kByMax, .renormalize = kRaw, .scale = 16}},
    {"groups of one", {50, 64, 4}, {.bias_deviation = 0.1, .groups = 64, .top_groups = 5}},
    {"groups of three, all needed", {50, 21, 6}, {.score = kSigmoid, .groups = 7, .top_groups = 2}},
    {"every group kept", {50, 48, 4}, {.score = kSigmoid, .bias_deviation = 0.1, .groups = 4}},
    {"two wide groups", {20, 4096, 8}, {.bias_deviation = 0.01, .groups = 2, .top_groups = 1}},
    {"1024 groups", {20, 4096, 32}, {.bias_deviation = 0.1, .groups = 1024, .top_groups = 40}},
    {"groups whose keys are all negative",
     {60, 32, 4},
     {.score = kSigmoid, .bias_deviation = 0.2, .bias_mean = -2, .groups = 4, .top_groups = 2}},
    {"logits far apart", {64, 128, 8}, {}, Logits::spread},
    {"saturated sigmoids", {64, 128, 8}, {.score = kSigmoid}, Logits::spread},
    {"ties", {64, 200, 8}, {}, Logits::tied},
    {"ties between groups", {64, 96, 6}, {.groups = 12, .top_groups = 3}, Logits::tied},
    {"NaN and infinities, 8 experts", {48, 8, 2}, {}, Logits::wild},
    {"NaN and infinities, 1025 experts", {48, 1025, 32}, {.renormalize = kRaw}, Logits::wild},
    {"NaN and infinities, sigmoid", {48, 60, 4}, {.score = kSigmoid}, Logits::wild},
    {"NaN and infinities, groups", {48, 256, 8}, kDeepSeekV3, Logits::wild},
};

const std::vector<Case> kLargeCases{
    {"the most tokens", {MOEKERN_MAX_TOKENS, 12, 3}},
    {"many tokens in groups", {8193, 256, 8}, kDeepSeekV3},
};

Table make_logits(Random &random, const Case &test, int dtype) {
  Table logits = normal_table(random, dtype, test.shape.tokens, test.shape.experts,
                              test.logits == Logits::spread ? 40 : 1.5);
  if (test.logits != Logits::tied && test.logits != Logits::wild) {
    return logits;
  }
  // Each fills one row, is sprinkled over the next, and leaves a third alone.
  const Values extremes{NAN, -NAN, INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, 0, -60000};
  for (size_t row = 0; row < logits.rows; ++row) {
    for (size_t col = 0; col < logits.cols; ++col) {
      if (test.logits == Logits::tied) {
        logits.set(row, col, std::round(logits.at(row, col) / 2)); // zeros of both signs too
      } else if (row % 3 == 0 || (row % 3 == 1 && random.below(4) == 0)) {
        logits.set(row, col, extremes[row / 3 % extremes.size()]);
      }
    }
  }
  return logits;
}

void check_case(const Device &device, const Case &test, int dtype) {
  Random random(test.name);
  const Router router = make_router(random, test.shape, test.recipe);
  const Table logits = make_logits(random, test, dtype);
  const Routed dense = route(device, router, logits);
  REQUIRE(obeys_route(router, logits, dense.ids, dense.weights));

  // Another batch, in another order, layout and id type.
  Indices tokens = random.permutation(logits.rows);
  tokens.resize(tokens.size() - tokens.size() / 8);
  const Routed other = route(device, router, logits.select(tokens), {}, {kI64, true});
  REQUIRE(same_bits("shuffled weights", other.weights, dense.weights.select(tokens)));
  const Table ids(kI64, tokens.size(), router.top_k, dense.ids.select(tokens).values());
  REQUIRE(same_bits("shuffled ids", other.ids, ids));
}

void check_cases(const Device &device, const std::vector<Case> &cases) {
  for (const Case &test : cases) {
    for (const int dtype : {kF32, kBf16, kF16}) {
      DYNAMIC_SECTION(test.name << " in " << name_of(dtype)) { check_case(device, test, dtype); }
    }
  }
}

TEST_ON_EVERY_BACKEND(small, "route follows its recipe", "[route][memcheck]") {
  check_cases(device, kSmallCases);
}

TEST_ON_EVERY_BACKEND(large, "route takes large batches", "[route]") {
  check_cases(device, kLargeCases);
}

TEST_ON_EVERY_BACKEND(examples, "route gives the answers worked out by hand", "[route][memcheck]") {
  const auto routed = [&](const Router &router, const Values &logits) {
    return route(device, router, Table(kF32, 1, logits.size(), logits));
  };
  const auto biased = [](size_t top_k, const Values &bias) {
    return Router{{.score = kSigmoid, .groups = 2, .top_groups = 1},
                  top_k,
                  Table(kF32, 1, bias.size(), bias)};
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

} // namespace
} // namespace test
