#include "support/option_names.h"
#include "support/suite.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace test {
namespace {

enum class Logits {
  normal,
  spread,
  low, // around -30, so that scores are tiny
  tied,
  wild,
  scarce, // each row has about three finite values
};

struct Case {
  const char *name;
  Shape shape;
  Recipe recipe{};
  Logits logits = Logits::normal;
  size_t types = 0; // their ranges are drawn
};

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
    {"64 groups of given keys",
     {48, 128, 8},
     {.score = kGiven, .groups = 64, .top_groups = 9, .keys = true},
     Logits::wild},
    {"given groups of one", {48, 32, 4}, {.score = kGiven, .groups = 32, .top_groups = 6}},
    {"40 groups in each type", {48, 300, 4}, {.groups = 40, .top_groups = 5}, Logits::normal, 2},
    {"every expert mixed", {48, 8, 8}, {.score = kMixer, .sparsemixer_epsilon = 0.2345F}},
    {"a table of 32 columns", {48, 40, 32}, {.vocabulary = 30, .replicas = 2, .load = true}},
    {"no tokens to count", {0, 8, 2}, {.replicas = 2, .load = true}, Logits::normal, 2},
};

constexpr Recipe kGivenGroups{
    .score = kGiven, .groups = 8, .top_groups = 3, .scale = 2.5F, .keys = true};
constexpr Recipe kEveryTable{.score = kSigmoid,
                             .bias_deviation = 0.1,
                             .groups = 4,
                             .top_groups = 2,
                             .scale = 2.5F,
                             .expert_scales = true,
                             .replicas = 5,
                             .load = true};

constexpr Recipe with_wild_indices(Recipe recipe) {
  recipe.wild_indices = true;
  return recipe;
}

// Each runs with every one of kVariants.
struct Option {
  const char *name;
  size_t top_k;
  Recipe recipe;
  Logits logits = Logits::normal;
  size_t types = 0;
};

const std::vector<Option> kScoreOptions{
    {"sqrt softplus", 6, {.score = kSoftplus, .bias_deviation = 0.3, .scale = 1.5F}},
    {"sqrt softplus far from 0", 6, {.score = kSoftplus, .renormalize = kRaw}, Logits::spread},
    {"tiny sqrt softplus", 6, {.score = kSoftplus}, Logits::low},
    {"wild sqrt softplus", 6, {.score = kSoftplus}, Logits::wild},
    {"sqrt softplus in groups", 6, {.score = kSoftplus, .groups = 8, .top_groups = 2}},
    {"sparsemixer", 2, {.score = kMixer, .renormalize = kRaw, .sparsemixer_epsilon = 0.01F}},
    {"a wide sparsemixer", 5, {.score = kMixer, .scale = 2, .sparsemixer_epsilon = 0.2345F}},
    {"sparsemixer below 0",
     3,
     {.score = kMixer, .renormalize = kRaw, .sparsemixer_epsilon = 0.0123F},
     Logits::low},
    {"sparsemixer of ties", 4, {.score = kMixer, .renormalize = kRaw}, Logits::tied},
    {"wild sparsemixer",
     2,
     {.score = kMixer, .renormalize = kRaw, .sparsemixer_epsilon = 0.0123F},
     Logits::wild},
    {"a sum above the floor", 6, {.bias_deviation = 0.01, .renormalize = kFloored}},
    {"a sum below the floor", 1, {.score = kSigmoid, .renormalize = kFloored}, Logits::low},
    {"a tiny sum with no floor", 1, {.score = kSigmoid}, Logits::low},
    {"an epsilon", 4, {.score = kSigmoid, .bias_deviation = 0.1, .renormalize_epsilon = 0.5F}},
    {"an epsilon under a softmax", 4, {.renormalize_epsilon = 0.1F}},
    {"a floor of its own",
     2,
     {.score = kSigmoid, .renormalize = kFloored, .renormalize_epsilon = 1.7F}},
    {"biased logits", 6, {.score = kSigmoid, .bias_deviation = 1, .rank_by = kByLogit}},
    {"biased logits under a softmax",
     6,
     {.bias_deviation = 1, .renormalize = kRaw, .rank_by = kByLogit}},
    {"groups by logit", 6, {.score = kSigmoid, .groups = 8, .top_groups = 3, .rank_by = kByLogit}},
    {"scaled logits", 6, {.logit_scale = 0.3F}},
    {"wild scaled logits", 6, {.score = kSigmoid, .logit_scale = 3}, Logits::wild},
    {"capped logits", 6, {.renormalize = kRaw, .logit_scale = 2, .logit_softcap = 5}},
    {"capped and biased logits", 6, {.score = kSigmoid, .bias_deviation = 0.1, .logit_softcap = 2}},
    {"wild capped logits", 6, {.logit_softcap = 30}, Logits::wild},
    {"experts that always win", 6, {.score = kSigmoid, .bias_deviation = 0.1, .sure_winners = 2}},
    {"ties to the higher",
     1,
     {.score = kSigmoid, .renormalize = kRaw, .ties = kHigher},
     Logits::tied},
    {"wild ties to the higher", 1, {.renormalize = kRaw, .ties = kHigher}, Logits::wild},
    {"expert scales", 8, {.scale = -1.5F, .expert_scales = true}},
    {"given scores", 8, {.score = kGiven, .scale = 2.5F}},
    {"given scores with a bias", 8, {.score = kGiven, .bias_deviation = 1, .renormalize = kRaw}},
    {"wild given scores", 8, {.score = kGiven, .scale = 3, .expert_scales = true}, Logits::wild},
    {"scarce given scores", 8, {.score = kGiven, .bias_deviation = 1}, Logits::scarce},
    {"given keys", 8, {.score = kGiven, .keys = true}, Logits::wild},
    {"given keys in groups", 8, kGivenGroups},
    {"tied given keys in groups", 8, kGivenGroups, Logits::tied},
    {"wild given keys in groups", 8, kGivenGroups, Logits::wild},
    {"scarce given keys in groups", 8, kGivenGroups, Logits::scarce},
};

