// The header's routing rules in fp64, and what a call's results must satisfy.
#pragma once

#include "routing_recipe.h"
#include "verdict.h"

namespace test {

// Steps 1 to 6, but for the counters.
Verdict obeys_route(const Router &router, const Table &logits, const Table &ids,
                    const Table &weights, const TokenRouting &tokens = {});

// These follow exactly from `winners`: the ids of the same call without replica tables.
namespace oracle {

Table replica_ids(const Router &router, const Table &winners);
Table counted_load(Table load, const Table &winners);
Table masked_scores(const Table &winners, const Table &weights, size_t experts);

} // namespace oracle
} // namespace test
