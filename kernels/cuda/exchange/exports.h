// Device memory that other processes map. CUDA forbids freeing it before they have closed it.
#pragma once

#include "kernels/cuda/runtime/memory.h"
#include "kernels/host/lease.h"

#include <list>
#include <mutex>

namespace moekern::cuda {

// What another process needs to map it.
struct Export {
  cudaIpcMemHandle_t handle;
  cudaError_t error; // if any, only this process can reach the memory
  int64_t key;       // of its Lease
};

// Those of one context. The device's context must be current in the calls.
class Exports {
public:
  explicit Exports(Device &device) : device_(device) {}
  // What peers still map then stays until the process ends.
  ~Exports();
  Exports(const Exports &) = delete;
  Exports &operator=(const Exports &) = delete;

  // Letting go of the result waits a moment for peers to close it. If they have not, it is freed
  // when a later one comes or goes.
  Memory share(const Memory &memory, Export &description);

private:
  struct Shared {
    Shared(Memory own, int64_t key) : memory(std::move(own)), lease(key) {}

    Memory memory;
    Lease lease;
    bool ended = false;
  };

  void end(Shared &shared);
  void free_closed();

  Device &device_;
  std::mutex mutex_;
  std::list<Shared> shared_;
};

// That of `rank`, in another process. Throws UNAVAILABLE.
Memory open_export(const Device &device, const Export &description, int rank);

} // namespace moekern::cuda
