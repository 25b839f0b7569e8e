// Rebalancing from a previous placement. Of several that keep within the limit, that with the
// fewest moves wins. The fresh placement always does, also with its nodes and GPUs renumbered; the
// others mend the previous one.
#include "src/balance/greedy.h"
#include "src/balance/ids.h"
#include "src/balance/search.h"

#include <algorithm>
#include <optional>

namespace moekern::balance {
namespace {

constexpr int kVacant = -1;

// One node's `previous` slots, changed as little as it takes to hold exactly `experts` (ascending).
Ids rehouse(const Problem &problem, IdSpan experts, IdSpan previous) {
  std::vector<int> counts(experts.size());
  std::vector<int> held(previous.size(), kVacant); // indices into `experts`, as are `arrivals`
  int spare = problem.node_slots() - static_cast<int>(experts.size());
  // If replicas must make way for new experts, the busiest experts keep theirs.
  Ids slots = first_ids(problem.node_slots());
  std::stable_sort(slots.begin(), slots.end(), [&](int a, int b) {
    return problem.load[previous[a]] > problem.load[previous[b]];
  });
  for (const int slot : slots) {
    const auto at = std::ranges::lower_bound(experts, previous[slot]) - experts.begin();
    if (at < std::ssize(experts) && experts[at] == previous[slot] &&
        (counts[at] == 0 || spare > 0)) {
      spare -= counts[at]++ == 0 ? 0 : 1;
      held[slot] = static_cast<int>(at);
    }
  }
  std::vector<int> arrivals;
  for (int at = 0; at < std::ssize(experts); ++at) {
    if (counts[at] == 0) {
      counts[at] = 1;
      arrivals.push_back(at);
    }
  }
  append(arrivals, replicate(problem, experts, counts, spare));

  const auto share = [&](int at) {
    return static_cast<float>(problem.load[experts[at]] / counts[at]);
  };
  std::vector<Bin> gpus(problem.node_gpus());
  for (int slot = 0; slot < problem.node_slots(); ++slot) {
    Bin &gpu = gpus[slot / problem.gpu_slots()];
    if (held[slot] == kVacant) {
      ++gpu.room;
    } else {
      gpu.load += share(held[slot]);
    }
  }
  std::vector<float> shares(arrivals.size());
  std::ranges::transform(arrivals, shares.begin(), share);
  const std::vector<int> packed = pack(shares, gpus);
  auto next = packed.begin();
  for (int &slot : held) {
    slot = experts[slot == kVacant ? arrivals[*next++] : slot];
  }
  return held;
}

int repeats_in(const Problem &problem, IdSpan slots) {
  return count_repeats(slots, problem.gpu_slots(), problem.node_experts());
}

class Planner {
public:
  Planner(const Problem &problem, IdSpan previous, double limit, bool apart)
      : problem_(problem), previous_(previous), limit_(limit), apart_(apart),
        node_effort_(effort_for(problem) / 4 / problem.nodes) {}

  // Each group on the node that held most of it.
  Ids former_groups() const {
    const Ids experts = match_runs(first_ids(problem_.experts()), problem_.group_experts(),
                                   previous_, problem_.nodes);
    Ids groups(problem_.groups);
    for (int place = 0; place < problem_.groups; ++place) {
      groups[place] =
          run_of(experts, place, problem_.group_experts())[0] / problem_.group_experts();
    }
    return groups;
  }

  // Moves few groups, to give each node at least half the room under the limit that the busiest
  // one has in `fresh`.
  Ids relieved_groups(IdSpan former, IdSpan fresh) const {
    const std::vector<double> loads = group_loads(problem_);
    const double fresh_total =
        Arrangement(loads, groups_by_node(problem_, fresh), problem_.nodes).hottest();
    const double total = (fresh_total + limit_ * problem_.node_gpus()) / 2;
    Arrangement groups(loads, former, problem_.nodes, former);
    cool(groups, total, node_effort_);
    undo_moves(groups, std::max(total, groups.hottest()), node_effort_);
    return groups.ids();
  }

  // The nodes may keep `repeats` between them.
  std::optional<Ids> mend(IdSpan groups, int repeats) const {
    std::vector<Arrangement> nodes;
    for (int node = 0; node < problem_.nodes; ++node) {
      const IdSpan own = run_of(groups, node, problem_.node_groups());
      nodes.push_back(mend_node(node, experts_of(problem_, distinct(own)), repeats));
      repeats -= nodes.back().repeats();
      if (!fits(nodes.back())) {
        return std::nullopt;
      }
    }
    Ids experts;
    for (Arrangement &node : nodes) {
      undo_moves(node, limit_, node_effort_);
      append(experts, node.ids());
    }
    return experts;
  }

  // Mends each node for the groups that it has in `fresh`, or else renumbers its GPUs there.
  Ids adopt(IdSpan fresh) const {
    Ids experts;
    for (int node = 0; node < problem_.nodes; ++node) {
      const IdSpan slots = run_of(fresh, node, problem_.node_slots());
      const int repeats = repeats_in(problem_, slots);
      Arrangement renumbered =
          arrange(node, match_runs(slots, problem_.gpu_slots(), before(node), problem_.node_gpus()),
                  repeats);
      Arrangement mended = mend_node(node, distinct(slots), repeats);
      Arrangement &best =
          fits(mended) && mended.moves() <= renumbered.moves() ? mended : renumbered;
      undo_moves(best, limit_, node_effort_);
      append(experts, best.ids());
    }
    return experts;
  }

private:
  IdSpan before(int node) const { return run_of(previous_, node, problem_.node_slots()); }

  bool fits(const Arrangement &node) const { return node.hottest() <= limit_ * kRounding; }

  Arrangement arrange(int node, IdSpan slots, int repeats) const {
    Arrangement arranged(problem_.load, slots, problem_.node_gpus(), before(node));
    if (apart_) {
      arranged.separate(repeats, limit_);
    }
    return arranged;
  }

  Arrangement mend_node(int node, IdSpan experts, int repeats) const {
    Arrangement mended = arrange(node, rehouse(problem_, experts, before(node)), repeats);
    cool(mended, limit_, node_effort_);
    return mended;
  }

  const Problem &problem_;
  IdSpan previous_;
  double limit_;
  bool apart_;
  int64_t node_effort_;
};

} // namespace

Placement stay_near(const Problem &problem, const Placement &fresh, IdSpan previous, double slack,
                    bool apart) {
  if (std::ranges::equal(previous, fresh.experts)) {
    return fresh;
  }
  const Arrangement as_it_is(problem.load, fresh.experts, problem.gpus, previous);
  Ids best = as_it_is.ids();
  const auto consider = [&](const std::optional<Ids> &experts) {
    if (experts && count_changes(*experts, previous) <= count_changes(best, previous)) {
      best = *experts;
    }
    return experts.has_value();
  };
  const Planner planner(problem, previous, (1 + slack) * as_it_is.hottest(), apart);
  consider(planner.adopt(match_runs(fresh.experts, problem.node_slots(), previous, problem.nodes)));
  if (problem.nodes > 1) {
    const Ids former = planner.former_groups();
    const int repeats = repeats_in(problem, fresh.experts);
    if (!consider(planner.mend(former, repeats))) {
      consider(planner.mend(planner.relieved_groups(former, fresh.experts), repeats));
    }
  }
  return in_slot_order(std::move(best));
}

} // namespace moekern::balance
