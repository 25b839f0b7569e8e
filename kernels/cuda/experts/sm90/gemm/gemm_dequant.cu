// The grouped GEMM for dequantised weights, apart so that it compiles beside the others.
#include "kernels/cuda/experts/sm90/gemm/kernel.cuh"

namespace moekern::cuda::sm90 {

GemmKernel dequant_gemm() { return grouped_gemm<kDequantized, GemmParams>; }

} // namespace moekern::cuda::sm90
