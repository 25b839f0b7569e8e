// The load balancer: EPLB to the letter, the refined policy, and staying near a placement.
#include "support/placement.h"
#include "support/suite.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace test::balancing {
namespace {

constexpr int kEplb = MOEKERN_BALANCE_EPLB, kRefined = MOEKERN_BALANCE_REFINED;
constexpr double kOrderOfSums = 1 + 1e-11;

class Draw {
public:
  explicit Draw(unsigned seed) : engine_(seed) {}

  size_t up_to(size_t highest) { return 1 + engine_() % highest; }
  float unit() { return static_cast<float>(engine_() % 10000) / 10000; }

  // One in four is global because its nodes do not divide its groups.
  Layout layout() {
    const size_t nodes = up_to(4), gpus = nodes * up_to(4);
    const size_t groups = up_to(4) == 1 ? nodes + 1 : nodes * up_to(3), experts = groups * up_to(5);
    return {experts, ((experts + gpus - 1) / gpus + up_to(3) - 1) * gpus, groups, nodes, gpus};
  }

  // The busiest expert has up to exp(spread) times the load of the idlest.
  Load skewed(size_t experts, float spread = 3) {
    return each(experts, [&] { return std::round(1000 * std::exp(spread * unit())); });
  }

  Load any_load(size_t experts) {
    switch (up_to(6)) {
    case 1: // ties and zeros
      return each(experts, [&] { return static_cast<float>(up_to(3) - 1); });
    case 2: // the whole range, from subnormal values on
      return each(experts, [&] { return std::ldexp(unit(), static_cast<int>(up_to(275)) - 148); });
    case 3: // sums that overflow fp32
      return each(experts, [&] { return FLT_MAX * unit(); });
    default:
      return skewed(experts);
    }
  }

  Load drifted(Load load) {
    for (float &value : load) {
      value *= 0.8F + 0.4F * unit();
    }
    return load;
  }

  // With no regard for groups.
  Ids scattered(const Layout &layout) {
    Ids slots(layout.slots);
    for (size_t slot = 0; slot < layout.slots; ++slot) {
      slots[slot] = static_cast<int64_t>(slot < layout.experts ? slot : up_to(layout.experts) - 1);
      std::swap(slots[slot], slots[up_to(slot + 1) - 1]);
    }
    return slots;
  }

private:
  template <class Value> static Load each(size_t experts, Value value) {
    Load load(experts);
    std::generate(load.begin(), load.end(), value);
    return load;
  }

