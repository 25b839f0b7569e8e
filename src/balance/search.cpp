#include "src/balance/search.h"

#include "src/balance/greedy.h"
#include "src/balance/ids.h"

#include <algorithm>
#include <bit>
#include <random>

namespace moekern::balance {
namespace {

constexpr int64_t kEffortPerSlot = 8192;
// Few slots leave coarse choices, which take longer to get right than their number suggests.
constexpr int kLeastSlotsPaidFor = 128;
// Searches give up after this many fruitless tries for each slot.
constexpr int kTriesPerSlot = 64;
// Of a try itself, besides its scans.
constexpr int kTryEffort = 64;
// On a GPU that holds most of the experts, most changes would add a repeat.
constexpr int kDrawsPerJump = 8;

// The engine's sequence is fixed by the standard, but those of its distributions are not.
class Dice {
public:
  int below(int bound) { return static_cast<int>(engine_() % bound); }

  // The first slot that passes `test`, from a random one on.
  template <class Test> int find(int slots, const Test &test) {
    const int start = below(slots);
    for (int step = 0; step < slots; ++step) {
      if (const int slot = (start + step) % slots; test(slot)) {
        return slot;
      }
    }
    return Change::kNone;
  }

private:
  std::minstd_rand engine_;
};

using Choose = Change (Arrangement::*)(double, Budget &) const;

void descend(Arrangement &node, Choose choose, double target, Budget &budget) {
  while (node.hottest() > target * kRounding && !budget.spent()) {
    const Change change = (node.*choose)(target, budget);
    if (change.slot == Change::kNone) {
      return;
    }
    node.apply(change, budget);
  }
}

// A change for the worse, to leave a local optimum by.
Change random_change(const Arrangement &node, Dice &dice) {
  const int hot = node.hottest_gpu() * node.gpu_slots() + dice.below(node.gpu_slots());
  const int any = dice.below(node.slots());
  if (node.slots() == node.experts() || dice.below(3) == 0) {
    return {.slot = hot, .partner = any};
  }
  return {.slot = dice.find(node.slots(), [&](int slot) { return node.is_spare(slot); }),
          .expert = node.expert(dice.below(2) == 0 ? hot : any)};
}

void jump(Arrangement &node, Dice &dice, Budget &budget) {
  for (int draw = 0; draw < kDrawsPerJump; ++draw) {
    if (const Change change = random_change(node, dice); node.allows(change, budget)) {
      node.apply(change, budget);
      return;
    }
  }
}

// Puts back the expert that `slot` used to hold.
Change homecoming(const Arrangement &node, int slot, Dice &dice) {
  const int expert = node.former_expert(slot);
  const int stray = dice.find(node.slots(), [&](int other) {
    return node.expert(other) == expert && node.former_expert(other) != expert;
  });
  if (stray != Change::kNone) {
    return {.slot = slot, .partner = stray};
  }
  return node.is_spare(slot) ? Change{.slot = slot, .expert = expert} : Change{};
}

} // namespace

int64_t effort_for(const Problem &problem) {
  return kEffortPerSlot * std::max(problem.slots, kLeastSlotsPaidFor);
}

int64_t cool(Arrangement &node, double goal, int64_t effort) {
  Budget budget{effort};
  Dice dice;
  std::vector<int> best = node.state(), base = best;
  double coolest = node.hottest(), base_strain = node.strain(goal);
  descend(node, &Arrangement::best_change, goal, budget);
  for (int tries = 0;; ++tries) {
    if (node.hottest() * kRounding < coolest) {
      best = node.state();
      coolest = node.hottest();
      tries = 0;
    }
    if (coolest <= goal * kRounding || budget.spent() || tries == kTriesPerSlot * node.slots()) {
      break;
    }
    if (const double strain = node.strain(goal); strain <= base_strain) {
      base = node.state();
      base_strain = strain;
    } else {
      node.restore(base, budget);
    }
    budget.left -= kTryEffort;
    // The longer nothing is found, the further a try may jump.
    for (int jumps = 1 + dice.below(1 + tries / node.slots() / 2); jumps > 0; --jumps) {
      jump(node, dice, budget);
    }
    descend(node, &Arrangement::best_swap, goal, budget);
  }
  node.restore(best, budget);
  return effort - budget.left;
}

void undo_moves(Arrangement &node, double limit, int64_t effort) {
  Budget budget{effort};
  Dice dice;
  std::vector<int> best = node.state();
  int fewest = node.moves();
  for (int tries = 0; tries < kTriesPerSlot * fewest && !budget.spent(); ++tries) {
    budget.left -= kTryEffort + node.slots();
    const int slot = dice.find(node.slots(), [&](int at) {
      return node.former_expert(at) != Change::kNone && node.former_expert(at) != node.expert(at);
    });
    if (slot == Change::kNone) {
      return;
    }
    const Change change = homecoming(node, slot, dice);
    if (change.slot == Change::kNone || !node.allows(change, budget)) {
      continue;
    }
    node.apply(change, budget);
    descend(node, &Arrangement::best_change, limit, budget);
    const int moves = node.moves();
    if (node.hottest() <= limit * kRounding && moves <= fewest) {
      tries = moves < fewest ? 0 : tries;
      fewest = moves;
      best = node.state();
    } else {
      node.restore(best, budget);
    }
  }
}

void shed_repeats(Arrangement &node, double limit, int64_t effort) {
  node.separate(node.repeats(), limit);
  const int64_t each = effort / (1 + std::bit_width(static_cast<unsigned>(node.repeats())));
  // First none, then by bisection.
  for (int too_few = -1, most = 0; most > too_few && most < node.repeats();
       most = (too_few + node.repeats()) / 2) {
    Arrangement trial = node;
    trial.separate(most, limit);
    cool(trial, limit, each);
    if (trial.hottest() <= limit * kRounding) {
      node = std::move(trial);
    } else {
      too_few = most;
    }
  }
}

double node_floor(const Problem &problem, IdSpan experts) {
  std::vector<int> counts(experts.size(), 1);
  replicate(problem, experts, counts, problem.node_slots() - static_cast<int>(experts.size()));
  double total = 0, largest_share = 0;
  for (size_t at = 0; at < experts.size(); ++at) {
    total += problem.load[experts[at]];
    largest_share = std::max(largest_share, problem.load[experts[at]] / counts[at]);
  }
  return std::max(total / problem.node_gpus(), largest_share);
}

std::vector<double> group_loads(const Problem &problem) {
  std::vector<double> loads(problem.groups);
  for (int expert = 0; expert < problem.experts(); ++expert) {
    loads[expert / problem.group_experts()] += problem.load[expert];
  }
  return loads;
}

Ids groups_by_node(const Problem &problem, IdSpan experts) {
  Ids slot_groups(experts.size()), groups;
  std::ranges::transform(experts, slot_groups.begin(),
                         [&](int expert) { return expert / problem.group_experts(); });
  for (int node = 0; node < problem.nodes; ++node) {
    append(groups, distinct(run_of(slot_groups, node, problem.node_slots())));
  }
  return groups;
}

} // namespace moekern::balance
