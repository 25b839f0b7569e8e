#include "src/balance/arrangement.h"

#include "src/balance/ids.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moekern::balance {
namespace {

// What a change that moves no further expert counts as, so that it too must gain something.
constexpr double kLeastPrice = 0.25;
// A scan that has found a change stops after this many looks for each slot.
constexpr int64_t kPatience = 64;

double strain_of(double load, double target) {
  const double excess = std::max(load - target, 0.0);
  return excess * excess;
}

} // namespace

// One search for the best change.
class Arrangement::Scan {
public:
  Scan(const Arrangement &node, double target, Budget &budget)
      : node_(node), target_(target), budget_(budget), hot_(node.hottest_gpu()),
        first_(hot_ * node.gpu_slots_), last_(first_ + node.gpu_slots_),
        content_at_(budget.left - kPatience * node.slots()),
        // Gains that rounding could fake would let a descent run in circles.
        score_(node.gpu_loads_[hot_] * (node.gpu_loads_[hot_] - target) * (kRounding - 1)) {}

  void try_swaps() {
    const int gpus = static_cast<int>(node_.gpu_loads_.size());
    const double hot_load = node_.gpu_loads_[hot_];
    budget_.left -= gpus;
    for (int gpu = 0; gpu < gpus; ++gpu) {
      const double load = node_.gpu_loads_[gpu];
      const double before = strain_of(hot_load, target_) + strain_of(load, target_);
      const double ideal = before - 2 * strain_of((hot_load + load) / 2, target_);
      for (int slot = first_; slot < last_ && could_win(ideal) && !done(); ++slot) {
        budget_.left -= node_.gpu_slots_;
        for (int other = gpu * node_.gpu_slots_; other < (gpu + 1) * node_.gpu_slots_; ++other) {
          const double shift = node_.shares_[slot] - node_.shares_[other];
          const double gain =
              before - strain_of(hot_load - shift, target_) - strain_of(load + shift, target_);
          if (could_win(gain)) {
            offer({.slot = slot, .partner = other}, gain);
          }
        }
      }
    }
  }

  // A spare slot anywhere can take a replica of a hot expert, and one on the hot GPU any replica.
  void try_replicas() {
    list_holders();
    trial_ = node_.gpu_loads_;
    for (int slot = 0; slot < node_.slots(); ++slot) {
      if (!node_.is_spare(slot)) {
        continue;
      }
      const bool is_hot = slot >= first_ && slot < last_;
      for (int at = 0; at < (is_hot ? node_.experts() : node_.gpu_slots_) && !done(); ++at) {
        try_replica(slot, is_hot ? at : node_.experts_[first_ + at]);
      }
    }
  }

  Change best() const { return best_; }

private:
  bool done() const {
    return budget_.spent() || (best_.slot != Change::kNone && budget_.left < content_at_);
  }

  bool could_win(double gain) const { return gain > score_ * kLeastPrice; }

  void offer(const Change &change, double gain) {
    const double price = std::max<double>(added_moves(change), kLeastPrice);
    if (gain > score_ * price && node_.allows(change, budget_)) {
      score_ = gain / price;
      best_ = change;
    }
  }

  int added_moves(const Change &change) {
    if (node_.previous_.empty()) {
      return 0;
    }
    if (change.partner == Change::kNone) {
      return added_moves(change.slot, change.expert);
    }
    return added_moves(change.slot, node_.experts_[change.partner]) +
           added_moves(change.partner, node_.experts_[change.slot]);
  }

  int added_moves(int slot, int arrival) {
    const std::vector<int> &homes = node_.former_slots_[arrival];
    budget_.left -= std::ssize(homes) + 1;
    const bool returns = std::ranges::any_of(homes, [&](int home) {
      return home / node_.gpu_slots_ == slot / node_.gpu_slots_ && node_.experts_[home] != arrival;
    });
    return (returns ? 0 : 1) - (node_.experts_[slot] == node_.previous_[slot] ? 0 : 1);
  }

  void list_holders() {
    budget_.left -= node_.slots();
    first_holder_.resize(node_.experts());
    std::partial_sum(node_.counts_.begin(), node_.counts_.end(), first_holder_.begin());
    holders_.resize(node_.slots());
    for (int slot = 0; slot < node_.slots(); ++slot) {
      holders_[--first_holder_[node_.experts_[slot]]] = slot / node_.gpu_slots_;
    }
  }

  IdSpan holders(int expert) const {
    return IdSpan(holders_).subspan(first_holder_[expert], node_.counts_[expert]);
  }

