// Local searches over an arrangement. Each spends at most about `effort`, and is repeatable.
#pragma once

#include "src/balance/arrangement.h"

namespace moekern::balance {

// What refining one layer may spend, and keeping it near its previous placement again.
int64_t effort_for(const Problem &problem);

// Lowers the hottest GPU towards `goal`, and never raises it. Gives the effort spent.
int64_t cool(Arrangement &node, double goal, int64_t effort);

// Undoes moves, for as long as the hottest GPU can be kept within `limit`, where it starts.
void undo_moves(Arrangement &node, double limit, int64_t effort);

// Likewise takes out as many repeats as it can, and allows no new ones.
void shed_repeats(Arrangement &node, double limit, int64_t effort);

// No placement of `experts` on one node has a cooler hottest GPU.
double node_floor(const Problem &problem, IdSpan experts);

std::vector<double> group_loads(const Problem &problem);

// The groups on each node, for a placement that keeps them whole.
Ids groups_by_node(const Problem &problem, IdSpan experts);

} // namespace moekern::balance
