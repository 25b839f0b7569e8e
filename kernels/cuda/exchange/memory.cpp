#include "kernels/cuda/exchange/memory.h"

#include "kernels/failure.h"

#include <cstring>

namespace moekern::cuda {
namespace {

Memory own(const Device &device, void *data, cudaError_t (*release)(void *)) {
  return {static_cast<std::byte *>(data),
          [&device, release](std::byte *held) { release_on(device, [&] { release(held); }); }};
}

// Not the legacy stream, which would wait for other ranks of this process.
void finish_filling(cudaError_t started) {
  check(started, "clearing the exchange's buffers");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clearing the exchange's buffers");
}

} // namespace

Memory allocate_on_device(const Device &device, size_t bytes) {
  void *data = nullptr;
  const cudaError_t error = cudaMalloc(&data, bytes);
  if (error == cudaErrorMemoryAllocation) {
    throw Failure(MOEKERN_STATUS_OUT_OF_MEMORY,
                  "options need buffers of " + std::to_string(bytes) +
                      " bytes, more than the GPU can allocate: lower capacity or route_capacity");
  }
  check(error, "allocating the exchange's buffers");
  Memory memory = own(device, data, cudaFree);
  finish_filling(cudaMemsetAsync(data, 0, bytes, cudaStreamPerThread));
  return memory;
}

Memory allocate_mapped(const Device &device, size_t bytes) {
  void *data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "allocating mapped host memory");
  std::memset(data, 0, bytes);
  return own(device, data, cudaFreeHost);
}

Memory open_exported(const Device &device, const cudaIpcMemHandle_t &handle, int rank) {
  void *data = nullptr;
  if (const cudaError_t error = cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess);
      error != cudaSuccess) {
    throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                  "the memory of rank " + std::to_string(rank) +
                      " cannot be mapped, but that rank must be alive, on this machine and on a "
                      "GPU that this one can write to: " +
                      cudaGetErrorString(error));
  }
  return own(device, data, cudaIpcCloseMemHandle);
}

void fill_now(const Rows &rows, int byte) {
  const size_t size = size_of(rows.dtype);
  finish_filling(cudaMemset2DAsync(rows.data, rows.stride * size, byte, rows.cols * size, rows.rows,
                                   cudaStreamPerThread));
}

} // namespace moekern::cuda
