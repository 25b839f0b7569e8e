// Peer memory: each rank has a window, which the kernels of all ranks write into.
#include "kernels/cuda/exchange/carrier.h"
#include "kernels/cuda/exchange/reach.h"

#include <bit>
#include <cstring>

namespace moekern::cuda {
namespace {

// CUDA exports whole pages of this size, so no other allocation may share one with a window.
constexpr size_t kExportedPage = 2 << 20;

struct PeerAddress {
  Export window;
  GpuId gpu;
};
static_assert(sizeof(PeerAddress) <= sizeof(Address));

std::vector<GpuId> visible_gpus(const Driver &driver) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<GpuId> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice gpu = 0;
    CUuuid id{};
    driver.check(driver.cuDeviceGet(&gpu, ordinal), "finding a GPU");
    driver.check(driver.cuDeviceGetUuid(&id, gpu), "naming a GPU");
    gpus.push_back(std::bit_cast<GpuId>(id));
  }
  return gpus;
}

bool has_native_atomics(int from, int to) {
  int supported = 0;
  check(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, from, to),
        "describing the link between two GPUs");
  return supported != 0;
}

class PeerCarrier final : public Carrier {
public:
  PeerCarrier(const Device &device, Exports &exports, const ExchangeOptions &options)
      : Carrier(device, options), window_(options.shape), gpus_(visible_gpus(device.driver())),
        windows_(options.shape.ranks) {
    const ExchangeShape &shape = link_.shape;
    const size_t record_bytes = RecordLayout(shape).bytes;
    link_.records = {window_.records + Window::record_row(shape, link_.rank, 0) * record_bytes, 0,
                     shape.capacity};
    link_.replies = {window_.replies, 0, shape.capacity * shape.top_k};
    // Peers may write as soon as they have connected, so the window is ready from here on.
    adopt(link_.rank,
          exports.share(allocate_on_device(device, round_up(window_.bytes, kExportedPage)),
                        address_.window));
    fill_now(records().ids, kNoExpert);
    address_.gpu = gpus_.at(device.info().device);
    const Driver &driver = device.driver();
    driver.check(driver.cuCtxGetCurrent(&context_), "reading the current context");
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
    check_gpu_of(rank, peer.address_);
    if (peer.context_ != context_) {
      const CUresult result = device_.driver().cuCtxEnablePeerAccess(peer.context_, 0);
      if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        refuse_peer(rank, "is in a CUDA context whose memory cannot be mapped (" +
                              std::string(device_.driver().describe(result)) + ")");
      }
    }
    adopt(rank, peer.windows_[rank]);
  }

  bool try_to_connect(std::span<const Address> addresses) override {
    int sharers = 1; // of this GPU
    for (int rank = 0; rank < link_.shape.ranks; ++rank) {
      PeerAddress peer{};
      std::memcpy(&peer, addresses[rank].data(), sizeof peer);
      if (rank != link_.rank && peer.gpu == address_.gpu) {
        ++sharers;
      }
      if (link_.memories[rank] == nullptr) {
        check_gpu_of(rank, peer);
        imports_.push_back(open_export(device_, peer.window, rank));
        link_.memories[rank] = imports_.back().get();
      }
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
  void check_gpu_of(int rank, const PeerAddress &peer) const {
    check_reach(rank, peer.gpu, device_.info().device, gpus_, has_native_atomics);
  }

  void adopt(int rank, Memory window) {
    link_.memories[rank] = window.get();
    windows_[rank] = std::move(window);
  }

  Records records() const {
    const ExchangeShape &shape = link_.shape;
    return records_at(shape, link_.own_memory() + window_.records, shape.ranks * shape.capacity);
  }

  Window window_;
  std::vector<GpuId> gpus_;
  std::vector<Memory> windows_; // of this process, by rank
  std::vector<Memory> imports_; // closed before those wait for other processes to do the same
  PeerAddress address_{};
  CUcontext context_ = nullptr;
  int early_blocks_ = 0;
};

} // namespace

std::unique_ptr<Carrier> make_peer_carrier(const Device &device, Exports &exports,
                                           const ExchangeOptions &options) {
  if (options.shape.ranks > kMostPeers) {
    throw Failure(MOEKERN_STATUS_UNSUPPORTED,
                  "options.ranks is " + std::to_string(options.shape.ranks) +
                      ", but must be at most " + std::to_string(kMostPeers) +
                      " for MOEKERN_TRANSPORT_PEER_MEMORY");
  }
  return std::make_unique<PeerCarrier>(device, exports, options);
}

} // namespace moekern::cuda
