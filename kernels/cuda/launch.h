// Loading and launching kernels, with failures as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <type_traits>

namespace moekern::cuda {

// Throws a Failure that names `action`.
void check(cudaError_t error, const char *action);

struct Stream {
  cudaStream_t handle = nullptr;
  bool pdl = false;
};

struct Grid {
  int blocks = 1;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;
};

void load_untyped(const void *kernel, size_t most_shared_bytes);
void launch_untyped(const void *kernel, const Grid &grid, const Stream &stream, void **arguments);

// The runtime would otherwise load a kernel at its first launch, which a graph capture forbids.
template <class... Params> void load_kernel(void (*kernel)(Params...), size_t most_shared_bytes) {
  load_untyped(reinterpret_cast<const void *>(kernel), most_shared_bytes);
}

// The kernel must call wait_for_previous_kernel before it touches global memory.
template <class... Params>
void launch(void (*kernel)(Params...), const Grid &grid, const Stream &stream,
            const std::type_identity_t<Params> &...arguments) {
  std::array<void *, sizeof...(Params)> pointers{const_cast<Params *>(&arguments)...};
  launch_untyped(reinterpret_cast<const void *>(kernel), grid, stream, pointers.data());
}

} // namespace moekern::cuda
