// The host's view of the portable GEMM's kernels. A launch runs one pass of one bank.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/sm80/plan.h"

namespace moekern::cuda::sm80 {

// The matrix that one of a block's two boxes comes from.
struct BoxSource {
  const char *data = nullptr;
  int64_t expert_stride = 0; // bytes
  int row_stride = 0;        // bytes; the header keeps it below 2^31
  WeightTerms terms;
};

struct Params {
  GemmJob job;
  Pass pass;
  Plan plan;
  BoxSource boxes[2];
  int list = 0;
  int skipped_tiles = 0; // which earlier launches took
  int first_expert = 0;
  int band = 1;
  bool activates = false;
  Activator activator;
  // The launch before this one is the same job's. It lets this one start only once the list and the
  // weights are final, so those may be read before the wait for it.
  bool follows_pass = false;
  bool spares_sms = false;
  float *spill = nullptr; // as the rows of the output, but dense
  int *arrivals = nullptr;
};

void load_gemm_kernels(Kernels &kernels);
void launch_pass(const Params &params, DType weights, const Stream &stream);

} // namespace moekern::cuda::sm80
