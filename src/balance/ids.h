// Lists of experts or groups in equal runs, and how two such lists differ.
#pragma once

#include "src/balance/balance.h"

namespace moekern::balance {

inline IdSpan run_of(IdSpan ids, size_t index, size_t length) {
  return ids.subspan(index * length, length);
}

inline void append(Ids &ids, IdSpan more) { ids.insert(ids.end(), more.begin(), more.end()); }

// 0 to count - 1.
Ids first_ids(int count);

// Ascending.
Ids distinct(IdSpan ids);

// Numbers each expert's replicas from its lowest slot up.
Placement in_slot_order(Ids experts);

int count_changes(IdSpan now, IdSpan before);

// The further copies of ids in each run, but for those that it must have with only `kinds` ids.
int count_repeats(IdSpan ids, int run_length, int kinds);

// Reorders `now` so that what it shares with `before` is in the same place.
void keep_places(std::span<int> now, IdSpan before);

// Reorders the runs of `now`, so that each lies over a run of `before` that holds much the same,
// best matches first. Both have `targets` parts, and a part of `now` may be several runs.
Ids match_runs(IdSpan now, int run_length, IdSpan before, int targets);

} // namespace moekern::balance