  std::mt19937 engine_;
};

double hottest_of(const Layout &layout, const Load &load, int policy) {
  return hottest_gpu(layout, load, rebalance(layout, load, policy).slot_experts);
}

size_t changed_slots(const Ids &before, const Ids &after) {
  return std::inner_product(before.begin(), before.end(), after.begin(), size_t{0}, std::plus<>(),
                            std::not_equal_to<>());
}

// Further copies of an expert on a GPU, but for those that its node has too few experts to avoid.
size_t repeats(const Layout &layout, const Ids &slots) {
  const size_t each = layout.slots / layout.gpus;
  const size_t experts = layout.experts / (layout.hierarchical() ? layout.nodes : 1);
  std::set<std::pair<size_t, int64_t>> held;
  for (size_t slot = 0; slot < layout.slots; ++slot) {
    held.emplace(slot / each, slots[slot]);
  }
  return std::min(each, experts) * layout.gpus - held.size();
}

// Over all global placements without repeats. A GPU's experts are the bits of a mask.
double best_apart(const Layout &layout, const Load &load, const Ids &slots = {}, size_t mask = 0) {
  if (slots.size() == layout.slots) {
    const bool whole = std::set(slots.begin(), slots.end()).size() == layout.experts;
    return whole ? hottest_gpu(layout, load, slots) : HUGE_VAL;
  }
  double best = HUGE_VAL;
  for (; mask >> layout.experts == 0; ++mask) {
    if (std::popcount(mask) * layout.gpus == layout.slots) {
      Ids more = slots;
      for (size_t left = mask; left != 0; left &= left - 1) {
        more.push_back(std::countr_zero(left));
      }
      best = std::min(best, best_apart(layout, load, more, mask));
    }
  }
  return best;
}

TEST_CASE("the balancer gives EPLB's published example", "[host][rebalance]") {
  const Layout layout{.experts = 12, .slots = 16, .groups = 4, .nodes = 2, .gpus = 8};
  Load load{90, 132, 40,  61, 104, 165, 39,  4,   73,  56, 183, 86,
            20, 107, 104, 64, 19,  197, 187, 157, 172, 86, 16,  27};
  Tables tables = unwritten_tables(layout, 2);
  const moekern_rebalance_args args = arguments(layout, load, tables);
  call(moekern_rebalance, &args);
  CHECK(tables.slot_experts == Ids{5, 6,  5, 7, 8, 4,  3, 4, 10, 9, 10, 2, 0, 1, 11, 1,
                                   7, 10, 6, 8, 6, 11, 8, 9, 2,  4, 5,  1, 5, 0, 3,  1});
  CHECK(tables.replica_counts ==
        Ids{1, 2, 1, 1, 2, 2, 1, 1, 1, 1, 2, 1, 1, 2, 1, 1, 1, 2, 2, 1, 2, 1, 1, 1});
  // Expert 1's first replica is packed first, onto the node's last GPU: creation order, not slots'.
  CHECK(Ids(&tables.replica_slots[5], &tables.replica_slots[10]) == Ids{15, 13, -1, -1, -1});
}

TEST_CASE("the EPLB policy matches a plain one, replica order included", "[host][rebalance]") {
  for (unsigned seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    Draw draw(seed);
    const Layout layout = draw.layout();
    const Load load = draw.any_load(layout.experts);
    const Tables got = rebalance(layout, load, kEplb);
    REQUIRE(got == plain_eplb(layout, load));
    REQUIRE(is_valid(layout, got));
  }
}

TEST_CASE("a refined placement is repeatable and never hotter than EPLB's", "[host][rebalance]") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Draw draw(seed);
    const Layout layout = draw.layout();
    const Load load = draw.any_load(layout.experts);
    const Tables got = rebalance(layout, load, kRefined);
    REQUIRE(is_valid(layout, got));
    REQUIRE(hottest_gpu(layout, load, got.slot_experts) <=
            hottest_of(layout, load, kEplb) * kOrderOfSums);
    REQUIRE(got == rebalance(layout, load, kRefined));
  }
}

TEST_CASE("refining sheds half of EPLB's excess over an even split", "[host][rebalance]") {
  for (const Layout &layout : {Layout{64, 64, 1, 1, 8}, Layout{64, 96, 1, 1, 32},
                               Layout{64, 80, 8, 2, 16}, Layout{256, 288, 32, 4, 32}}) {
    CAPTURE(layout.slots, layout.nodes, layout.gpus);
    constexpr int kCases = 8;
    Draw draw(1);
    double shed = 0;
    for (int turn = 0; turn < kCases; ++turn) {
      const Load load = draw.skewed(layout.experts);
      const double even = std::accumulate(load.begin(), load.end(), 0.0) / layout.gpus;
      const double eplb = hottest_of(layout, load, kEplb);
      shed += (eplb - hottest_of(layout, load, kRefined)) / (eplb - even) / kCases;
    }
    CHECK(shed >= 0.5);
  }
}

TEST_CASE("refining small cases finds the best placement without repeats, if that matches EPLB",
          "[host][rebalance]") {
  for (const Layout &layout : {Layout{6, 10, 1, 1, 5}, Layout{4, 6, 1, 1, 2}}) {
    for (unsigned seed = 0; seed < 20; ++seed) {
      CAPTURE(layout.experts, seed);
      const Load load = Draw(seed).skewed(layout.experts);
      const double best = best_apart(layout, load), eplb = hottest_of(layout, load, kEplb);
      const Ids got = rebalance(layout, load, kRefined).slot_experts;
      CHECK(hottest_gpu(layout, load, got) <= std::min(best, eplb) * kOrderOfSums);
      CHECK((repeats(layout, got) == 0) == (best <= eplb * kOrderOfSums));
    }
  }
}

