// Calls of the load balancer, what any placement must satisfy, and a plain EPLB to compare with.
#pragma once

#include "moekern.h"
#include "verdict.h"

#include <cstdint>
#include <vector>

namespace test::balancing {

using Load = std::vector<float>;
using Ids = std::vector<int64_t>;

struct Layout {
  size_t experts, slots, groups, nodes, gpus;

  bool hierarchical() const { return groups % nodes == 0; }
  size_t width() const { return slots - experts + 1; }
};

struct Tables {
  Ids slot_experts, replica_slots, replica_counts;

  bool operator==(const Tables &) const = default;
};

constexpr int64_t kUnwritten = -77;

Tables unwritten_tables(const Layout &layout, size_t layers = 1);

// Dense tensors. They leave the layers out if `load` has only one.
moekern_rebalance_args arguments(const Layout &layout, Load &load, Tables &tables);

// One layer, which must not be refused.
Tables rebalance(const Layout &layout, Load load, int policy, Ids previous = {}, float slack = 0);

Tables plain_eplb(const Layout &layout, const Load &load);

double hottest_gpu(const Layout &layout, const Load &load, const Ids &slot_experts);

// Every expert has a slot, the tables agree, and where they must, groups are whole and spread
// evenly.
Verdict is_valid(const Layout &layout, const Tables &tables);

// Slots that the GPUs could not fill with what they held before.
size_t arrivals(const Layout &layout, const Ids &before, const Ids &after);

} // namespace test::balancing
