#include "kernels/cuda/runtime/memory.h"

#include <cstring>

namespace moekern::cuda {
namespace {

Memory own(const Device &device, void *data, cudaError_t (*release)(void *)) {
  return {static_cast<std::byte *>(data),
          [&device, release](std::byte *held) { release_on(device, [&] { release(held); }); }};
}

template <class Start> void fill_with(const Start &start) {
  const OwnStream stream = make_stream();
  check(start(stream.get()), "clearing device memory");
  check(cudaStreamSynchronize(stream.get()), "clearing device memory");
}

} // namespace

Memory allocate_on_device(const Device &device, size_t bytes) {
  void *data = nullptr;
  check(cudaMalloc(&data, bytes),
        ("allocating " + std::to_string(bytes) + " bytes of device memory").c_str());
  Memory memory = own(device, data, cudaFree);
  fill_with([&](cudaStream_t stream) { return cudaMemsetAsync(data, 0, bytes, stream); });
  return memory;
}

Memory allocate_mapped(const Device &device, size_t bytes) {
  void *data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "allocating mapped host memory");
  std::memset(data, 0, bytes);
  return own(device, data, cudaFreeHost);
}

void fill_now(const Rows &rows, int byte) {
  const size_t size = size_of(rows.dtype);
  fill_with([&](cudaStream_t stream) {
    return cudaMemset2DAsync(rows.data, rows.stride * size, byte, rows.cols * size, rows.rows,
                             stream);
  });
}

OwnStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

OwnEvent make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

} // namespace moekern::cuda
