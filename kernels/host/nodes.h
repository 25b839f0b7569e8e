// The machine's NUMA nodes: which processors and memory each has. Nodes have Linux's numbers.
#pragma once

#include <filesystem>
#include <sched.h>
#include <vector>

namespace moekern {

constexpr int kUnknownNode = -1;

// A place for a pinned thread.
struct Seat {
  int processor = 0;
  int node = kUnknownNode;
};

// All of `processors`, in the order to fill them: every core before any has a second thread, and
// the nodes in turn. `first` leads, if it is among them. Tests give another `root` for /sys.
std::vector<Seat> seats_of(const cpu_set_t &processors, int first,
                           const std::filesystem::path &root = "/");

// Where the calling thread runs now.
int own_node() noexcept;

// Unknown if the page is not in memory, or if the process may not ask.
int node_of_address(const void *data) noexcept;

} // namespace moekern
