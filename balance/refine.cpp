// MOEKERN_BALANCE_REFINED. Every step is kept only if it cools the hottest GPU that it touches.
#include "balance/greedy.h"
#include "balance/ids.h"
#include "balance/search.h"

#include <algorithm>
#include <numeric>

namespace moekern::balance {
namespace {

// Counters are noisier than this, so a node so near its floor is done.
constexpr double kNearEnough = 1 + 1e-4;
// Of the layer's effort, a first look at every node takes one part in this many.
constexpr int kFirstLook = 16;
// Of placing a slot greedily, or finding its floor.
constexpr int64_t kGreedyEffort = 32;

struct Node {
  Ids groups;
  double floor;
  Arrangement slots;
  double hottest = slots.hottest();
  bool polished = false;
};

class Refinement {
public:
  Refinement(const Problem &problem, IdSpan start)
      : problem_(problem), group_loads_(group_loads(problem)),
        effort_(effort_for(problem)), budget_{effort_} {
    const Ids groups = groups_by_node(problem, start);
    for (int node = 0; node < problem.nodes; ++node) {
      nodes_.push_back(look_at(run_of(groups, node, problem.node_groups()),
                               run_of(start, node, problem.node_slots())));
    }
    if (problem.nodes > 1 && problem.node_groups() > 1) {
      even_out(groups);
      while (trade_groups()) {
      }
    }
    polish();
  }

  Ids experts() const {
    Ids experts;
    for (const Node &node : nodes_) {
      append(experts, node.slots.ids());
    }
    return experts;
  }

private:
  static Node &hottest_of(std::vector<Node> &nodes) {
    return *std::ranges::max_element(nodes, {}, &Node::hottest);
  }

  double floor_of(IdSpan groups) {
    budget_.left -= kGreedyEffort * problem_.node_slots();
    return node_floor(problem_, experts_of(problem_, groups));
  }

  double mean_of(IdSpan groups) const {
    const auto add = [&](double sum, int group) { return sum + group_loads_[group]; };
    return std::accumulate(groups.begin(), groups.end(), 0.0, add) / problem_.node_gpus();
  }

  void cool_node(Node &node, double floor, int64_t effort) {
    budget_.left -= cool(node.slots, floor * kNearEnough, effort);
    node.hottest = node.slots.hottest();
  }

  Node look_at(IdSpan groups, IdSpan slots) {
    Node node{Ids(groups.begin(), groups.end()), floor_of(groups),
              Arrangement(problem_.load, slots, problem_.node_gpus())};
    cool_node(node, node.floor, effort_ / kFirstLook / problem_.nodes);
    return node;
  }

  Node look_at(IdSpan groups) {
    budget_.left -= kGreedyEffort * problem_.node_slots();
    return look_at(groups, place_node(problem_, experts_of(problem_, groups)).experts);
  }

  // Tries the groups as they are when the nodes' total loads are most even.
  void even_out(IdSpan groups) {
    Arrangement even(group_loads_, groups, problem_.nodes);
    const double before = even.hottest();
    const double mean = mean_of(groups) * problem_.node_gpus() / problem_.nodes;
    budget_.left -= cool(even, mean * kNearEnough, effort_ / kFirstLook);
    if (even.hottest() == before) {
      return;
    }
    const Ids evened = even.ids();
    std::vector<Node> nodes;
    nodes.reserve(problem_.nodes);
    for (int node = 0; node < problem_.nodes; ++node) {
      nodes.push_back(look_at(run_of(evened, node, problem_.node_groups())));
    }
    if (hottest_of(nodes).hottest < hottest_of(nodes_).hottest) {
      nodes_ = std::move(nodes);
    }
  }

  // Totals are not all: a node with the busiest experts can run out of replicas. So the hottest
  // node tries each of its groups against each other one, while half the effort lasts.
  bool trade_groups() {
    Node &hot = hottest_of(nodes_);
    for (Node &other : nodes_) {
      const int pairs = &other == &hot ? 0 : problem_.node_groups() * problem_.node_groups();
      for (int pair = 0; pair < pairs; ++pair) {
        if (budget_.left < effort_ / 2) {
          return false;
        }
        if (trade(hot, other, pair)) {
          return true;
        }
      }
    }
    return false;
  }

  bool trade(Node &hot, Node &other, int pair) {
    Ids ours = hot.groups, theirs = other.groups;
    std::swap(ours[pair / ours.size()], theirs[pair % ours.size()]);
    budget_.left -= kGreedyEffort + std::ssize(ours);
    const double bar = hot.hottest / kNearEnough;
    if (mean_of(ours) >= bar || mean_of(theirs) >= bar || floor_of(ours) >= bar ||
        floor_of(theirs) >= bar) {
      return false;
    }
    Node relieved = look_at(ours);
    if (relieved.hottest >= bar) {
      return false;
    }
    Node burdened = look_at(theirs);
    if (burdened.hottest >= bar) {
      return false;
    }
    hot = std::move(relieved);
    other = std::move(burdened);
    return true;
  }

  // What is left goes to whichever node is hottest, until that is one that has had its turn.
  void polish() {
    const double floor = std::ranges::max_element(nodes_, {}, &Node::floor)->floor;
    for (Node *hot = &hottest_of(nodes_); !hot->polished; hot = &hottest_of(nodes_)) {
      const auto rivals = std::ranges::count_if(nodes_, [&](const Node &node) {
        return !node.polished && node.hottest > floor * kNearEnough;
      });
      if (rivals == 0 || budget_.spent()) {
        return;
      }
      cool_node(*hot, floor, budget_.left / rivals);
      hot->polished = true;
    }
  }

  const Problem &problem_;
  std::vector<double> group_loads_;
  int64_t effort_;
  Budget budget_;
  std::vector<Node> nodes_;
};

} // namespace

Placement refine(const Problem &problem, const Placement &start) {
  return in_slot_order(Refinement(problem, start.experts).experts());
}

} // namespace moekern::balance
