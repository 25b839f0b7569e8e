// MOEKERN_BALANCE_REFINED. It searches among placements without repeats, and keeps a step only if
// that cools the hottest GPU that it touches.
#include "src/balance/greedy.h"
#include "src/balance/ids.h"
#include "src/balance/search.h"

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
// A search that ends hotter than the start is run again, with up to this many times the effort.
constexpr int kMostEffort = 16;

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
        ceiling_(Arrangement(problem.load, start, problem.gpus).hottest()) {
    const Ids groups = groups_by_node(problem, start);
    const int64_t effort = effort_for(problem);
    for (int times = 1; times <= kMostEffort; times *= 4) {
      if (search(groups, times * effort)) {
        return;
      }
    }
    fall_back(groups, start, effort);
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

  // Whether it got within the ceiling.
  bool search(IdSpan groups, int64_t effort) {
    budget_.left = effort_ = effort;
    nodes_.clear();
    for (int node = 0; node < problem_.nodes; ++node) {
      nodes_.push_back(look_at(run_of(groups, node, problem_.node_groups())));
    }
    if (problem_.nodes > 1 && problem_.node_groups() > 1) {
      even_out(groups);
      while (trade_groups()) {
      }
    }
    polish();
    return fits(hottest_of(nodes_));
  }

  double floor_of(IdSpan groups) {
    budget_.left -= kGreedyEffort * problem_.node_slots();
    return node_floor(problem_, experts_of(problem_, groups));
  }

  double mean_of(IdSpan groups) const {
    const auto add = [&](double sum, int group) { return sum + group_loads_[group]; };
    return std::accumulate(groups.begin(), groups.end(), 0.0, add) / problem_.node_gpus();
  }

  bool fits(const Node &node) const { return node.hottest <= ceiling_ * kRounding; }

  // Near enough to the floor must also be within the ceiling.
  double goal_for(double floor) const {
    return std::max(floor, std::min(floor * kNearEnough, ceiling_));
  }

  void cool_node(Node &node, double floor, int64_t effort) {
    budget_.left -= cool(node.slots, goal_for(floor), effort);
    node.hottest = node.slots.hottest();
  }

  Ids first_guess(IdSpan experts) {
    budget_.left -= kGreedyEffort * problem_.node_slots();
    if (problem_.gpu_slots() < problem_.node_experts()) {
      return place_node(problem_, experts, problem_.node_gpus()).experts;
    }
    // GPUs with room for every expert can all be alike, and nothing is more even.
    Ids slots(problem_.node_slots());
    for (int slot = 0; slot < problem_.node_slots(); ++slot) {
      slots[slot] = experts[slot % problem_.gpu_slots() % experts.size()];
    }
    return slots;
  }

  Node look_at(IdSpan groups) {
    const Ids slots = first_guess(experts_of(problem_, groups));
    Node node{Ids(groups.begin(), groups.end()), floor_of(groups),
              Arrangement(problem_.load, slots, problem_.node_gpus())};
    budget_.left -= node.slots.separate(0, node.floor);
    cool_node(node, node.floor, effort_ / kFirstLook / problem_.nodes);
    return node;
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
        return !node.polished && node.hottest > goal_for(floor);
      });
      if (rivals == 0 || budget_.spent()) {
        return;
      }
      cool_node(*hot, floor, budget_.left / rivals);
      hot->polished = true;
    }
  }

  // Goes back to the groups of `start`, and to its slots on nodes that are too hot otherwise.
  void fall_back(IdSpan groups, IdSpan start, int64_t effort) {
    budget_.left = effort_ = effort;
    for (int at = 0; at < problem_.nodes; ++at) {
      Node &node = nodes_[at] = look_at(run_of(groups, at, problem_.node_groups()));
      if (!fits(node)) {
        node.slots = {problem_.load, run_of(start, at, problem_.node_slots()),
                      problem_.node_gpus()};
        shed_repeats(node.slots, ceiling_, effort_ / problem_.nodes);
        node.hottest = node.slots.hottest();
      }
    }
    polish();
  }

  const Problem &problem_;
  std::vector<double> group_loads_;
  double ceiling_; // the hottest GPU at the start
  int64_t effort_ = 0;
  Budget budget_;
  std::vector<Node> nodes_;
};

} // namespace

Placement refine(const Problem &problem, const Placement &start) {
  return in_slot_order(Refinement(problem, start.experts).experts());
}

} // namespace moekern::balance
