// The kernels before and after each of NCCL's. Neither lets the next one start early.
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/exchange/nccl_watch.h"

namespace moekern::cuda::nccl {
namespace {

struct MarkParams {
  volatile Watch *watch;
  int inside;
  int *failed; // may be null
};

__device__ uint4 spare[kSpareBytes / sizeof(uint4)];

// The host writes the error before it aborts a transfer, so the mark after that one finds it.
__global__ void mark(const __grid_constant__ MarkParams params) {
  wait_for_previous_kernel();
  params.watch->seen = 0;
  params.watch->inside = params.inside;
  if (params.failed != nullptr && params.watch->error != 0) {
    atomicCAS(params.failed, 0, 1);
  }
}

} // namespace

void load_marks(Kernels &kernels) { kernels.load(mark); }

void launch_enter(Watch *watch, const Stream &stream) {
  launch(mark, {.threads = 1}, stream, {watch, 1, nullptr});
}

void launch_leave(Watch *watch, int *failed, const Stream &stream) {
  launch(mark, {.threads = 1}, stream, {watch, 0, failed});
}

std::byte *spare_bytes() {
  void *address = nullptr;
  check(cudaGetSymbolAddress(&address, spare), "finding device memory");
  return static_cast<std::byte *>(address);
}

} // namespace moekern::cuda::nccl
