// Peer memory: each rank has a window, which the kernels of all ranks write into.
#include "kernels/cuda/exchange/carrier.h"
#include "kernels/failure.h"

#include <cstring>

namespace moekern::cuda {
namespace {

// CUDA exports whole pages of this size, so no other allocation may share one with a window.
constexpr size_t kExportedPage = 2 << 20;

struct PeerAddress {
  cudaIpcMemHandle_t window;
  cudaError_t exported; // if not, only ranks of the same process can reach the window
  cudaUUID_t gpu;
};
static_assert(sizeof(PeerAddress) <= sizeof(Address));

class PeerCarrier final : public Carrier {
public:
  PeerCarrier(const Device &device, const ExchangeOptions &options)
      : Carrier(device, options), window_(options.shape), windows_(options.shape.ranks) {
    const ExchangeShape &shape = link_.shape;
    const size_t record_bytes = RecordLayout(shape).bytes;
    link_.records = {window_.records + Window::record_row(shape, link_.rank, 0) * record_bytes, 0,
                     shape.capacity};
    link_.replies = {window_.replies, 0, shape.capacity * shape.top_k};
    // Peers may write as soon as they have connected, so the window is ready from here on.
    adopt(link_.rank, allocate_on_device(device, round_up(window_.bytes, kExportedPage)));
    fill_now(records().ids, kNoExpert);
    address_.exported = cudaIpcGetMemHandle(&address_.window, link_.own_memory());
    const Driver &driver = device.driver();
    CUdevice gpu = 0;
    driver.check(driver.cuCtxGetCurrent(&context_), "reading the current context");
    driver.check(driver.cuCtxGetDevice(&gpu), "finding the GPU");
    driver.check(driver.cuDeviceGetUuid(&address_.gpu, gpu), "naming the GPU");
  }

  // Its kernels end within their timeout, and must do so while the windows are mapped.
  ~PeerCarrier() override { release_on(device_, cudaDeviceSynchronize); }

  Address address() const override {
    Address address{};
    std::memcpy(address.data(), &address_, sizeof address_);
    return address;
  }

  // A process cannot open what it exported. The window is shared, so ranks may end in any order.
  void meet(const Carrier &neighbour) override {
    const auto &peer = static_cast<const PeerCarrier &>(neighbour);
    const int rank = peer.link_.rank;
    if (peer.context_ != context_) {
      const CUresult result = device_.driver().cuCtxEnablePeerAccess(peer.context_, 0);
      if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                      "the memory of rank " + std::to_string(rank) +
                          " cannot be mapped (CUresult " + std::to_string(result) +
                          "), but must be in this rank's CUDA context, or on a GPU that this one "
                          "can write to");
      }
    }
    adopt(rank, peer.windows_[rank]);
  }

  bool try_to_connect(std::span<const Address> addresses) override {
    int sharers = 1; // of this GPU
    for (int rank = 0; rank < link_.shape.ranks; ++rank) {
      PeerAddress peer{};
      std::memcpy(&peer, addresses[rank].data(), sizeof peer);
      if (rank != link_.rank && std::memcmp(&peer.gpu, &address_.gpu, sizeof peer.gpu) == 0) {
        ++sharers;
      }
      if (windows_[rank] != nullptr) {
        continue;
      }
      if (peer.exported != cudaSuccess) {
        throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                      "rank " + std::to_string(rank) +
                          " cannot share its memory with other processes, but must: " +
                          cudaGetErrorString(peer.exported));
      }
      adopt(rank, open_exported(device_, peer.window, rank));
    }
    // Even a small block keeps a GEMM off its SM, so half of a rank's share stays clear.
    early_blocks_ = sms() / (device_.spares_sms() ? 2 : 2 * sharers);
    return true;
  }

  Inbox deliver(const SendJob &job, std::optional<int> /*room*/, const Stream &stream) override {
    launch_send(link_, job, sms(), stream);
    return {records(), link_.own_memory() + window_.marks, false, likely_routes(job)};
  }

  Rows collect_replies(const Stream & /*stream*/) override {
    return link_.shape.replies_at(link_.own_memory() + window_.replies, link_.replies.rows);
  }

  void sum(const SumCall &call, const Stream &stream) override {
    launch_sum_with_peers(link_, call, stream);
  }

  int early_blocks() const override { return early_blocks_; }

private:
  void adopt(int rank, Memory window) {
    link_.memories[rank] = window.get();
    windows_[rank] = std::move(window);
  }

  Records records() const {
    const ExchangeShape &shape = link_.shape;
    return records_at(shape, link_.own_memory() + window_.records, shape.ranks * shape.capacity);
  }

  Window window_;
  std::vector<Memory> windows_;
  PeerAddress address_{};
  CUcontext context_ = nullptr;
  int early_blocks_ = 0;
};

} // namespace

std::unique_ptr<Carrier> make_peer_carrier(const Device &device, const ExchangeOptions &options) {
  if (options.shape.ranks > kMostPeers) {
    throw Failure(MOEKERN_STATUS_UNSUPPORTED,
                  "options.ranks is " + std::to_string(options.shape.ranks) +
                      ", but must be at most " + std::to_string(kMostPeers) +
                      " for MOEKERN_TRANSPORT_PEER_MEMORY");
  }
  return std::make_unique<PeerCarrier>(device, options);
}

} // namespace moekern::cuda
