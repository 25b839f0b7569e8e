// The counters of a context's workspaces. Every call leaves them zero, so they are lent again as
// they are: a workspace then comes and goes with no cudaFree, which would wait for the device.
#pragma once

#include "kernels/cuda/runtime/memory.h"
#include "kernels/cuda/runtime/workspace.h"

#include <mutex>
#include <vector>

namespace moekern::cuda {

class CounterPool {
public:
  explicit CounterPool(const Device &device) : device_(device) { grow(); }

  // The pool must outlive the result.
  std::shared_ptr<void> lend() {
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      grow();
    }
    void *counters = spare_.back();
    spare_.pop_back();
    lock.unlock();
    return {counters, [this](void *returned) {
              const std::scoped_lock again(mutex_);
              spare_.push_back(returned);
            }};
  }

private:
  static constexpr size_t kAtOnce = 32;

  void grow() {
    const Device::Scope scope(device_);
    spare_.reserve((blocks_.size() + 1) * kAtOnce); // so that a return cannot fail
    const Memory &block =
        blocks_.emplace_back(allocate_on_device(device_, kAtOnce * sizeof(Counters)));
    for (size_t index = 0; index < kAtOnce; ++index) {
      spare_.push_back(block.get() + index * sizeof(Counters));
    }
  }

  const Device &device_;
  std::mutex mutex_;
  std::vector<Memory> blocks_;
  std::vector<void *> spare_;
};

} // namespace moekern::cuda
