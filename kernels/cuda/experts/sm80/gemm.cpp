#include "kernels/cuda/experts/sm80/gemm.h"

namespace moekern::cuda::sm80 {

Launcher::Launcher(const Device &device, const GemmJob &job, float *spill, Counters *counters,
                   const Stream &stream)
    : params_{.job = job, .spares_sms = device.spares_sms()}, sms_(device.info().workers),
      stream_(stream) {
  params_.spill = spill;
  params_.arrivals = counters->arrivals;
}

void Launcher::run(const GemmBank &passes, int pass, const Load &load) {
  params_.converts_scales = false;
  for (int box = 0; box < 2; ++box) {
    params_.boxes[box] = passes.weights.at(pass == kDown ? kDownMatrix : box);
    params_.converts_scales |= params_.boxes[box].scales.dtype != DType::f32;
  }
  params_.pass = passes.passes[pass];
  if (pass == kDown) {
    params_.pass.output.data = params_.pass.output.row(passes.first_output_row);
  }
  params_.plan =
      plan_pass(params_.pass, kind_of(passes.mainloop, params_.pass.format, params_.job.f16), load,
                sms_, params_.spares_sms);
  params_.list = passes.list;
  params_.first_expert = passes.first_expert;
  params_.raster_group = passes.raster_group;
  params_.activates = pass == kGateUp;
  params_.activator = passes.activator;
  for (int &skipped = params_.skipped_tiles = 0; skipped < load.listed; skipped += kMostTiles) {
    launch_pass(params_, stream_);
    params_.follows_pass = true;
  }
}

} // namespace moekern::cuda::sm80
