// NCCL as the all-to-all of an exchange of messages, with a deadline on each transfer.
#pragma once

#include "kernels/cuda/runtime/device.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/exchange/exchanger.h"

#include <memory>

namespace moekern::cuda {

// The device's context must be current in every call but fault(). Destroy the link before the
// buffers that it moves and `failed`: that waits until its transfers have ended.
class NcclLink {
public:
  virtual ~NcclLink() = default;

  // As those of Exchanger.
  virtual Address address() const = 0;
  virtual bool try_to_connect(std::span<const Address> addresses) = 0;
  // Present once a transfer has failed or is overdue. A fault of the exchange's kernels is older.
  virtual Fault fault() const = 0;

  // A moekern_all_to_all whose `user` is the link.
  static int all_to_all(void *link, const moekern_transfer *transfer) noexcept {
    return static_cast<NcclLink *>(link)->enqueue(*transfer);
  }

private:
  virtual int enqueue(const moekern_transfer &transfer) noexcept = 0;
};

// `failed` is a word of device memory. A transfer that ends with fault() present sets it to 1 if it
// is 0, in the stream's order, so that later kernels do not trust what has arrived.
// Throws UNAVAILABLE without NCCL, and INVALID_ARGUMENT if `options.nccl_comm` does not fit.
std::unique_ptr<NcclLink> make_nccl_link(const Device &device, const Kernels &kernels,
                                         const ExchangeOptions &options, int *failed);

// With the context, like all other kernels. It does not load NCCL.
void load_nccl_kernels(Kernels &kernels);

} // namespace moekern::cuda