TEST_CASE("a refined placement keeps only the repeat that it needs to match EPLB",
          "[host][rebalance]") {
  // On the first node, only 4 + 4 and 6 + 2 come to 8. The second has room to spare.
  const Layout layout{6, 8, 2, 2, 4};
  const Load load{8, 6, 2, 4, 3, 1};
  REQUIRE(repeats(layout, rebalance(layout, load, kEplb).slot_experts) == 2);
  for (const Ids &previous : {Ids{}, Ids{3, 3, 4, 5, 0, 0, 1, 2}}) {
    const Ids got = rebalance(layout, load, kRefined, previous).slot_experts;
    CHECK(hottest_gpu(layout, load, got) == 8);
    CHECK(repeats(layout, got) == 1);
    CHECK(rebalance(layout, load, kRefined, got).slot_experts == got);
  }
}

TEST_CASE("a refined placement has no repeats, whatever the load and the previous one",
          "[host][rebalance]") {
  // The last two have as many slots on a GPU as experts on a node, and more.
  for (const Layout &layout :
       {Layout{256, 288, 16, 2, 32}, Layout{64, 96, 1, 1, 16}, Layout{48, 96, 3, 2, 8},
        Layout{12, 24, 4, 2, 4}, Layout{12, 48, 4, 2, 6}}) {
    Draw draw(4);
    Load lone(layout.experts, 1);
    lone[5] = 1e6;
    for (const Load &load : {Load(layout.experts, 0), Load(layout.experts, 7), lone,
                             draw.skewed(layout.experts), draw.skewed(layout.experts, 15)}) {
      const Ids eplb = rebalance(layout, load, kEplb).slot_experts;
      for (const Ids &previous : {Ids{}, eplb, draw.scattered(layout)}) {
        const float slack = draw.up_to(2) == 1 ? 0 : 100;
        CAPTURE(layout.experts, layout.slots, load[5], previous, slack);
        const Tables got = rebalance(layout, load, kRefined, previous, slack);
        REQUIRE(is_valid(layout, got));
        REQUIRE(repeats(layout, got.slot_experts) == 0);
      }
    }
  }
}

TEST_CASE("a repeat in the previous placement costs one move, and the EPLB policy leaves it",
          "[host][rebalance]") {
  const Layout layout{256, 288, 16, 2, 32};
  const Load idle(layout.experts, 0);
  const Ids previous = rebalance(layout, idle, kEplb).slot_experts;
  REQUIRE(repeats(layout, previous) == 28);
  CHECK(changed_slots(previous, rebalance(layout, idle, kRefined, previous).slot_experts) == 28);
  const Ids mirrored(previous.rbegin(), previous.rend());
  CHECK(rebalance(layout, idle, kEplb, mirrored).slot_experts == mirrored);
}

TEST_CASE("refining moves groups between nodes", "[host][rebalance]") {
  // Heaviest first gives 8 + 5 + 4 and 7 + 6 + 0.
  const Layout totals{6, 6, 6, 2, 2};
  CHECK(hottest_of(totals, {8, 7, 6, 5, 4, 0}, kEplb) == 17);
  CHECK(hottest_of(totals, {8, 7, 6, 5, 4, 0}, kRefined) == 15);
  // Even totals put both 12s on one node, which has only one replica to give.
  const Layout replicas{8, 10, 4, 2, 10};
  CHECK(hottest_of(replicas, {7, 7, 12, 1, 12, 0, 5, 5}, kEplb) == 12);
  CHECK(hottest_of(replicas, {7, 7, 12, 1, 12, 0, 5, 5}, kRefined) == 7);
}

