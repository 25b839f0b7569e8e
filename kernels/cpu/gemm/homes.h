// Which NUMA node's threads take each expert's tasks first.
#pragma once

#include "kernels/calls.h"
#include "kernels/formats/packing.h"
#include "kernels/formats/table.h"
#include "kernels/host/nodes.h"

#include <algorithm>
#include <vector>

namespace moekern::cpu {

// A home is one of the nodes that a pool is pinned to, counted from 0. Nodes past kMost share.
struct Homes {
  static constexpr int kMost = 16;

  int count() const { return std::clamp(static_cast<int>(nodes.size()), 1, kMost); }

  int of_this_thread() const { return count() == 1 ? 0 : of_node(find_thread(), 0); }

  // By the page in the middle of its weights. Experts that lie on no home are dealt out evenly.
  int of_expert(const Matrix &matrix, int expert) const {
    const int middle =
        matrix.rows / 2 / (is_packed(matrix.format.layout) ? packing::kPanelRows : 1);
    const int64_t offset = expert * matrix.expert_stride + middle * matrix.row_stride;
    return of_node(
        find_address(static_cast<const std::byte *>(matrix.data) + offset * size_of(matrix.dtype)),
        expert);
  }

  int of_node(int node, int otherwise) const {
    const auto found = std::ranges::find(nodes, node);
    return (found != nodes.end() ? static_cast<int>(found - nodes.begin()) : otherwise) % count();
  }

  std::vector<int> nodes; // empty if the pool is not pinned
  // Tests replace these.
  int (*find_thread)() = own_node;
  int (*find_address)(const void *data) = node_of_address;
};

} // namespace moekern::cpu
