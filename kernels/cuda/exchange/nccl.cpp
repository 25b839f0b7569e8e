#include "kernels/cuda/exchange/nccl.h"

#include "kernels/cuda/exchange/nccl_watchdog.h"

#include <algorithm>
#include <optional>
#include <thread>

namespace moekern::cuda {
namespace nccl {
namespace {

std::shared_ptr<Watch> make_watch(const Device &device) {
  const Memory memory = allocate_mapped(device, sizeof(Watch));
  return {memory, new (memory.get()) Watch};
}

// Stands in for the stream of the calling thread, which NCCL's own thread would take for its own.
class Detour {
public:
  cudaStream_t fork(cudaStream_t callers) const {
    if (callers != cudaStreamPerThread) {
      return callers;
    }
    order(callers, stream_.get());
    return stream_.get();
  }

  void join(cudaStream_t callers) const {
    if (callers == cudaStreamPerThread) {
      order(stream_.get(), callers);
    }
  }

private:
  void order(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event_.get(), first), "recording an event");
    check(cudaStreamWaitEvent(second, event_.get()), "waiting for an event");
  }

  OwnStream stream_ = make_stream();
  OwnEvent event_ = make_event();
};

class Link final : public NcclLink {
public:
  Link(const Device &device, const Kernels &kernels, const ExchangeOptions &options, int *failed)
      : kernels_(kernels), rank_(options.rank), timeout_(options.timeout_ms), failed_(failed),
        order_(TransferOrder::of(device.info().device)),
        communicator_(std::make_shared<Communicator>(options, device.info().device, order_)),
        id_(communicator_->make_id()), watch_(make_watch(device)) {}

  // Transfers that are under way end first, at the latest by their deadline.
  ~Link() override {
    if (connected_) {
      cudaDeviceSynchronize();
    }
  }

  Address address() const override {
    Address address{};
    std::ranges::copy(id_, address.begin());
    return address;
  }

  bool try_to_connect(std::span<const Address> addresses) override {
    if (!watchdog_) {
      UniqueId id;
      std::copy_n(addresses.front().begin(), id.size(), id.begin());
      watchdog_.emplace(communicator_, id, *watch_, timeout_);
    }
    connected_ = watchdog_->has_connected();
    return connected_;
  }

  Fault fault() const override {
    const int error = error_of(*watch_);
    return error == 0 ? Fault{}
                      : Fault{.kind = FaultKind::transport, .rank = rank_, .amount = error};
  }

private:
  int enqueue(const moekern_transfer &transfer) noexcept override {
    try {
      auto *stream = static_cast<CUstream>(transfer.stream);
      copy_own_part(transfer);
      launch_enter(watch_.get(), {kernels_, stream});
      if (error_of(*watch_) == 0) {
        order_->append(stream, [&] {
          moekern_transfer others = transfer;
          others.stream = detour_.fork(stream);
          raise_error(*watch_, communicator_->enqueue(others, until_deadline()));
          detour_.join(stream);
        });
      }
      launch_leave(watch_.get(), failed_, {kernels_, stream});
    } catch (...) {
      raise_error(*watch_, kCudaError);
    }
    return error_of(*watch_);
  }

  void copy_own_part(const moekern_transfer &transfer) const {
    if (transfer.send_bytes[rank_] > 0) {
      check(cudaMemcpyAsync(
                static_cast<std::byte *>(transfer.receive) + transfer.receive_offsets[rank_],
                static_cast<const std::byte *>(transfer.send) + transfer.send_offsets[rank_],
                transfer.send_bytes[rank_], cudaMemcpyDeviceToDevice,
                static_cast<CUstream>(transfer.stream)),
            "copying");
    }
  }

  GiveUp until_deadline() const {
    return [this, deadline = std::chrono::steady_clock::now() + timeout_] {
      std::this_thread::yield();
      return error_of(*watch_) != 0 || std::chrono::steady_clock::now() > deadline;
    };
  }

  const Kernels &kernels_;
  int rank_;
  std::chrono::milliseconds timeout_;
  int *failed_;
  std::shared_ptr<TransferOrder> order_;
  std::shared_ptr<Communicator> communicator_;
  UniqueId id_;
  std::shared_ptr<Watch> watch_;
  Detour detour_;
  std::optional<Watchdog> watchdog_;
  bool connected_ = false;
};

} // namespace
} // namespace nccl

std::unique_ptr<NcclLink> make_nccl_link(const Device &device, const Kernels &kernels,
                                         const ExchangeOptions &options, int *failed) {
  return std::make_unique<nccl::Link>(device, kernels, options, failed);
}

void load_nccl_kernels(Kernels &kernels) { nccl::load_marks(kernels); }

} // namespace moekern::cuda