const std::vector<Option> kTableOptions{
    {"counters", 8, {.load = true}, Logits::wild},
    {"replicas", 8, {.replicas = 7}},
    {"wild replicas", 8, {.replicas = 3, .load = true, .wild_indices = true}},
    {"replicas of given keys",
     8,
     {.score = kGiven, .groups = 8, .top_groups = 4, .keys = true, .replicas = 33, .load = true},
     Logits::wild},
    {"a token table", 6, {.score = kSoftplus, .scale = 1.5F, .vocabulary = 1000}},
    {"a token table with softmax", 3, {.renormalize = kRaw, .vocabulary = 1}, Logits::wild},
    {"a wild token table", 6,
     with_wild_indices({.expert_scales = true, .vocabulary = 50, .replicas = 3, .load = true})},
    {"one type", 4, {.renormalize = kRaw}, Logits::normal, 1},
    {"types with a bias", 6, {.bias_deviation = 0.05, .renormalize = kRaw}, Logits::normal, 3},
    {"types with wild logits", 4, {.renormalize = kRaw}, Logits::wild, 4},
    {"types with ties to the higher", 1, {.renormalize = kRaw, .ties = kHigher}, Logits::tied, 3},
    {"types with sparsemixer",
     2,
     {.score = kMixer, .renormalize = kRaw, .sparsemixer_epsilon = 0.2345F},
     Logits::normal,
     3},
    {"types with given keys", 5, kGivenGroups, Logits::wild, 3},
    {"8 types with every table", 6, kEveryTable, Logits::normal, 8},
    {"9 types with every table", 6, kEveryTable, Logits::normal, 9},
    {"wild types", 6, with_wild_indices(kEveryTable), Logits::normal, 3},
    {"4096 wild types", 4, {.renormalize = kRaw, .wild_indices = true}, Logits::normal, 4096},
};

struct Dtypes {
  int logits, keys, indices;
};

struct Variant {
  size_t experts;
  Dtypes dtypes;
};

// The GPU has one router for up to 512 experts, and another for more.
const std::vector<Variant> kVariants{{48, {kF32, kF32, kI32}},
                                     {256, {kF16, kBf16, kU32}},
                                     {512, {kBf16, kF32, kI64}},
                                     {520, {kBf16, kF16, kI32}},
                                     {1064, {kF32, kF32, kI64}}};

