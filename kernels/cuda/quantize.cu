#include "kernels/cuda/quantize.cuh"
#include "kernels/cuda/stages.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps *kWarpSize)
    quantize(const __grid_constant__ QuantizeCall call) {
  allow_next_kernel();
  warm_up(call);
  wait_for_previous_kernel();
  quantize_piece<true>(call, blockIdx.x * kWarps + warp_index());
}

} // namespace

const void *sample_kernel() { return reinterpret_cast<const void *>(quantize); }

void load_quantize_kernel(Kernels &kernels) { kernels.load(quantize); }

void launch_quantize(const QuantizeCall &call, const Stream &stream) {
  launch(quantize,
         {.blocks = ceil_div(quantize_pieces(call), kWarps), .threads = kWarps * kWarpSize}, stream,
         call);
}

} // namespace moekern::cuda
