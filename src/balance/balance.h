// Places the experts of one layer, and their replicas, on GPUs.
#pragma once

#include <span>
#include <vector>

namespace moekern::balance {

// One layer's checked arguments. A global placement is that of one group on one node.
struct Problem {
  std::vector<double> load; // of each expert; every value is an fp32 one
  int slots = 0;
  int groups = 1;
  int nodes = 1;
  int gpus = 1;

  int experts() const { return static_cast<int>(load.size()); }
  int group_experts() const { return experts() / groups; }
  int node_groups() const { return groups / nodes; }
  int node_experts() const { return experts() / nodes; }
  int node_gpus() const { return gpus / nodes; }
  int node_slots() const { return slots / nodes; }
  int gpu_slots() const { return slots / gpus; }
};

// Experts by slot, or groups by node. Each GPU or node has an equal run of the list.
using Ids = std::vector<int>;
using IdSpan = std::span<const int>;

struct Placement {
  Ids experts;
  std::vector<int> ranks; // which of its expert's replicas each slot holds
};

Placement eplb(const Problem &problem);

// Its hottest GPU carries no more than that of `start`. It has repeats only if the search finds no
// other way to keep that. A repeat is a further copy of an expert on a GPU that lacks another one.
Placement refine(const Problem &problem, const Placement &start);

// A placement near `previous`, whose hottest GPU carries at most 1 + slack times that of `fresh`.
// With `apart`, it has no more repeats than `fresh` either.
Placement stay_near(const Problem &problem, const Placement &fresh, IdSpan previous, double slack,
                    bool apart);

} // namespace moekern::balance
