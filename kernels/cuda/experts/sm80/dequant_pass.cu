// Apart from pass.cu, so that the two compile side by side.
#include "kernels/cuda/experts/sm80/pass.cuh"

namespace moekern::cuda::sm80 {

Kernel dequant_kernel(WeightKind kind, int variant) {
  return kind == WeightKind::packed ? kernel_of<WeightKind::packed>(variant)
         : kind == WeightKind::wide ? kernel_of<WeightKind::wide>(variant)
                                    : kernel_of<WeightKind::widened>(variant);
}

} // namespace moekern::cuda::sm80
