// The thread that connects a communicator, holds its transfers to a deadline, and ends it.
#pragma once

#include "kernels/cuda/exchange/nccl_communicator.h"
#include "kernels/cuda/exchange/nccl_watch.h"

#include <future>

namespace moekern::cuda::nccl {

int error_of(Watch &watch);
// Only the first one stays.
void raise_error(Watch &watch, int error);

class Watchdog {
public:
  // `watch` must outlive it.
  Watchdog(std::shared_ptr<Communicator> communicator, const UniqueId &id, Watch &watch,
           std::chrono::milliseconds timeout);
  // NCCL may wait without end for a peer, or for the caller to destroy a graph. The thread is then
  // left to finish alone.
  ~Watchdog();
  Watchdog(const Watchdog &) = delete;
  Watchdog &operator=(const Watchdog &) = delete;

  // Never waits. Throws what connecting threw.
  bool has_connected() const;

private:
  class Duty;

  std::shared_ptr<Duty> duty_;
  std::shared_future<void> connected_;
  std::future<void> ended_;
};

} // namespace moekern::cuda::nccl