TEST_CASE("from any previous placement the limit holds, and a second call moves nothing",
          "[host][rebalance]") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Draw draw(seed);
    const Layout layout = draw.layout();
    const Load load = draw.any_load(layout.experts);
    const int policy = seed % 2 == 0 ? kEplb : kRefined;
    const float slack = std::array{0.0F, 0.02F, 0.5F, FLT_MAX}[draw.up_to(4) - 1];
    const Ids previous = draw.up_to(2) == 1
                             ? draw.scattered(layout)
                             : rebalance(layout, draw.skewed(layout.experts), kEplb).slot_experts;
    const Tables fresh = rebalance(layout, load, policy);
    const Tables got = rebalance(layout, load, policy, previous, slack);
    REQUIRE(is_valid(layout, got));
    REQUIRE(hottest_gpu(layout, load, got.slot_experts) <=
            hottest_gpu(layout, load, fresh.slot_experts) * (1.0 + slack) * kOrderOfSums);
    if (policy == kRefined) {
      REQUIRE(repeats(layout, got.slot_experts) <= repeats(layout, fresh.slot_experts));
    }
    // Experts that stay on a GPU keep their slots.
    REQUIRE(changed_slots(previous, got.slot_experts) ==
            arrivals(layout, previous, got.slot_experts));
    REQUIRE(changed_slots(previous, got.slot_experts) <=
            arrivals(layout, previous, fresh.slot_experts));
    REQUIRE(rebalance(layout, load, policy, got.slot_experts, slack) == got);
    REQUIRE(rebalance(layout, load, policy, fresh.slot_experts, slack) == fresh);

    // Numbering nodes, GPUs and slots backwards changes no load.
    const Ids mirrored(fresh.slot_experts.rbegin(), fresh.slot_experts.rend());
    REQUIRE(rebalance(layout, load, policy, mirrored, slack).slot_experts == mirrored);
  }
}

TEST_CASE("slack decides whether a move is worth making", "[host][rebalance]") {
  const Layout layout{4, 4, 1, 1, 2};
  const Load load{6, 5, 5, 4};
  const Ids previous{0, 1, 2, 3}; // 11 and 9, where 10 and 10 can be had
  CHECK(rebalance(layout, load, kEplb, previous, 0.11F).slot_experts == previous);
  CHECK(changed_slots(previous, rebalance(layout, load, kEplb, previous, 0.09F).slot_experts) == 2);
}

TEST_CASE("a drift in the load moves few experts", "[host][rebalance]") {
  for (const Layout &layout : {Layout{256, 288, 8, 4, 32}, Layout{256, 288, 1, 1, 72}}) {
    for (const int policy : {kEplb, kRefined}) {
      CAPTURE(layout.gpus, policy);
      Draw draw(2);
      size_t afresh = 0, kept = 0;
      for (int turn = 0; turn < 4; ++turn) {
        const Load old_load = draw.skewed(layout.experts), load = draw.drifted(old_load);
        const Ids before = rebalance(layout, old_load, policy).slot_experts;
        afresh += arrivals(layout, before, rebalance(layout, load, policy).slot_experts);
        kept +=
            arrivals(layout, before, rebalance(layout, load, policy, before, 0.03F).slot_experts);
      }
      CHECK(kept * 3 < afresh);
    }
  }
}

TEST_CASE("the balancer takes the most slots, with flat and extreme loads", "[host][rebalance]") {
  constexpr size_t kMost = MOEKERN_MAX_EXPERTS;
  for (const Layout &layout :
       {Layout{1, kMost, 1, 1, kMost}, Layout{64, kMost, 8, 4, 512}, Layout{4000, kMost, 1, 1, 2},
        Layout{kMost, kMost, kMost, kMost / 2, kMost / 2}}) {
    Draw draw(3);
    for (const Load &load :
         {Load(layout.experts, 0), Load(layout.experts, FLT_MAX), draw.skewed(layout.experts)}) {
      CAPTURE(layout.experts, load[0]);
      const Tables got = rebalance(layout, load, kRefined, draw.scattered(layout));
      REQUIRE(is_valid(layout, got));
      CHECK(repeats(layout, got.slot_experts) == 0);
      CHECK(hottest_gpu(layout, load, got.slot_experts) <=
            hottest_of(layout, load, kEplb) * kOrderOfSums);
    }
  }
}

} // namespace
} // namespace test::balancing