  void try_replica(int slot, int taker) {
    const int giver = node_.experts_[slot];
    const int given = node_.counts_[giver], taken = node_.counts_[taker];
    budget_.left -= int64_t{2} * (given + taken);
    if (giver == taker) {
      return;
    }
    const double giver_share = node_.load_[giver] / (given - 1);
    const double taker_share = node_.load_[taker] / (taken + 1);
    const double relief = node_.load_[taker] / taken - taker_share;
    trial_[slot / node_.gpu_slots_] += taker_share - giver_share;
    for (const int gpu : holders(giver)) {
      trial_[gpu] += giver_share - node_.shares_[slot];
    }
    for (const int gpu : holders(taker)) {
      trial_[gpu] -= relief;
    }
    double gain = 0;
    for (const int expert : {giver, taker}) {
      for (const int gpu : holders(expert)) {
        gain += strain_of(node_.gpu_loads_[gpu], target_) - strain_of(trial_[gpu], target_);
        trial_[gpu] = node_.gpu_loads_[gpu];
      }
    }
    if (could_win(gain)) {
      offer({.slot = slot, .expert = taker}, gain);
    }
  }

  const Arrangement &node_;
  double target_;
  Budget &budget_;
  int hot_, first_, last_; // the hottest GPU, and its slots
  int64_t content_at_;
  double score_;
  Change best_;
  std::vector<int> holders_, first_holder_; // the GPU of each replica, by expert
  std::vector<double> trial_;
};

Arrangement::Arrangement(std::span<const double> load, IdSpan ids, int gpus, IdSpan previous)
    : ids_(distinct(ids)), gpu_slots_(static_cast<int>(ids.size()) / gpus), shares_(ids.size()),
      gpu_loads_(gpus) {
  const auto number = [&](int id) {
    const auto found = std::ranges::lower_bound(ids_, id);
    return found != ids_.end() && *found == id ? static_cast<int>(found - ids_.begin())
                                               : Change::kNone;
  };
  std::ranges::transform(ids_, std::back_inserter(load_), [&](int id) { return load[id]; });
  std::ranges::transform(ids, std::back_inserter(experts_), number);
  std::ranges::transform(previous, std::back_inserter(previous_), number);
  former_slots_.resize(previous.empty() ? 0 : ids_.size());
  for (int slot = 0; slot < std::ssize(previous_); ++slot) {
    if (previous_[slot] != Change::kNone) {
      former_slots_[previous_[slot]].push_back(slot);
    }
  }
  for (int gpu = 0; gpu < gpus; ++gpu) {
    settle(gpu);
  }
  recount();
}

Ids Arrangement::ids() const {
  Ids ids(experts_.size());
  std::ranges::transform(experts_, ids.begin(), [&](int expert) { return ids_[expert]; });
  return ids;
}

int Arrangement::hottest_gpu() const {
  return static_cast<int>(std::ranges::max_element(gpu_loads_) - gpu_loads_.begin());
}

int Arrangement::moves() const { return count_changes(experts_, previous_); }

int Arrangement::repeats() const { return count_repeats(experts_, gpu_slots_, experts()); }

int64_t Arrangement::separate(int most, double target) {
  apart_ = true;
  Budget budget;
  std::vector<int> copies; // of each expert, on one GPU
  for (int gpu = 0, excess = repeats() - most; excess > 0;) {
    copies.assign(experts(), 0);
    int slot = Change::kNone;
    for (int at = gpu * gpu_slots_; at < (gpu + 1) * gpu_slots_; ++at) {
      slot = ++copies[experts_[at]] > 1 ? at : slot;
    }
    if (slot == Change::kNone || std::ranges::min(copies) > 0) {
      ++gpu;
      continue;
    }
    // Another replica moves one expert, and a swap two, but a swap keeps the shares.
    const Change swap = nearest_swap(slot, copies);
    const std::vector<int> before = experts_;
    const double bearable = strain(target);
    apply(nearest_replica(slot, copies), budget);
    --excess;
    if (swap.slot != Change::kNone && strain(target) > bearable) {
      restore(before, budget);
      excess += 1 + added_repeats(swap);
      apply(swap, budget);
    }
  }
  return -budget.left;
}

bool Arrangement::allows(const Change &change, Budget &budget) const {
  if (!apart_ || slots() == experts()) {
    return true;
  }
  budget.left -= gpu_slots_;
  return added_repeats(change) <= 0;
}

