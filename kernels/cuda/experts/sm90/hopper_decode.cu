// Hopper's usual build of the decode kernel.
#include "kernels/cuda/experts/sm90/decode_sums.cuh"

namespace moekern::cuda::sm90 {

decode::Build decode_build() { return decode::decode<HopperSums>; }

} // namespace moekern::cuda::sm90
