// EPLB's steps, in fp32. The searches start from them too.
#pragma once

#include "src/balance/balance.h"

#include <climits>

namespace moekern::balance {

struct Bin {
  float load = 0;
  int room = 0;
};

// Puts the heaviest item first into the lightest bin with room, until all are full. Gives the
// items' indices bin by bin, in their order of arrival.
std::vector<int> pack(std::span<const float> weights, std::vector<Bin> bins);

// Adds `extra` to `counts`, each time to the expert whose replicas carry most, of those with fewer
// than `most`. Gives those experts in turn, as indices into `experts`.
std::vector<int> replicate(const Problem &problem, IdSpan experts, std::span<int> counts, int extra,
                           int most = INT_MAX);

// The slots of a node that holds `experts`, each at most `most` times.
Placement place_node(const Problem &problem, IdSpan experts, int most = INT_MAX);

Ids experts_of(const Problem &problem, IdSpan groups);

} // namespace moekern::balance
