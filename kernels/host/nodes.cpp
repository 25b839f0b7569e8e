#include "kernels/host/nodes.h"

#include <array>
#include <cstdlib>
#include <dirent.h>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

namespace moekern {
namespace {

namespace fs = std::filesystem;

// A processor's folder has a link named after its node.
int node_in(const fs::path &folder) {
  const std::unique_ptr<DIR, int (*)(DIR *)> entries(opendir(folder.c_str()), closedir);
  while (const dirent *entry = entries ? readdir(entries.get()) : nullptr) {
    if (std::string_view(entry->d_name).starts_with("node")) {
      return static_cast<int>(std::strtol(entry->d_name + 4, nullptr, 10));
    }
  }
  return kUnknownNode;
}

// A core goes by the first of its processors, whose list reads like "3,67" or "6-7".
int core_in(const fs::path &folder, int processor) {
  int first = 0;
  return std::ifstream(folder / "topology/thread_siblings_list") >> first ? first : processor;
}

} // namespace

std::vector<Seat> seats_of(const cpu_set_t &processors, int first, const fs::path &root) {
  std::map<int, int> seats_of_core;
  std::map<std::pair<int, int>, int> seats_of_node; // by node, and by place within the core
  std::map<int, int> turn_of_node;
  std::map<std::array<int, 3>, Seat> ordered; // by place within the core and the node, and by turn
  for (int step = 0; step < CPU_SETSIZE; ++step) {
    if (const int processor = (first + step) % CPU_SETSIZE; CPU_ISSET(processor, &processors)) {
      const fs::path folder = root / ("sys/devices/system/cpu/cpu" + std::to_string(processor));
      const int node = node_in(folder);
      const int in_core = seats_of_core[core_in(folder, processor)]++;
      const int turn = turn_of_node.try_emplace(node, step).first->second;
      ordered[{in_core, seats_of_node[{node, in_core}]++, turn}] = {processor, node};
    }
  }
  std::vector<Seat> seats;
  seats.reserve(ordered.size());
  for (const auto &entry : ordered) {
    seats.push_back(entry.second);
  }
  return seats;
}

int own_node() noexcept {
  unsigned node = 0;
  return syscall(SYS_getcpu, nullptr, &node, nullptr) == 0 ? static_cast<int>(node) : kUnknownNode;
}

// Given no nodes to move to, this call only reports. Unlike get_mempolicy, it reads no page in.
int node_of_address(const void *data) noexcept {
  int node = kUnknownNode;
  return syscall(SYS_move_pages, 0, 1UL, &data, nullptr, &node, 0) == 0 && node >= 0 ? node
                                                                                     : kUnknownNode;
}

} // namespace moekern
