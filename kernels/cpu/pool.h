#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <sys/types.h>
#include <variant>
#include <vector>

namespace moekern::cpu {

// The threads of a context. A caller works on its own job and idle workers join in, so any number
// of callers may share a pool, and none waits for a worker that has not begun. All work runs in the
// default floating-point environment. In the child of a fork, callers work alone.
class Pool {
public:
  // `threads` counts the caller; 0 means one per usable processor, or as many as will start. If
  // `pinned`, each worker keeps to one processor, and one is left for the caller.
  explicit Pool(int threads, bool pinned = false);
  ~Pool();
  Pool(const Pool &) = delete;
  Pool &operator=(const Pool &) = delete;
  Pool(Pool &&) = delete;
  Pool &operator=(Pool &&) = delete;

  int threads() const { return threads_; }
  // The NUMA nodes of those processors; none unless it is pinned.
  const std::vector<int> &nodes() const { return nodes_; }

  // Calls body(0) here, and body(slot) on idle workers, with distinct slots below `slots`. Only
  // slot 0 is sure to be taken, so the calls must draw their work from a common supply.
  template <class Body> void run(int slots, const Body &body) const {
    run(
        slots, [](const void *erased, int slot) { (*static_cast<const Body *>(erased))(slot); },
        &body);
  }

  // Calls body(row) for every row, in batches that are worth a thread's while. `row_cost` is about
  // the number of elements that a row reads.
  template <class Body> void for_each_row(int rows, int64_t row_cost, const Body &body) const {
    std::monostate none;
    for_each_row(rows, row_cost, none, [&](int row, std::monostate /*none*/) { body(row); });
  }

  // The same, as body(row, memory), with more memory than a caller's stack may hold. This thread
  // uses `own`, and each worker has another on its stack.
  template <class Memory, class Body>
  void for_each_row(int rows, int64_t row_cost, Memory &own, const Body &body) const {
    constexpr int64_t kBatchCost = 1 << 16;
    const int batch = static_cast<int>(std::max<int64_t>(1, kBatchCost / (row_cost + 1)));
    std::atomic<int> next = 0;
    const auto work = [&](Memory &memory) {
      for (int first = next.fetch_add(batch); first < rows; first = next.fetch_add(batch)) {
        for (int row = first; row < std::min(rows, first + batch); ++row) {
          body(row, memory);
        }
      }
    };
    run(rows / batch, [&](int slot) { slot == 0 ? work(own) : with_stack_memory<Memory>(work); });
  }

private:
  template <class Memory, class Work>
  [[gnu::noinline]] static void with_stack_memory(const Work &work) {
    Memory memory;
    work(memory);
  }

  using Function = void (*)(const void *body, int slot);
  struct Job;
  class Team;

  void run(int slots, Function function, const void *body) const;

  int threads_ = 1;
  std::vector<int> nodes_;
  pid_t process_;
  std::unique_ptr<Team> team_;
};

} // namespace moekern::cpu