const std::vector<Case> kLargeCases{
    {"the most tokens", {MOEKERN_MAX_TOKENS, 12, 3}},
    {"many tokens in groups", {8193, 256, 8}, kDeepSeekV3},
    {"the most tokens with every table", {MOEKERN_MAX_TOKENS, 16, 2}, kEveryTable, {}, 2},
    {"many tokens and types with every table", {20'000, 24, 2}, kEveryTable, {}, 4096},
};

double shape_logit(Random &random, Logits kind, const Table &logits, size_t row, double logit) {
  static const Values extremes{NAN, -NAN, INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, 0, -60000};
  switch (kind) {
  case Logits::low:
    return logit - 34;
  case Logits::tied:
    return std::round(logit / 2); // zeros of both signs too
  case Logits::wild: // each extreme fills one row, is sprinkled over the next, and spares a third
    return row % 3 == 0 || (row % 3 == 1 && random.below(4) == 0)
               ? extremes[row / 3 % extremes.size()]
               : logit;
  default:
    return random.below(logits.cols) < 3 ? logit : extremes[random.below(4)];
  }
}

Table make_logits(Random &random, const Case &test, int dtype) {
  Table logits = normal_table(random, dtype, test.shape.tokens, test.shape.experts,
                              test.logits == Logits::spread ? 40 : 1.5);
  if (test.logits != Logits::normal && test.logits != Logits::spread) {
    for (size_t row = 0; row < logits.rows; ++row) {
      for (size_t col = 0; col < logits.cols; ++col) {
        logits.set(row, col, shape_logit(random, test.logits, logits, row, logits.at(row, col)));
      }
    }
  }
  return logits;
}

// Sums of these neither cancel nor overflow.
Table make_scores(Random &random, const Case &test, int dtype) {
  Table scores = make_logits(random, test, dtype);
  for (size_t cell = 0; cell < scores.rows * scores.cols; ++cell) {
    if (const double score = scores.at(0, cell); std::isfinite(score)) {
      scores.set(0, cell, std::min(std::abs(score), 1000.0));
    }
  }
  return scores;
}

// Uneven and overlapping. The second is as short as it may be, and ends at the last expert.
std::vector<moekern_expert_range> make_ranges(Random &random, const Case &test) {
  const auto groups = static_cast<size_t>(std::max(test.recipe.groups, 1));
  const size_t least =
      blocks_of(test.shape.top_k, static_cast<size_t>(std::max(test.recipe.top_groups, 1)));
  std::vector<moekern_expert_range> ranges;
  for (size_t type = 0; type < test.types; ++type) {
    const size_t more = type == 1 ? 0 : random.below(test.shape.experts / groups - least + 1);
    const size_t count = groups * (least + more);
    const size_t room = test.shape.experts - count;
    ranges.push_back({type == 1 ? room : random.below(room + 1), count});
  }
  return ranges;
}

void check_case(const Device &device, const Case &test, Dtypes dtypes) {
  Random random(test.name);
  const std::vector<moekern_expert_range> ranges = make_ranges(random, test);
  Recipe recipe = test.recipe;
  recipe.type_ranges = ranges;
  recipe.index_dtype = dtypes.indices;
  const Router router = make_router(random, test.shape, recipe);
  const Table logits =
      (recipe.score == kGiven ? make_scores : make_logits)(random, test, dtypes.logits);
  TokenRouting tokens = make_token_routing(random, test.shape, recipe);
  if (recipe.keys) {
    tokens.keys = make_logits(random, test, dtypes.keys).select(random.permutation(logits.rows));
  }
  const Router choosing = without_bookkeeping(router);
  const Routed dense = route(device, choosing, logits, tokens);
  REQUIRE(obeys_route(choosing, logits, dense.ids, dense.weights, tokens));

  // Another batch, in another order and layout, now with step 6.
  Indices rows = random.permutation(logits.rows);
  rows.resize(rows.size() - rows.size() / 8);
  const RouteStyle style{dtypes.indices, true, dtypes.logits != kF16};
  const Routed other = route(device, router, logits.select(rows), tokens.select(rows), style);
  const Table winners(dtypes.indices, rows.size(), router.top_k, dense.ids.select(rows).values());
  CHECK(same_bits("shuffled weights", other.weights, dense.weights.select(rows)));
  CHECK(same_bits("shuffled ids", other.ids, oracle::replica_ids(router, winners)));
  if (recipe.load) {
    CHECK(same_bits("load", other.load, oracle::counted_load(router.load, winners)));
  }
  if (style.masked_scores) {
    CHECK(same_bits("masked scores", other.masked_scores,
                    oracle::masked_scores(winners, other.weights, logits.cols)));
  }
}

void check_cases(const Device &device, const std::vector<Case> &cases) {
  for (const Case &test : cases) {
    for (const Dtypes dtypes :
         {Dtypes{kF32, kF32, kI64}, Dtypes{kBf16, kF16, kU32}, Dtypes{kF16, kBf16, kI64}}) {
      DYNAMIC_SECTION(test.name << " in " << name_of(dtypes.logits)) {
        check_case(device, test, dtypes);
      }
    }
  }
}

void check_options(const Device &device, const std::vector<Option> &options) {
  for (const Option &option : options) {
    for (const Variant &variant : kVariants) {
      DYNAMIC_SECTION(option.name << ", " << variant.experts << " experts in "
                                  << name_of(variant.dtypes.logits) << " and "
                                  << name_of(variant.dtypes.indices)) {
        const Shape shape{49, variant.experts, option.top_k};
        check_case(device, {option.name, shape, option.recipe, option.logits, option.types},
                   variant.dtypes);
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(scores, "route has every score and rule", "[route][memcheck]") {
  check_options(device, kScoreOptions);
}

TEST_ON_EVERY_BACKEND(tables, "route follows its tables and types", "[route][memcheck]") {
  check_options(device, kTableOptions);
}

TEST_ON_EVERY_BACKEND(small, "route follows its recipe", "[route][memcheck]") {
  check_cases(device, kSmallCases);
}

// In a large batch, the GPU gives a token with up to 128 experts only part of a warp.
TEST_ON_EVERY_BACKEND(shared_warps, "route gives a token the same bits in a large batch",
                      "[route][memcheck]") {
  constexpr size_t kDistinct = 48;
  constexpr size_t kMany = 12291;
  const std::vector<Recipe> recipes{{},
                                    {.renormalize = kRaw},
                                    {.bias_deviation = 0.05},
                                    {.score = kSigmoid, .bias_deviation = 0.1, .scale = 2.5F}};
  Random random("shared warps");
  Indices rows = random.permutation(kMany);
  std::ranges::transform(rows, rows.begin(), [](size_t row) { return row % kDistinct; });
  for (const auto &[experts, top_k] : {std::pair<size_t, size_t>{1, 1},
                                       {8, 2},
                                       {31, 4},
                                       {32, 7},
                                       {60, 4},
                                       {90, 6},
                                       {101, 8},
                                       {128, 1}}) {
    for (size_t index = 0; index < 3 * recipes.size(); ++index) {
      CAPTURE(experts, top_k, index);
      const Case test{"",
                      {kDistinct, experts, top_k},
                      recipes[index / 3],
                      std::array{Logits::normal, Logits::tied, Logits::wild}.at(index % 3)};
      const Router router = make_router(random, test.shape, test.recipe);
      const Table logits =
          make_logits(random, test, std::array{kF32, kBf16, kF16}.at((index + index / 3) % 3));
      const Routed few = route(device, router, logits);
      REQUIRE(obeys_route(router, logits, few.ids, few.weights));
      const Routed many = route(device, router, logits.select(rows), {}, {kI32, index % 2 == 1});
      CHECK(same_bits("ids", many.ids, few.ids.select(rows)));
      CHECK(same_bits("weights", many.weights, few.weights.select(rows)));
    }
  }
}

TEST_ON_EVERY_BACKEND(large, "route takes large batches", "[route]") {
  check_cases(device, kLargeCases);
}

} // namespace
} // namespace test
