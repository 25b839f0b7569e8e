// Work that runs again and again: on CUDA as a graph captured once, elsewhere by calling it.
#pragma once

#include "device.h"
#include "driver.h"

namespace test {

class Replay {
public:
  Replay(const Device &device, std::function<void(void *stream)> enqueue)
      : enqueue_(std::move(enqueue)) {
    if (device.is_cuda()) {
      context_ = driver::primary_context();
      stream_ = driver::new_stream();
      graph_ = driver::capture(stream(), [&] { enqueue_(stream()); });
    }
  }

  void *stream() const { return stream_.get(); }

  // Does not wait.
  void run() const {
    if (graph_) {
      driver::call("cuGraphLaunch", graph_.get(), stream());
    } else {
      enqueue_(nullptr);
    }
  }

private:
  std::function<void(void *)> enqueue_;
  driver::Handle context_, stream_, graph_;
};

} // namespace test
