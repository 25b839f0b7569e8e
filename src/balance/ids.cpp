#include "src/balance/ids.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace moekern::balance {
namespace {

struct Tally {
  int key;
  int count;
};

std::vector<Tally> tally(IdSpan ids) {
  Ids sorted(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  std::vector<Tally> tallies;
  for (const int id : sorted) {
    if (tallies.empty() || tallies.back().key != id) {
      tallies.push_back({id, 0});
    }
    ++tallies.back().count;
  }
  return tallies;
}

// The parts of a list, each of which takes a number of runs.
class Targets {
public:
  Targets(IdSpan ids, int count, int room) : room_(count, room), shared_(count) {
    for (int target = 0; target < count; ++target) {
      for (const auto [id, copies] : tally(run_of(ids, target, ids.size() / count))) {
        holders_.emplace_back(id, Tally{target, copies});
      }
    }
    std::ranges::stable_sort(holders_, {}, &Holder::first);
  }

  // The target with room that shares most ids with `run`, and how many.
  Tally nearest(IdSpan run) {
    Tally best{first_open_, 0};
    Ids touched;
    for (const auto [id, copies] : tally(run)) {
      auto holder = std::ranges::lower_bound(holders_, id, {}, &Holder::first);
      for (; holder != holders_.end() && holder->first == id; ++holder) {
        const auto [target, held] = holder->second;
        if (room_[target] > 0) {
          touched.push_back(target);
          shared_[target] += std::min(copies, held);
          best = shared_[target] > best.count ? Tally{target, shared_[target]} : best;
        }
      }
    }
    for (const int target : touched) {
      shared_[target] = 0;
    }
    return best;
  }

  // Gives the room that is left.
  int take(int target) {
    const int left = --room_[target];
    while (first_open_ < std::ssize(room_) && room_[first_open_] == 0) {
      ++first_open_;
    }
    return left;
  }

private:
  using Holder = std::pair<int, Tally>; // an id, and its copies in one target
  std::vector<Holder> holders_;
  std::vector<int> room_, shared_;
  int first_open_ = 0;
};

} // namespace

Ids first_ids(int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

Ids distinct(IdSpan ids) {
  Ids sorted(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  return sorted;
}

Placement in_slot_order(Ids experts) {
  std::vector<int> seen(std::ranges::max(experts) + 1), ranks(experts.size());
  std::ranges::transform(experts, ranks.begin(), [&](int expert) { return seen[expert]++; });
  return {std::move(experts), std::move(ranks)};
}

int count_changes(IdSpan now, IdSpan before) {
  return std::inner_product(now.begin(), now.end(), before.begin(), 0, std::plus<>(),
                            std::not_equal_to<>());
}

int count_repeats(IdSpan ids, int run_length, int kinds) {
  int repeats = 0;
  for (size_t run = 0; run < ids.size() / run_length; ++run) {
    repeats += std::min(run_length, kinds) - std::ssize(distinct(run_of(ids, run, run_length)));
  }
  return repeats;
}

void keep_places(std::span<int> now, IdSpan before) {
  Ids loose, open;
  for (int place = 0; place < std::ssize(now); ++place) {
    if (now[place] != before[place]) {
      loose.push_back(now[place]);
      open.push_back(place);
    }
  }
  std::ranges::sort(loose);
  std::erase_if(open, [&](int place) {
    const auto found = std::ranges::lower_bound(loose, before[place]);
    if (found == loose.end() || *found != before[place]) {
      return false;
    }
    now[place] = *found;
    loose.erase(found);
    return true;
  });
  for (size_t at = 0; at < open.size(); ++at) {
    now[open[at]] = loose[at];
  }
}

Ids match_runs(IdSpan now, int run_length, IdSpan before, int targets) {
  const int runs = static_cast<int>(now.size()) / run_length;
  const int room = runs / targets;
  Targets open(before, targets, room);
  // A run's best match only worsens as targets fill, so it is worked out anew when its turn comes.
  std::priority_queue<std::pair<int, int>> waiting;
  for (int run = 0; run < runs; ++run) {
    waiting.emplace(run_length, run);
  }
  Ids matched(now.size());
  while (!waiting.empty()) {
    const auto [hoped, index] = waiting.top();
    waiting.pop();
    const IdSpan run = run_of(now, index, run_length);
    const auto [target, shared] = open.nearest(run);
    if (shared < hoped) {
      waiting.emplace(shared, index);
    } else {
      const ptrdiff_t place = target * room + open.take(target);
      std::ranges::copy(run, matched.begin() + place * run_length);
    }
  }
  return matched;
}

} // namespace moekern::balance
