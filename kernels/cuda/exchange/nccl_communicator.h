// One rank's NCCL communicator, the caller's or our own. Any thread may call it.
#pragma once

#include "kernels/cuda/exchange/nccl_library.h"
#include "kernels/cuda/exchange/nccl_order.h"
#include "kernels/exchange/exchanger.h"

#include <functional>
#include <mutex>

namespace moekern::cuda::nccl {

// Asked again and again while NCCL is at work. True ends the wait, with ETIMEDOUT.
using GiveUp = std::function<bool()>;

class Communicator {
public:
  // Throws UNAVAILABLE without NCCL, and INVALID_ARGUMENT if the caller's does not fit.
  Communicator(const ExchangeOptions &options, int device, std::weak_ptr<TransferOrder> order);

  // Zeros, unless this rank is the one to name a new communicator.
  UniqueId make_id() const;
  // Waits for all ranks, and opens the connections to them, which a step then need not wait for.
  void connect(const UniqueId &id, const GiveUp &give_up);
  // Of the parts of all other ranks. Gives 0 once they are in the stream.
  int enqueue(const moekern_transfer &transfer, const GiveUp &give_up);

  // These leave the caller's alone, which the caller may be aborting.
  int late_error();
  // Delivers what was sent, unless `at_once`. It returns only when no graph holds the communicator.
  void end(bool at_once);

private:
  void check_callers(int (*query)(void *, int *), const char *name, int wanted) const;
  int settle(int result, const GiveUp &give_up) const;
  void greet_peers(const GiveUp &give_up);

  const Library library_;
  const int rank_, ranks_, device_;
  const bool own_;
  const std::weak_ptr<TransferOrder> order_; // this may outlive the exchange and its context
  std::mutex mutex_;                         // NCCL takes one call at a time
  void *handle_;
};

} // namespace moekern::cuda::nccl
