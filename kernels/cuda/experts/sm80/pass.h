// The host's view of the portable GEMM's kernels. A launch runs one pass of one bank.
#pragma once

#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda::sm80 {

struct Params {
  GemmJob job;
  Pass pass;
  Plan plan;
  Weights boxes[2];
  bool converts_scales = false; // the weights' are absent or not f32, and so cannot be copied
  int list = 0;
  int skipped_tiles = 0; // which earlier launches took
  int first_expert = 0;
  int raster_group = 1;
  bool activates = false;
  Activator activator;
  // The launch before this one is the same job's. It lets this one start only once the list and the
  // weights are final, so those may be read before the wait for it.
  bool follows_pass = false;
  bool spares_sms = false;
  float *spill = nullptr; // as the rows of the output, but dense
  int *arrivals = nullptr;
  Chunks chunks{};   // of blocks
  int row_bytes = 0; // likewise
};

using Kernel = void (*)(Params);

Kernel dequant_kernel(WeightKind kind, int variant);
Kernel blocks_kernel(int variant);

void launch_pass(const Params &params, const Stream &stream);

} // namespace moekern::cuda::sm80
