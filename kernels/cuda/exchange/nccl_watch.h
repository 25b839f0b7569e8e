// How the host learns that the GPU is stuck in a transfer, also in the replay of a graph.
#pragma once

#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda::nccl {

// In mapped host memory, where only loads and stores are atomic between the GPU and the host.
struct Watch {
  int inside = 0; // a transfer; written by the GPU
  int seen = 0;  // set by the host and cleared by the GPU; while it stays, the transfer is the same
  int error = 0; // the first, written by the host: an ncclResult_t, or ETIMEDOUT
};

void load_marks(Kernels &kernels);
void launch_enter(Watch *watch, const Stream &stream);
// Also sets `*failed` to 1, if it is 0 and there is an error.
void launch_leave(Watch *watch, int *failed, const Stream &stream);

// Device memory that lasts as long as the current context and whose contents mean nothing.
constexpr size_t kSpareBytes = 256;
std::byte *spare_bytes();

} // namespace moekern::cuda::nccl
