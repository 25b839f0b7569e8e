#include "src/balance/greedy.h"

#include "src/balance/ids.h"

#include <algorithm>
#include <queue>

namespace moekern::balance {
namespace {

// Gives the least key first, and of equal keys the lowest index.
using Entry = std::pair<float, int>;
using Queue = std::priority_queue<Entry, std::vector<Entry>, std::greater<>>;

float share(const Problem &problem, int expert, int count) {
  return static_cast<float>(problem.load[expert]) / static_cast<float>(count);
}

std::vector<int> pack_evenly(std::span<const float> weights, int bins) {
  const int room = static_cast<int>(weights.size()) / bins;
  return room == 1 ? first_ids(bins) : pack(weights, std::vector<Bin>(bins, {.room = room}));
}

} // namespace

std::vector<int> pack(std::span<const float> weights, std::vector<Bin> bins) {
  Queue lightest;
  std::vector<int> next_place;
  int places = 0;
  for (int bin = 0; bin < std::ssize(bins); ++bin) {
    next_place.push_back(places);
    places += bins[bin].room;
    if (bins[bin].room > 0) {
      lightest.emplace(bins[bin].load, bin);
    }
  }
  std::vector<int> items = first_ids(places);
  std::stable_sort(items.begin(), items.end(),
                   [&](int a, int b) { return weights[a] > weights[b]; });
  std::vector<int> packed(places);
  for (const int item : items) {
    const auto [load, bin] = lightest.top();
    lightest.pop();
    packed[next_place[bin]++] = item;
    if (--bins[bin].room > 0) {
      lightest.emplace(load + weights[item], bin);
    }
  }
  return packed;
}

std::vector<int> replicate(const Problem &problem, IdSpan experts, std::span<int> counts, int extra,
                           int most) {
  Queue busiest;
  const auto enter = [&](int at) {
    if (counts[at] < most) {
      busiest.emplace(-share(problem, experts[at], counts[at]), at);
    }
  };
  for (int at = 0; at < std::ssize(experts); ++at) {
    enter(at);
  }
  std::vector<int> added(extra);
  for (int &at : added) {
    at = busiest.top().second;
    busiest.pop();
    ++counts[at];
    enter(at);
  }
  return added;
}

Placement place_node(const Problem &problem, IdSpan experts, int most) {
  const int count = static_cast<int>(experts.size());
  std::vector<int> counts(count, 1);
  std::vector<int> replicas = first_ids(count);
  append(replicas, replicate(problem, experts, counts, problem.node_slots() - count, most));

  std::vector<float> shares(replicas.size());
  std::ranges::transform(replicas, shares.begin(),
                         [&](int at) { return share(problem, experts[at], counts[at]); });
  const std::vector<int> ranks = in_slot_order(replicas).ranks;
  Placement node;
  for (const int replica : pack_evenly(shares, problem.node_gpus())) {
    node.experts.push_back(experts[replicas[replica]]);
    node.ranks.push_back(ranks[replica]);
  }
  return node;
}

Ids experts_of(const Problem &problem, IdSpan groups) {
  Ids experts;
  for (const int group : groups) {
    for (int member = 0; member < problem.group_experts(); ++member) {
      experts.push_back(group * problem.group_experts() + member);
    }
  }
  return experts;
}

Placement eplb(const Problem &problem) {
  std::vector<float> group_loads(problem.groups);
  for (int expert = 0; expert < problem.experts(); ++expert) {
    group_loads[expert / problem.group_experts()] += static_cast<float>(problem.load[expert]);
  }
  const Ids groups = pack_evenly(group_loads, problem.nodes);
  Placement placement;
  for (int node = 0; node < problem.nodes; ++node) {
    const Placement part =
        place_node(problem, experts_of(problem, run_of(groups, node, problem.node_groups())));
    append(placement.experts, part.experts);
    append(placement.ranks, part.ranks);
  }
  return placement;
}

} // namespace moekern::balance
