// What this process may use of the machine's processors.
#pragma once

#include <climits>
#include <filesystem>
#include <sched.h>
#include <string>

namespace moekern {

// Those of the calling thread.
cpu_set_t own_processors() noexcept;

// Those that it had when it loaded this library, and those that any of its threads has now. The
// mask of one thread says little: servers and OpenMP pin theirs to one processor each.
cpu_set_t process_processors();

// How many processors its cgroups' quotas keep busy, rounded up; INT_MAX if there is none. Tests
// give another `root` for /proc and /sys.
int processor_quota(const std::filesystem::path &root = "/");

// For people to read.
std::string processor_name();

} // namespace moekern
