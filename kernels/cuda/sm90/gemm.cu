// Chooses and launches a build of the grouped GEMM.
#include "kernels/cuda/passes.h"
#include "kernels/cuda/sm90/gemm_kernel.cuh"

namespace moekern::cuda::sm90 {
namespace {

template <class Params> auto kernel_for(Method method) {
  return method == Method::e4m3 ? grouped_gemm<DType::e4m3, Params>
                                : grouped_gemm<DType::bf16, Params>;
}

GemmKernel recipe_kernel_for(Method method, bool f16) {
  if (method == Method::expanded) {
    return expanded_gemm();
  }
  return method == Method::half && f16 ? grouped_gemm<DType::f16, GemmParams>
                                       : kernel_for<GemmParams>(method);
}

} // namespace

void load_gemm_kernels(Kernels &kernels) {
  for (const Method method : {Method::half, Method::e4m3}) {
    kernels.load(kernel_for<PlainGemmParams>(method), sizeof(GemmShared));
    kernels.load(kernel_for<GemmParams>(method), sizeof(GemmShared));
  }
  kernels.load(recipe_kernel_for(Method::half, true), sizeof(GemmShared));
  kernels.load(expanded_gemm(), sizeof(GemmShared));
}

void launch_gemm(const GemmParams &params, const Stream &stream) {
  const Method method = params.banks[0].method;
  const Grid grid{.blocks = params.plan.blocks,
                  .threads = kGemmThreads,
                  .shared_bytes = sizeof(GemmShared),
                  .cluster = params.plan.paired ? 2 : 1};
  if (has_recipe(params, params.banks[0])) {
    launch(recipe_kernel_for(method, params.f16), grid, stream, params);
  } else {
    launch(kernel_for<PlainGemmParams>(method), grid, stream,
           {params, {params.banks[0]}, params.plain_output, {params.maps[0]}});
  }
}

} // namespace moekern::cuda::sm90
