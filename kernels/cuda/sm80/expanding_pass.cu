// Apart from pass.cu, so that the two compile side by side.
#include "kernels/cuda/sm80/pass.cuh"

namespace moekern::cuda::sm80 {

Kernel expanding_kernel(Feed feed, int variant) {
  return feed == Feed::packed ? kernel_of<Feed::packed>(variant)
                              : kernel_of<Feed::widened>(variant);
}

} // namespace moekern::cuda::sm80
