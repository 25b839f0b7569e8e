#pragma once

#include <atomic>

namespace moekern {

// A mutex that is free in the child of a fork, where the thread that held it no longer exists. So
// what it guards must be usable at whatever point that thread was.
class ForkSafeMutex {
public:
  void lock() {
    const int own = generation_.load(std::memory_order_relaxed);
    while (holder_.exchange(own) == own) {
      holder_.wait(own);
    }
  }

  void unlock() {
    holder_ = 0;
    holder_.notify_one();
  }

  // For pthread_atfork.
  static void enter_child() { ++generation_; }

private:
  static inline std::atomic<int> generation_ = 1;
  std::atomic<int> holder_ = 0; // the generation of the process that locked it
};

} // namespace moekern
