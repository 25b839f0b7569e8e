// Chooses and launches a build of the grouped GEMM.
#include "kernels/cuda/experts/passes.h"
#include "kernels/cuda/experts/sm90/gemm/kernel.cuh"

namespace moekern::cuda::sm90 {
namespace {

template <class Params> auto kernel_for(Mainloop mainloop) {
  return mainloop == Mainloop::e4m3 ? grouped_gemm<DType::e4m3, Params>
                                    : grouped_gemm<DType::bf16, Params>;
}

GemmKernel recipe_kernel_for(Mainloop mainloop, bool f16) {
  switch (mainloop) {
  case Mainloop::plain:
  case Mainloop::blocks: // which the portable GEMM runs
    break;
  case Mainloop::e4m3:
    return kernel_for<GemmParams>(mainloop);
  case Mainloop::dequantize:
    return dequant_gemm();
  case Mainloop::expand:
    return expand_gemm();
  }
  return f16 ? grouped_gemm<DType::f16, GemmParams> : kernel_for<GemmParams>(mainloop);
}

} // namespace

void load_gemm_kernels(Kernels &kernels) {
  for (const Mainloop mainloop : {Mainloop::plain, Mainloop::e4m3}) {
    kernels.load(kernel_for<SimpleGemmParams>(mainloop), sizeof(GemmShared));
    kernels.load(kernel_for<GemmParams>(mainloop), sizeof(GemmShared));
  }
  kernels.load(recipe_kernel_for(Mainloop::plain, true), sizeof(GemmShared));
  kernels.load(dequant_gemm(), sizeof(GemmShared));
  kernels.load(expand_gemm(), sizeof(GemmShared));
}

void launch_gemm(Mainloop mainloop, const GemmParams &params, const Stream &stream) {
  const Grid grid{.blocks = params.plan.blocks,
                  .threads = kGemmThreads,
                  .shared_bytes = sizeof(GemmShared),
                  .cluster = params.plan.paired ? 2 : 1};
  if (mainloop == Mainloop::dequantize || mainloop == Mainloop::expand ||
      has_recipe(params, params.banks[0])) {
    launch(recipe_kernel_for(mainloop, params.f16), grid, stream, params);
  } else {
    launch(kernel_for<SimpleGemmParams>(mainloop), grid, stream,
           {params, {params.banks[0]}, params.down_output, {params.maps[0]}});
  }
}

} // namespace moekern::cuda::sm90
