// The build of the decode kernel for layers with blocks, and perhaps plain weights. Every kernel
// set has the same bits for those, and so shares it.
#include "kernels/cuda/experts/decode/kernel.cuh"

namespace moekern::cuda::decode {
namespace {

struct BlockSums {
  static constexpr int kColumns = kGroup;
  static constexpr Mainloop kMainloop = Mainloop::blocks;
  static constexpr int kPanelsAtOnce = 1;
};

} // namespace

Build blocks_build() { return decode<BlockSums>; }

} // namespace moekern::cuda::decode
