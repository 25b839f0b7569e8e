#include "kernels/host/processors.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <dirent.h>
#include <fstream>
#include <memory>

namespace moekern {
namespace {

namespace fs = std::filesystem;

// The call fails for a thread that has ended, and on a machine with more processors than a set
// holds.
bool add_processors_of(pid_t thread, cpu_set_t &processors) noexcept {
  cpu_set_t own;
  const bool found = sched_getaffinity(thread, sizeof own, &own) == 0;
  if (found) {
    CPU_OR(&processors, &processors, &own);
  }
  return found;
}

const cpu_set_t kAtLoading = own_processors();

// Version 2 of cgroups has both numbers in one file. No quota is "max", or in version 1 is -1.
long quota_of_group(const fs::path &group) {
  long quota = 0;
  long period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

} // namespace

cpu_set_t own_processors() noexcept {
  cpu_set_t processors{};
  if (!add_processors_of(0, processors)) {
    std::memset(&processors, -1, sizeof processors);
  }
  return processors;
}

cpu_set_t process_processors() {
  cpu_set_t processors = kAtLoading;
  add_processors_of(0, processors);
  const std::unique_ptr<DIR, int (*)(DIR *)> threads(opendir("/proc/self/task"), closedir);
  while (const dirent *thread = threads ? readdir(threads.get()) : nullptr) {
    add_processors_of(static_cast<pid_t>(std::strtol(thread->d_name, nullptr, 10)), processors);
  }
  return processors;
}

// A line is "id:controllers:path", and version 2's names no controller. Every group up to the root
// may have a quota. In a container the root is the container's own group, whatever the path says.
int processor_quota(const fs::path &root) {
  long least = INT_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (controllers.empty() || ("," + controllers + ",").find(",cpu,") != std::string::npos) {
      fs::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
      least = std::min(least, quota_of_group(group));
      for (const fs::path &part : fs::path(path).relative_path()) {
        least = std::min(least, quota_of_group(group /= part));
      }
    }
  }
  return static_cast<int>(least);
}

std::string processor_name() {
  const std::string label = "model name\t: ";
  std::ifstream description("/proc/cpuinfo");
  for (std::string line; std::getline(description, line);) {
    if (line.starts_with(label)) {
      return line.substr(label.size());
    }
  }
  return "CPU";
}

} // namespace moekern