double Arrangement::strain(double target) const {
  return std::accumulate(gpu_loads_.begin(), gpu_loads_.end(), 0.0,
                         [&](double sum, double load) { return sum + strain_of(load, target); });
}

Change Arrangement::best_swap(double target, Budget &budget) const {
  Scan scan(*this, target, budget);
  scan.try_swaps();
  return scan.best();
}

Change Arrangement::best_change(double target, Budget &budget) const {
  Scan scan(*this, target, budget);
  scan.try_swaps();
  scan.try_replicas();
  return scan.best();
}

void Arrangement::apply(const Change &change, Budget &budget) {
  if (change.partner == Change::kNone) {
    experts_[change.slot] = change.expert;
    settle(change.slot / gpu_slots_);
    recount();
    budget.left -= int64_t{2} * slots();
    return;
  }
  std::swap(experts_[change.slot], experts_[change.partner]);
  for (const int slot : {change.slot, change.partner}) {
    settle(slot / gpu_slots_);
    weigh(slot / gpu_slots_);
  }
  budget.left -= int64_t{4} * gpu_slots_ + std::ssize(gpu_loads_);
}

void Arrangement::restore(const std::vector<int> &state, Budget &budget) {
  experts_ = state;
  recount();
  budget.left -= int64_t{2} * slots();
}

IdSpan Arrangement::experts_on(int gpu) const { return run_of(experts_, gpu, gpu_slots_); }

int Arrangement::added_repeats(const Change &change) const {
  const auto added = [&](int slot, int arrival) {
    const IdSpan held = experts_on(slot / gpu_slots_);
    const int leaver = experts_[slot];
    return (std::ranges::count(held, arrival) > 0 ? 1 : 0) -
           (arrival == leaver || std::ranges::count(held, leaver) > 1 ? 1 : 0);
  };
  if (change.partner == Change::kNone) {
    return added(change.slot, change.expert);
  }
  if (change.slot / gpu_slots_ == change.partner / gpu_slots_) {
    return 0;
  }
  return added(change.slot, experts_[change.partner]) +
         added(change.partner, experts_[change.slot]);
}

// With the slot whose share is nearest, such that both GPUs get an expert that they lack.
Change Arrangement::nearest_swap(int slot, std::span<const int> copies) const {
  Change best;
  double least = HUGE_VAL;
  for (int gpu = 0; gpu < std::ssize(gpu_loads_); ++gpu) {
    if (std::ranges::count(experts_on(gpu), experts_[slot]) > 0) {
      continue;
    }
    for (int other = gpu * gpu_slots_; other < (gpu + 1) * gpu_slots_; ++other) {
      const double shift = std::abs(shares_[slot] - shares_[other]);
      if (copies[experts_[other]] == 0 && shift < least) {
        least = shift;
        best = {.slot = slot, .partner = other};
      }
    }
  }
  return best;
}

// Of the experts that the GPU lacks, that which best makes up for the load that it sheds.
Change Arrangement::nearest_replica(int slot, std::span<const int> copies) const {
  const int giver = experts_[slot];
  const double shed =
      copies[giver] * shares_[slot] - (copies[giver] - 1) * load_[giver] / (counts_[giver] - 1);
  Change best;
  double least = HUGE_VAL;
  for (int taker = 0; taker < experts(); ++taker) {
    const double shift = std::abs(shed - load_[taker] / (counts_[taker] + 1));
    if (copies[taker] == 0 && shift < least) {
      least = shift;
      best = {.slot = slot, .expert = taker};
    }
  }
  return best;
}

void Arrangement::recount() {
  counts_.assign(load_.size(), 0);
  for (const int expert : experts_) {
    ++counts_[expert];
  }
  for (int gpu = 0; gpu < std::ssize(gpu_loads_); ++gpu) {
    weigh(gpu);
  }
}

void Arrangement::settle(int gpu) {
  if (!previous_.empty()) {
    keep_places(std::span(experts_).subspan(size_t{1} * gpu * gpu_slots_, gpu_slots_),
                run_of(previous_, gpu, gpu_slots_));
  }
}

// Always from scratch, so that no rounding builds up over a search.
void Arrangement::weigh(int gpu) {
  double sum = 0;
  for (int slot = gpu * gpu_slots_; slot < (gpu + 1) * gpu_slots_; ++slot) {
    shares_[slot] = load_[experts_[slot]] / counts_[experts_[slot]];
    sum += shares_[slot];
  }
  gpu_loads_[gpu] = sum;
}

} // namespace moekern::balance
