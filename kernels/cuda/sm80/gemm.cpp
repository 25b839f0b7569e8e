#include "kernels/cuda/sm80/gemm.h"

#include "kernels/cuda/passes.h"

namespace moekern::cuda::sm80 {

Launcher::Launcher(const Device &device, const GemmJob &job, float *spill, Counters *counters,
                   const Stream &stream)
    : params_{.job = job, .spares_sms = device.spares_sms()}, sms_(device.info().workers),
      stream_(stream) {
  params_.spill = spill;
  params_.arrivals = counters->arrivals;
}

void Launcher::run(const Bank &bank, const GemmBank &passes, int pass, const Load &load) {
  const auto matrices = matrices_of(bank);
  const DType weights = matrices.at(pass == kPlain ? kDown : 0)->dtype;
  for (int box = 0; box < 2; ++box) {
    const int index = pass == kPlain ? kDown : box;
    const Matrix &matrix = *matrices.at(index);
    params_.boxes[box] = {
        static_cast<const char *>(matrix.data), matrix.expert_stride * size_of(weights),
        static_cast<int>(matrix.row_stride * size_of(weights)), passes.terms.at(index)};
  }
  params_.pass = passes.passes[pass];
  if (pass == kPlain) {
    params_.pass.output.data = params_.pass.output.row(passes.first_output_row);
  }
  params_.plan = plan_pass(params_.pass, weights, load, sms_, params_.spares_sms);
  params_.list = passes.list;
  params_.first_expert = passes.first_expert;
  params_.band = passes.band;
  params_.activates = pass == kActivated;
  params_.activator = passes.activator;
  for (int &skipped = params_.skipped_tiles = 0; skipped < load.listed; skipped += kMostTiles) {
    launch_pass(params_, weights, stream_);
    params_.follows_pass = true;
  }
}

} // namespace moekern::cuda::sm80
