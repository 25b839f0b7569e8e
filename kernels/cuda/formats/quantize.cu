#include "kernels/cuda/formats/formats.h"
#include "kernels/cuda/formats/quantize.cuh"

namespace moekern::cuda {
namespace {

constexpr int kFewestWarps = 4;
constexpr int kMostWarps = 32;

template <bool kRecipes>
__global__ void __launch_bounds__((kRecipes ? kMostWarps : kFewestWarps) * kWarpSize)
    quantize(const __grid_constant__ QuantizeCall call) {
  allow_next_kernel();
  warm_up(call);
  wait_for_previous_kernel();
  quantize_in_block<kRecipes>(call, static_cast<int>(blockIdx.x));
}

} // namespace

const void *sample_kernel() { return reinterpret_cast<const void *>(quantize<false>); }

void load_quantize_kernel(Kernels &kernels) {
  kernels.load(quantize<false>);
  kernels.load(quantize<true>);
}

void launch_quantize(const QuantizeCall &call, const Stream &stream) {
  const int team = scales_whole_rows(call) ? std::min(pieces_per_row(call), int{kMostWarps}) : 1;
  const int warps = round_up(kFewestWarps, team);
  launch(needs_recipes(call) ? quantize<true> : quantize<false>,
         {.blocks = quantize_blocks(call, warps), .threads = warps * kWarpSize}, stream, call);
}

} // namespace moekern::cuda
