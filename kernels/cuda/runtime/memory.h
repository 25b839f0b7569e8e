// Memory that the library owns. It is zeroed, and must be let go while `device` lives.
#pragma once

#include "kernels/cuda/runtime/device.h"

#include <memory>

namespace moekern::cuda {

using Memory = std::shared_ptr<std::byte>;

// The device's context must be current in these. None waits for the caller's streams.
Memory allocate_on_device(const Device &device, size_t bytes);
Memory allocate_mapped(const Device &device, size_t bytes);
// Sets every byte of `rows`.
void fill_now(const Rows &rows, int byte);

using OwnStream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using OwnEvent = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

// One that does not wait for the legacy stream, as the per-thread one does.
OwnStream make_stream();
OwnEvent make_event();

// Calls `release` with the device's context current, or not at all if that context is gone.
template <class Release> void release_on(const Device &device, const Release &release) noexcept {
  try {
    const Device::Scope scope(device);
    release();
  } catch (...) { // NOLINT(bugprone-empty-catch): the memory went with its context
  }
}

} // namespace moekern::cuda
