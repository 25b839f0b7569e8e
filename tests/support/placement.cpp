#include "placement.h"

#include "device.h"

#include <algorithm>
#include <set>

namespace test::balancing {
namespace {

moekern_tensor dense(void *data, int dtype, size_t layers, std::vector<size_t> shape) {
  if (layers != 1) {
    shape.insert(shape.begin(), layers);
  }
  moekern_tensor tensor{data, dtype, static_cast<int>(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

size_t first_largest(const Load &values) {
  return std::max_element(values.begin(), values.end()) - values.begin();
}

// Each item's place: its bin's first, plus its order of arrival there.
std::vector<size_t> plain_pack(Load weights, size_t bins) {
  const size_t room = weights.size() / bins;
  std::vector<size_t> places(weights.size()), filled(bins);
  Load sums(bins);
  for (size_t turn = 0; turn < weights.size(); ++turn) {
    const size_t item = room == 1 ? turn : first_largest(weights);
    size_t chosen = bins;
    for (size_t bin = 0; bin < bins; ++bin) {
      if (filled[bin] < room && (chosen == bins || sums[bin] < sums[chosen])) {
        chosen = bin;
      }
    }
    places[item] = chosen * room + filled[chosen]++;
    sums[chosen] += weights[item];
    weights[item] = -1;
  }
  return places;
}

} // namespace

Tables unwritten_tables(const Layout &layout, size_t layers) {
  return {Ids(layers * layout.slots, kUnwritten),
          Ids(layers * layout.experts * layout.width(), kUnwritten),
          Ids(layers * layout.experts, kUnwritten)};
}

moekern_rebalance_args arguments(const Layout &layout, Load &load, Tables &tables) {
  const size_t layers = load.size() / layout.experts;
  auto args = sized<moekern_rebalance_args>();
  args.load = dense(load.data(), MOEKERN_DTYPE_F32, layers, {layout.experts});
  args.groups = layout.groups;
  args.nodes = layout.nodes;
  args.gpus = layout.gpus;
  args.slot_experts = dense(tables.slot_experts.data(), MOEKERN_DTYPE_I64, layers, {layout.slots});
  args.replica_slots = dense(tables.replica_slots.data(), MOEKERN_DTYPE_I64, layers,
                             {layout.experts, layout.width()});
  args.replica_counts =
      dense(tables.replica_counts.data(), MOEKERN_DTYPE_I64, layers, {layout.experts});
  return args;
}

Tables rebalance(const Layout &layout, Load load, int policy, Ids previous, float slack) {
  Tables tables = unwritten_tables(layout);
  moekern_rebalance_args args = arguments(layout, load, tables);
  args.policy = policy;
  args.slack = slack;
  if (!previous.empty()) {
    args.previous = dense(previous.data(), MOEKERN_DTYPE_I64, 1, {layout.slots});
  }
  call(moekern_rebalance, &args);
  return tables;
}

Tables plain_eplb(const Layout &layout, const Load &load) {
  const size_t groups = layout.hierarchical() ? layout.groups : 1;
  const size_t nodes = layout.hierarchical() ? layout.nodes : 1;
  const size_t members = layout.experts / groups;
  Load group_loads(groups);
  for (size_t expert = 0; expert < layout.experts; ++expert) {
    group_loads[expert / members] += load[expert];
  }
  const std::vector<size_t> group_places = plain_pack(group_loads, nodes);
  std::vector<size_t> listed(layout.experts);
  for (size_t expert = 0; expert < layout.experts; ++expert) {
    listed[group_places[expert / members] * members + expert % members] = expert;
  }

  Tables tables{Ids(layout.slots), Ids(layout.experts * layout.width(), -1),
                Ids(layout.experts, 1)};
  const auto shares = [&](const std::vector<size_t> &experts) {
    Load values(experts.size());
    for (size_t at = 0; at < experts.size(); ++at) {
      values[at] = load[experts[at]] / static_cast<float>(tables.replica_counts[experts[at]]);
    }
    return values;
  };
  const size_t node_experts = layout.experts / nodes, node_slots = layout.slots / nodes;
  for (size_t node = 0; node < nodes; ++node) {
    const size_t *first = &listed[node * node_experts];
    std::vector<size_t> replicas(first, first + node_experts), ranks(node_experts, 0);
    while (replicas.size() < node_slots) {
      const size_t busiest = replicas[first_largest(shares(replicas))];
      replicas.push_back(busiest);
      ranks.push_back(tables.replica_counts[busiest]++);
    }
    const std::vector<size_t> places = plain_pack(shares(replicas), layout.gpus / nodes);
    for (size_t at = 0; at < node_slots; ++at) {
      const size_t slot = node * node_slots + places[at];
      tables.slot_experts[slot] = static_cast<int64_t>(replicas[at]);
      tables.replica_slots[replicas[at] * layout.width() + ranks[at]] = static_cast<int64_t>(slot);
    }
  }
  return tables;
}

double hottest_gpu(const Layout &layout, const Load &load, const Ids &slot_experts) {
  std::vector<double> counts(layout.experts), gpus(layout.gpus);
  for (const int64_t expert : slot_experts) {
    ++counts[expert];
  }
  for (size_t slot = 0; slot < layout.slots; ++slot) {
    gpus[slot * layout.gpus / layout.slots] +=
        load[slot_experts[slot]] / counts[slot_experts[slot]];
  }
  return *std::max_element(gpus.begin(), gpus.end());
}

Verdict is_valid(const Layout &layout, const Tables &tables) {
  std::set<size_t> listed;
  std::vector<std::set<size_t>> node_groups(layout.nodes);
  for (size_t expert = 0; expert < layout.experts; ++expert) {
    const size_t count = tables.replica_counts[expert];
    if (count < 1 || count > layout.width()) {
      return {text("expert ", expert, " has ", count, " replicas")};
    }
    const int64_t *row = &tables.replica_slots[expert * layout.width()];
    if (std::any_of(row + count, row + layout.width(), [](int64_t cell) { return cell != -1; })) {
      return {text("the slots of expert ", expert, " are not padded with -1")};
    }
    for (size_t rank = 0; rank < count; ++rank) {
      const size_t slot = row[rank];
      if (slot >= layout.slots || tables.slot_experts[slot] != static_cast<int64_t>(expert)) {
        return {text("expert ", expert, " lists slot ", row[rank], ", which does not hold it")};
      }
      if (!listed.insert(slot).second) {
        return {text("slot ", slot, " is listed twice")};
      }
      node_groups[slot * layout.nodes / layout.slots].insert(expert * layout.groups /
                                                             layout.experts);
    }
  }
  if (listed.size() != layout.slots) {
    return {text("only ", listed.size(), " slots are listed")};
  }
  for (const std::set<size_t> &groups : node_groups) {
    if (layout.hierarchical() && groups.size() != layout.groups / layout.nodes) {
      return {text("a node has experts of ", groups.size(), " groups")};
    }
  }
  return {};
}

size_t arrivals(const Layout &layout, const Ids &before, const Ids &after) {
  const auto on_gpu = [&](size_t slot, int64_t expert) {
    return std::pair(slot * layout.gpus / layout.slots, expert);
  };
  std::multiset<std::pair<size_t, int64_t>> left;
  for (size_t slot = 0; slot < layout.slots; ++slot) {
    left.insert(on_gpu(slot, before[slot]));
  }
  for (size_t slot = 0; slot < layout.slots; ++slot) {
    left.extract(on_gpu(slot, after[slot]));
  }
  return left.size();
}

} // namespace test::balancing
