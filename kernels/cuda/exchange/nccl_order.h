// NCCL's kernels wait for their peers while they hold SMs. So two communicators can deadlock unless
// their transfers run in the same order on every GPU. This gives them the order of the calls.
#pragma once

#include "kernels/cuda/runtime/memory.h"

#include <functional>
#include <mutex>

namespace moekern::cuda::nccl {

// The device's primary context must be current in every call, and when the last owner lets go.
class TransferOrder {
public:
  // The one that all exchanges on that GPU share.
  static std::shared_ptr<TransferOrder> of(int device);

  // What `enqueue` puts in the stream runs after all earlier transfers, and before all later ones.
  // A graph takes its place when it is launched.
  void append(cudaStream_t stream, const std::function<void()> &enqueue);
  // Later work in the stream follows all transfers so far, but none waits for it.
  void follow(cudaStream_t stream);

private:
  std::mutex mutex_;
  OwnEvent last_ = make_event();
  OwnEvent last_captured_ = make_event(); // orders the streams of one capture
  unsigned long long capture_ = 0;        // the id of that one
};

} // namespace moekern::cuda::nccl
