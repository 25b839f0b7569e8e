// The parts of kernels/host/, and the rule for peers, that no call shows on one ordinary machine.
#include "kernels/cuda/exchange/reach.h"
#include "kernels/host/lease.h"
#include "kernels/host/pages.h"
#include "kernels/host/processors.h"

#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <fstream>
#include <map>
#include <optional>
#include <sys/wait.h>

namespace moekern {
namespace {

namespace fs = std::filesystem;

int quota_with(const std::map<std::string, std::string> &files) {
  const fs::path root = fs::temp_directory_path() / ("moekern-cgroup-" + std::to_string(getpid()));
  for (const auto &[name, contents] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << contents;
  }
  const int quota = processor_quota(root);
  fs::remove_all(root);
  return quota;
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
