// Experts in the slots of one node's GPUs, and the best single change to them. Groups on nodes are
// the same problem, with no replicas.
#pragma once

#include "src/balance/balance.h"

#include <cstdint>

namespace moekern::balance {

// Counts the slots and changes looked at. Unlike a clock, it stops every run at the same point.
struct Budget {
  int64_t left = 0;

  bool spent() const { return left <= 0; }
};

// Loads that differ by less than this factor are equal but for the order of their sums.
constexpr double kRounding = 1 + 1e-12;

// `slot` swaps experts with `partner`, or else gives up its replica for one of `expert`.
struct Change {
  static constexpr int kNone = -1;
  int slot = kNone;
  int partner = kNone;
  int expert = kNone;
};

// Experts are numbered from 0 here, in the order of their ids.
class Arrangement {
public:
  // With `previous`, an expert that is on its former GPU is always in its former slot.
  Arrangement(std::span<const double> load, IdSpan ids, int gpus, IdSpan previous = {});

  Ids ids() const;
  int slots() const { return static_cast<int>(experts_.size()); }
  int experts() const { return static_cast<int>(load_.size()); }
  int gpu_slots() const { return gpu_slots_; }
  int expert(int slot) const { return experts_[slot]; }
  int former_expert(int slot) const { return previous_[slot]; } // kNone if it left the node
  bool is_spare(int slot) const { return counts_[experts_[slot]] > 1; }
  int hottest_gpu() const;
  double hottest() const { return gpu_loads_[hottest_gpu()]; }
  int moves() const;
  int repeats() const;

  // Leaves at most `most` repeats, by changes that put little load above `target`. From then on, no
  // change that adds one is allowed. Gives the effort spent.
  int64_t separate(int most, double target);
  bool allows(const Change &change, Budget &budget) const;

  // The sum of the squares of what GPUs carry above `target`.
  double strain(double target) const;

  // Of the changes that relieve the hottest GPU, that which sheds most strain for each expert it
  // moves. It has no slot if there is none.
  Change best_swap(double target, Budget &budget) const;
  Change best_change(double target, Budget &budget) const;

  void apply(const Change &change, Budget &budget);

  const std::vector<int> &state() const { return experts_; }
  void restore(const std::vector<int> &state, Budget &budget);

private:
  class Scan;

  IdSpan experts_on(int gpu) const;
  int added_repeats(const Change &change) const;
  Change nearest_swap(int slot, std::span<const int> copies) const;
  Change nearest_replica(int slot, std::span<const int> copies) const;
  void recount();
  void settle(int gpu);
  void weigh(int gpu);

  Ids ids_;
  std::vector<double> load_;
  int gpu_slots_;
  std::vector<int> experts_, previous_;        // by slot
  std::vector<std::vector<int>> former_slots_; // by expert
  std::vector<int> counts_;                    // by expert
  std::vector<double> shares_;                 // by slot
  std::vector<double> gpu_loads_;
  bool apart_ = false;
};

} // namespace moekern::balance
