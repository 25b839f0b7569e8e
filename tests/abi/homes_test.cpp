// The order in which the CPU's GEMM takes its experts, on simulated NUMA nodes or real ones.
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <linux/mempolicy.h>
#include <map>
#include <mutex>
#include <numeric>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <vector>

namespace moekern::cpu {
namespace {

constexpr int kExperts = 7;
constexpr int kOutputs = 2 * kTaskColumns;
constexpr int kInputs = 64;
constexpr int kExpertSize = kOutputs * kInputs;
constexpr std::array<int, kExperts> kNodeOfExpert{3, 8, kUnknownNode, 3, 8, 5, 8};

// What the injected functions read and write.
struct Simulation {
  std::vector<float> weights = std::vector<float>(size_t{kExperts} * kExpertSize);
  int node_of_threads = 0;
  int lookups = 0;
  std::mutex mutex;
  std::vector<int> order;                   // of the experts, with no repeats in a row
  std::map<std::pair<int, int>, int> times; // by route and first column
};

Simulation *simulation = nullptr;

void record(const GemmCall & /*call*/, const Task &task, float * /*sums*/) {
  const std::lock_guard lock(simulation->mutex);
  if (simulation->order.empty() || simulation->order.back() != task.expert) {
    simulation->order.push_back(task.expert);
  }
  for (int row = 0; row < task.rows; ++row) {
    ++simulation->times[{task.routes[row], task.first_column}];
  }
}

struct Outcome {
  std::vector<int> order;
  int lookups;
};

// Expert 0 has several groups of routes, and expert 6 has none. Each task must run once.
Outcome run_on(const std::vector<int> &nodes, int node_of_threads, int threads = 1) {
  Simulation state;
  simulation = &state;
  state.node_of_threads = node_of_threads;
  Kernels kernels = kPortableKernels;
  kernels.finish = record;
  const Machine machine{kernels,
                        Pool(threads),
                        {.nodes = nodes,
                         .find_thread = [] { return simulation->node_of_threads; },
                         .find_address =
                             [](const void *data) {
                               ++simulation->lookups;
                               const auto *weight = static_cast<const float *>(data);
                               return kNodeOfExpert.at((weight - simulation->weights.data()) /
                                                       kExpertSize);
                             }}};

  std::vector<int32_t> experts(size_t{2} * kTaskRows, 0);
  experts.insert(experts.end(), {1, 1, 2, 3, 4, 4, 5});
  auto count = static_cast<int32_t>(experts.size());
  std::vector<int32_t> routes(count);
  std::iota(routes.begin(), routes.end(), 0);
  std::vector<float> input(routes.size() * kInputs);
  GemmCall call;
  call.matrix = {state.weights.data(), DType::f32, kExperts, kOutputs, kInputs,
                 kExpertSize,          kInputs};
  call.alignment = {routes.data(), experts.data(), &count, count, count, 1};
  call.input = {input.data(), DType::f32, count, kInputs, kInputs};
  call.output = {nullptr, DType::f32, count, kOutputs, kOutputs};

  Scratch measure;
  reserve_gemm_memory(machine, call, measure);
  std::vector<std::byte> memory(measure.bytes_needed(), std::byte{1});
  gemm(machine, call, Scratch(memory.data()));
  simulation = nullptr;
  CHECK(state.times.size() == 2 * routes.size());
  CHECK(std::ranges::all_of(state.times, [](const auto &entry) { return entry.second == 1; }));
  return {state.order, state.lookups};
}

TEST_CASE("a thread takes the experts of its own node first, and then the others") {
  // Experts 2 and 5 lie on neither node, and are dealt out by their numbers.
  CHECK(run_on({3, 8}, 3).order == std::vector{0, 2, 3, 1, 4, 5});
  CHECK(run_on({3, 8}, 8).order == std::vector{1, 4, 5, 0, 2, 3});
  CHECK(run_on({3, 8, 5}, 5).order == std::vector{2, 5, 0, 3, 1, 4});
  CHECK(run_on({3, 8}, kUnknownNode).order == std::vector{0, 2, 3, 1, 4, 5});
}

TEST_CASE("each expert that has routes is looked up once, on any number of threads and nodes") {
  std::vector<int> many(Homes::kMost + 4);
  std::iota(many.rbegin(), many.rend(), 0);
  CHECK(run_on({3, 8}, 8, 4).lookups == 6);
  CHECK(run_on(many, 3, 4).lookups == 6);
}

TEST_CASE("on one node nothing is looked up") {
  for (const std::vector<int> &nodes : {std::vector<int>{}, std::vector{8}}) {
    const Outcome outcome = run_on(nodes, 8);
    CHECK(outcome.order == std::vector{0, 1, 2, 3, 4, 5});
    CHECK(outcome.lookups == 0);
  }
}

TEST_CASE("on real nodes, experts have the home that their memory is bound to") {
  const Machine machine{kPortableKernels, Pool(0, true)};
  const std::vector<int> &nodes = machine.homes.nodes;
  if (nodes.size() < 2) {
    SKIP("this process has one NUMA node");
  }
  constexpr size_t kBytes = kExpertSize * sizeof(float);
  auto *memory = static_cast<char *>(
      mmap(nullptr, kExperts * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const Matrix matrix{memory, DType::f32, kExperts, kOutputs, kInputs, kExpertSize, kInputs};
  for (int expert = 0; expert < kExperts; ++expert) {
    const int home = (expert + 1) % 2; // not the one that it would be dealt
    char *own = memory + expert * kBytes;
    const uint64_t mask = uint64_t{1} << nodes[home];
    if (syscall(SYS_mbind, own, kBytes, MPOL_BIND, &mask, 64, 0) != 0) {
      SKIP("this process may not bind memory");
    }
    std::fill_n(own, kBytes, 1);
    CHECK(machine.homes.of_expert(matrix, expert) == home);
  }
  munmap(memory, kExperts * kBytes);

  std::atomic<int> busy = 0;
  std::atomic<unsigned> homes = 0;
  machine.pool.run(machine.pool.threads(), [&](int /*slot*/) {
    homes |= 1U << machine.homes.of_this_thread();
    for (++busy; busy < machine.pool.threads();) { // until every worker has joined
      sched_yield();
    }
  });
  CHECK(std::popcount(homes.load()) == machine.homes.count());
}

} // namespace
} // namespace moekern::cpu
