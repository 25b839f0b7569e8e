// The build of the grouped GEMM for four-bit weights with e4m3 activations.
#include "kernels/cuda/experts/sm90/gemm/kernel.cuh"

namespace moekern::cuda::sm90 {

GemmKernel expand_gemm() { return grouped_gemm<kExpanded, GemmParams>; }

} // namespace moekern::cuda::sm90
