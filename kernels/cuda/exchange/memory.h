// The memory that an exchange owns. It is zeroed, and must be let go while `device` lives.
#pragma once

#include "kernels/cuda/device.h"

#include <memory>

namespace moekern::cuda {

using Memory = std::shared_ptr<std::byte>;

// The device's context must be current in these.
Memory allocate_on_device(const Device &device, size_t bytes);
Memory allocate_mapped(const Device &device, size_t bytes);
// That of another process, as it is. Throws UNAVAILABLE.
Memory open_exported(const Device &device, const cudaIpcMemHandle_t &handle, int rank);
// Sets every byte of `rows`, and waits for that alone.
void fill_now(const Rows &rows, int byte);

// Calls `release` with the device's context current, or not at all if that context is gone.
template <class Release> void release_on(const Device &device, const Release &release) noexcept {
  try {
    const Device::Scope scope(device);
    release();
  } catch (...) { // NOLINT(bugprone-empty-catch): the memory went with its context
  }
}

} // namespace moekern::cuda
