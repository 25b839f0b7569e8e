#include "kernels/cuda/exchange/exports.h"

#include "kernels/cuda/exchange/reach.h"

#include <random>
#include <thread>

namespace moekern::cuda {

Exports::~Exports() {
  free_closed();
  if (!shared_.empty()) {
    device_.keep_context();
    [[maybe_unused]] const auto *kept = new (std::nothrow) std::list(std::move(shared_));
  }
} // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): on purpose

Memory Exports::share(const Memory &memory, Export &description) {
  free_closed();
  std::random_device random;
  description.key = std::uniform_int_distribution<int64_t>(0, Lease::kMostKey)(random);
  std::unique_lock lock(mutex_);
  Shared &shared = shared_.emplace_back(memory, description.key);
  lock.unlock();
  description.error = shared.lease.offer() ? cudaIpcGetMemHandle(&description.handle, memory.get())
                                           : cudaErrorOperatingSystem;
  return {memory.get(), [this, &shared](std::byte * /*data*/) { end(shared); }};
}

// Ranks mostly end together, and each closes its peers' memory before it gets here.
void Exports::end(Shared &shared) {
  constexpr int kMostMilliseconds = 500;
  shared.lease.withdraw();
  for (int waited = 0; waited < kMostMilliseconds && shared.lease.is_taken(); ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  {
    const std::scoped_lock lock(mutex_);
    shared.ended = true;
  }
  free_closed();
}

void Exports::free_closed() {
  const std::scoped_lock lock(mutex_);
  shared_.remove_if([](const Shared &shared) { return shared.ended && !shared.lease.is_taken(); });
}

Memory open_export(const Device &device, const Export &description, int rank) {
  if (description.error != cudaSuccess) {
    refuse_peer(rank, std::string("cannot share memory through CUDA IPC and /dev/shm (") +
                          cudaGetErrorString(description.error) + ")");
  }
  const auto lease = std::make_shared<Lease>(description.key);
  if (!lease->take()) {
    refuse_peer(rank, "has ended its exchange, or is on another machine or has another /dev/shm");
  }
  void *data = nullptr;
  if (const cudaError_t error =
          cudaIpcOpenMemHandle(&data, description.handle, cudaIpcMemLazyEnablePeerAccess);
      error != cudaSuccess) {
    refuse_peer(rank, std::string("has memory that cannot be mapped (") +
                          cudaGetErrorString(error) + ")");
  }
  return {static_cast<std::byte *>(data), [&device, lease](std::byte *mapped) {
            release_on(device, [&] { cudaIpcCloseMemHandle(mapped); });
          }};
}

} // namespace moekern::cuda
