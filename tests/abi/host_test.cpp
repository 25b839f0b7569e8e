// The parts of kernels/host/, and the rule for peers, that no call shows on one ordinary machine.
#include "kernels/cuda/exchange/reach.h"
#include "kernels/host/lease.h"
#include "kernels/host/nodes.h"
#include "kernels/host/pages.h"
#include "kernels/host/processors.h"

#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <fstream>
#include <map>
#include <optional>
#include <sys/wait.h>
#include <vector>

namespace moekern {
namespace {

namespace fs = std::filesystem;

using Files = std::map<std::string, std::string>;

// What `read(root)` gives, for a root that holds only these.
template <class Read> auto with_root(const Files &files, const Read &read) {
  const fs::path root = fs::temp_directory_path() / ("moekern-root-" + std::to_string(getpid()));
  for (const auto &[name, contents] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << contents;
  }
  auto answer = read(root);
  fs::remove_all(root);
  return answer;
}

int quota_with(const Files &files) { return with_root(files, processor_quota); }

struct Processor {
  int node;
  const char *siblings;
};

// Each seat as "processor@node".
std::string seats_on(const std::vector<Processor> &machine, const std::vector<int> &allowed,
                     int first) {
  Files files;
  for (size_t index = 0; index < machine.size(); ++index) {
    const std::string folder = "sys/devices/system/cpu/cpu" + std::to_string(index);
    files[folder + "/node" + std::to_string(machine[index].node)] = "";
    files[folder + "/topology/thread_siblings_list"] = machine[index].siblings;
  }
  cpu_set_t processors{};
  for (const int processor : allowed) {
    CPU_SET(processor, &processors);
  }
  std::string text;
  for (const Seat &seat :
       with_root(files, [&](const fs::path &root) { return seats_of(processors, first, root); })) {
    text += text.empty() ? "" : " ";
    text += std::to_string(seat.processor) + "@" + std::to_string(seat.node);
  }
  return text;
}

TEST_CASE("reserved addresses are told from the host's memory and from wild ones") {
  constexpr size_t kBytes = size_t{1} << 20;
  void *range = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const char *inside = static_cast<char *>(range) + kBytes / 2 + 3;
  CHECK(is_reserved_address(inside));
  mprotect(range, kBytes, PROT_READ);
  CHECK(!is_reserved_address(inside));
  munmap(range, kBytes);
  CHECK(!is_reserved_address(inside));
  CHECK(!is_reserved_address(nullptr));
}

TEST_CASE("the tightest quota of a process's cgroups counts, rounded up") {
  CHECK(quota_with({}) == INT_MAX);
  CHECK(quota_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}) ==
        INT_MAX);
  CHECK(quota_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "5000 100000\n"}}) ==
        1);
  CHECK(quota_with({{"proc/self/cgroup", "0::/pods/a:b/c\n"},
                    {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                    {"sys/fs/cgroup/pods/a:b/cpu.max", "250000 100000\n"},
                    {"sys/fs/cgroup/pods/a:b/c/cpu.max", "max 100000\n"},
                    {"sys/fs/cgroup/other/cpu.max", "100000 100000\n"}}) == 3);
  // Version 1, in a container that sees its own group as the root.
  CHECK(quota_with({{"proc/self/cgroup", "5:cpuset:/low\n4:cpu,cpuacct:/docker/abc\n0::/\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n"},
                    {"sys/fs/cgroup/cpu/low/cpu.max", "100000 100000\n"}}) == 4);
  CHECK(quota_with({{"proc/self/cgroup", "4:cpu:/\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}) == INT_MAX);
}

TEST_CASE("pinned threads take cores before hyperthreads, and the nodes in turn") {
  const std::vector<Processor> apart{{0, "0,4"}, {0, "1,5"}, {12, "2,6"}, {12, "3,7"},
                                     {0, "0,4"}, {0, "1,5"}, {12, "2,6"}, {12, "3,7"}};
  const std::vector<Processor> adjacent{{0, "0-1"}, {0, "0-1"}, {0, "2-3"}, {0, "2-3"},
                                        {1, "4-5"}, {1, "4-5"}, {1, "6-7"}, {1, "6-7"}};
  const std::vector all{0, 1, 2, 3, 4, 5, 6, 7};
  CHECK(seats_on(apart, all, 0) == "0@0 2@12 1@0 3@12 4@0 6@12 5@0 7@12");
  CHECK(seats_on(adjacent, all, 0) == "0@0 4@1 2@0 6@1 1@0 5@1 3@0 7@1");
  CHECK(seats_on(adjacent, all, 5) == "5@1 0@0 6@1 2@0 7@1 1@0 4@1 3@0");
  CHECK(seats_on(adjacent, {0, 1, 3, 7}, 0) == "0@0 7@1 3@0 1@0");
  CHECK(seats_on({}, {2, 3, 9}, 0) == "2@-1 3@-1 9@-1");
}

TEST_CASE("a page has a node only once it is in memory") {
  constexpr size_t kBytes = 4096;
  auto *page = static_cast<char *>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  CHECK(node_of_address(page + 5) == kUnknownNode);
  *page = 1;
  const int node = node_of_address(page + 5);
  munmap(page, kBytes);
  if (syscall(SYS_move_pages, 0, 0UL, nullptr, nullptr, nullptr, 0) != 0) {
    SKIP("this process may not call move_pages");
  }
  CHECK(fs::exists("/sys/devices/system/node/node" + std::to_string(node)));
  CHECK(fs::exists("/sys/devices/system/node/node" + std::to_string(own_node())));
}

TEST_CASE("a lease is taken until its last user lets go, and only while on offer") {
  const int64_t key = Lease::kMostKey - getpid();
  const Lease owner(key);
  CHECK(!Lease(key).take());
  REQUIRE(owner.offer());
  CHECK(!Lease(key - 1).take());
  CHECK(!owner.is_taken());
  std::optional<Lease> first(key);
  std::optional<Lease> second(key);
  CHECK((first->take() && second->take()));
  owner.withdraw();
  CHECK(!Lease(key).take());
  first.reset();
  CHECK(owner.is_taken());
  second.reset();
  CHECK(!owner.is_taken());
}

TEST_CASE("a killed process holds no lease") {
  const int64_t key = getpid();
  const Lease owner(key);
  REQUIRE(owner.offer());
  const pid_t child = fork();
  if (child == 0) {
    const Lease user(key);
    std::raise(user.take() ? SIGSTOP : SIGKILL);
  }
  waitpid(child, nullptr, WUNTRACED);
  CHECK(owner.is_taken());
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  CHECK(!owner.is_taken());
}

TEST_CASE("peer memory reaches only GPUs with native atomics both ways") {
  const std::array<cuda::GpuId, 4> gpus{{{'a'}, {'b'}, {'c'}, {'d'}}};
  // GPUs 0 and 1 have a bridge. From 0 to 2 there are atomics one way.
  const auto has_atomics = [](int from, int to) {
    return from + to == 1 || (from == 0 && to == 2);
  };
  const auto obstacle = [&](char gpu) -> std::string {
    try {
      cuda::check_reach(5, {gpu}, 0, gpus, has_atomics);
      return "";
    } catch (const Failure &failure) {
      CHECK(failure.status() == MOEKERN_STATUS_UNAVAILABLE);
      CHECK(std::string(failure.what()).ends_with("use MOEKERN_TRANSPORT_NCCL"));
      return failure.what();
    }
  };
  CHECK(obstacle('a').empty());
  CHECK(obstacle('b').empty());
  CHECK(obstacle('c').starts_with("rank 5 is on GPU 2, whose link with GPU 0 has no native"));
  CHECK(obstacle('d').starts_with("rank 5 is on GPU 3"));
  CHECK(obstacle('x').starts_with("rank 5 is on a GPU that this process does not see"));
}

} // namespace
} // namespace moekern
