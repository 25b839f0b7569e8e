#include "kernels/cuda/exchange/nccl_communicator.h"

#include "kernels/cuda/exchange/nccl_watch.h"
#include "kernels/failure.h"

#include <cerrno>
#include <utility>

namespace moekern::cuda::nccl {

Communicator::Communicator(const ExchangeOptions &options, int device,
                           std::weak_ptr<TransferOrder> order)
    : rank_(options.rank), ranks_(options.shape.ranks), device_(device),
      own_(options.nccl_comm == nullptr), order_(std::move(order)), handle_(options.nccl_comm) {
  if (!own_) {
    check_callers(library_.ncclCommCount, "ranks", ranks_);
    check_callers(library_.ncclCommUserRank, "rank", rank_);
    check_callers(library_.ncclCommCuDevice, "device", device_);
  }
}

void Communicator::check_callers(int (*query)(void *, int *), const char *name, int wanted) const {
  int value = 0;
  library_.check(query(handle_, &value), MOEKERN_STATUS_INVALID_ARGUMENT,
                 "options.nccl_comm must be ready for use, but reading it");
  if (value != wanted) {
    throw Failure(MOEKERN_STATUS_INVALID_ARGUMENT,
                  std::string("options.nccl_comm has ") + name + " " + std::to_string(value) +
                      ", but must have that of the exchange, " + std::to_string(wanted));
  }
}

UniqueId Communicator::make_id() const {
  UniqueId id{};
  if (own_ && rank_ == 0) {
    library_.check(library_.ncclGetUniqueId(&id), MOEKERN_STATUS_UNAVAILABLE, "starting NCCL");
  }
  return id;
}

// A communicator that does not block works on a thread of NCCL's. Until that is done, nothing else
// may go into the stream.
int Communicator::settle(int result, const GiveUp &give_up) const {
  while (result == kInProgress) {
    if (give_up()) {
      return ETIMEDOUT;
    }
    if (const int error = library_.ncclCommGetAsyncError(handle_, &result); error != kSuccess) {
      return error;
    }
  }
  return result;
}

void Communicator::connect(const UniqueId &id, const GiveUp &give_up) {
  check(cudaSetDevice(device_), "choosing NCCL's GPU");
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed; // see Device::Scope
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  if (own_) {
    Config config; // only one that does not block can be aborted while it waits for a peer
    const std::scoped_lock lock(mutex_);
    library_.check(
        settle(library_.ncclCommInitRankConfig(&handle_, ranks_, id, rank_, &config), give_up),
        MOEKERN_STATUS_PEER_FAILED, "making an NCCL communicator");
  }
  greet_peers(give_up);
}

// NCCL opens all channels to a peer with the first message to it, whatever its size.
void Communicator::greet_peers(const GiveUp &give_up) {
  const OwnStream owner = make_stream();
  cudaStream_t stream = owner.get();
  if (const auto order = order_.lock()) { // later steps wait on the host, for connecting to return
    order->follow(stream);
  }
  const std::vector<size_t> offsets(ranks_, 0);
  const std::vector<size_t> bytes(ranks_, kSpareBytes / 2);
  std::byte *spare = spare_bytes();
  int result = enqueue({.send = spare,
                        .send_offsets = offsets.data(),
                        .send_bytes = bytes.data(),
                        .receive = spare + kSpareBytes / 2,
                        .receive_offsets = offsets.data(),
                        .receive_bytes = bytes.data(),
                        .stream = stream},
                       give_up);
  while (result == kSuccess && cudaStreamQuery(stream) == cudaErrorNotReady) {
    result = give_up() ? ETIMEDOUT : late_error();
  }
  library_.check(result, MOEKERN_STATUS_PEER_FAILED, "reaching the other ranks through NCCL");
  check(cudaStreamSynchronize(stream), "reaching the other ranks through NCCL");
}

int Communicator::enqueue(const moekern_transfer &transfer, const GiveUp &give_up) {
  const std::scoped_lock lock(mutex_);
  if (handle_ == nullptr) {
    return ETIMEDOUT;
  }
  const auto *send = static_cast<const std::byte *>(transfer.send);
  auto *receive = static_cast<std::byte *>(transfer.receive);
  auto *stream = static_cast<CUstream>(transfer.stream);
  // The end of a group gives the first error of the calls in it.
  library_.ncclGroupStart();
  for (int peer = 0; peer < ranks_; ++peer) {
    if (const size_t bytes = transfer.send_bytes[peer]; bytes > 0 && peer != rank_) {
      library_.ncclSend(send + transfer.send_offsets[peer], bytes, kBytes, peer, handle_, stream);
    }
    if (const size_t bytes = transfer.receive_bytes[peer]; bytes > 0 && peer != rank_) {
      library_.ncclRecv(receive + transfer.receive_offsets[peer], bytes, kBytes, peer, handle_,
                        stream);
    }
  }
  return settle(library_.ncclGroupEnd(), give_up);
}

int Communicator::late_error() {
  int result = kSuccess;
  // A call that is under way finds the error itself, and must not hold up the deadline.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && own_) {
    library_.ncclCommGetAsyncError(handle_, &result);
  }
  return result == kInProgress ? kSuccess : result;
}

// Aborting a healthy one would drop messages that have left the GPU but not yet the machine.
void Communicator::end(bool at_once) {
  if (own_) {
    std::unique_lock lock(mutex_);
    void *handle = std::exchange(handle_, nullptr);
    lock.unlock();
    (at_once ? library_.ncclCommAbort : library_.ncclCommDestroy)(handle);
  }
}

} // namespace moekern::cuda::nccl
