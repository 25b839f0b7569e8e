// The grouped GEMM for any GPU from sm_80 on.
#pragma once

#include "kernels/cuda/experts/sm80/pass.h"
#include "kernels/cuda/runtime/device.h"

namespace moekern::cuda::sm80 {

// Launches the passes of one job, with no other kernel between them.
class Launcher {
public:
  // `spill` is from carve_spill.
  Launcher(const Device &device, const GemmJob &job, float *spill, Counters *counters,
           const Stream &stream);

  // `pass` is kGateUp or kDown.
  void run(const GemmBank &passes, int pass, const Load &load);

private:
  Params params_;
  int sms_;
  Stream stream_;
};

} // namespace moekern::cuda::sm80
