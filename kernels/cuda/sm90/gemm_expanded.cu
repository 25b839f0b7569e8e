// The grouped GEMM for expanded weights, apart so that it compiles beside the others.
#include "kernels/cuda/sm90/gemm_kernel.cuh"

namespace moekern::cuda::sm90 {

GemmKernel expanded_gemm() { return grouped_gemm<kExpanded, GemmParams>; }

} // namespace moekern::cuda::sm90
