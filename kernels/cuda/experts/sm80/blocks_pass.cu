// Apart from pass.cu, so that the two compile side by side.
#include "kernels/cuda/experts/sm80/pass.cuh"

namespace moekern::cuda::sm80 {

Kernel blocks_kernel(int variant) { return kernel_of<WeightKind::blocks>(variant); }

} // namespace moekern::cuda::sm80
