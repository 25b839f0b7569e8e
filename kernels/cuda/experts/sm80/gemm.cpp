#include "kernels/cuda/experts/sm80/gemm.h"

#include "kernels/cuda/experts/sm80/pass.h"

namespace moekern::cuda::sm80 {
namespace {

// `params` has what the passes of a job share.
void run_pass(Params params, const GemmBank &bank, int pass, const Load &load, const Device &device,
              const Stream &stream) {
  for (int box = 0; box < 2; ++box) {
    params.boxes[box] = bank.weights.at(pass == kDown ? kDownMatrix : box);
    params.converts_scales |= params.boxes[box].scales.dtype != DType::f32;
  }
  params.pass = bank.passes[pass];
  if (pass == kDown) {
    params.pass.output.data = params.pass.output.row(bank.first_output_row);
  }
  params.spares_sms = device.spares_sms();
  params.plan = plan_pass(params.pass, kind_of(params.pass, params.job.f16), load,
                          device.info().workers, params.spares_sms);
  if (params.plan.kind == WeightKind::blocks) {
    const IntegerBlocks blocks = blocks_of(params.pass.format.layout);
    params.chunks = gemm_chunks_of(blocks);
    params.row_bytes = row_bytes_of(blocks, params.pass.input.row_bytes / size_of(DType::bf16));
  }
  params.list = bank.list;
  params.first_expert = bank.first_expert;
  params.raster_group = bank.raster_group;
  params.activates = pass == kGateUp;
  params.activator = bank.activator;
  for (; params.skipped_tiles < load.listed; params.skipped_tiles += kMostTiles) {
    launch_pass(params, stream);
    params.follows_pass = true;
  }
}

} // namespace

// Out of line, or the caller's stack would hold these parameters beside those of other kernels.
[[gnu::noinline]] void run_gemm(const Device &device, const LayerSetup &layer, const Launch &launch,
                                int earlier, const Chunk &chunk, const LayerScratch &scratch,
                                float *spill) {
  const int pass = launch.passes[kGateUp] != 0 ? kGateUp : kDown;
  const int index = std::countr_zero(launch.passes[pass]);
  const Params params{.job = layer.make_job(launch, chunk, scratch),
                      .follows_pass = earlier > 0,
                      .spill = spill,
                      .arrivals = chunk.counters->arrivals};
  run_pass(params, layer.make_bank(params.job, index, chunk, scratch), pass,
           load_of(layer.shape, chunk.batch, index), device, chunk.stream);
}

void run_gemm(const Device &device, const GemmStage &stage, float *spill, Counters *counters,
              const Stream &stream) {
  const int routes = stage.job.routes;
  run_pass({.job = stage.job, .spill = spill, .arrivals = counters->arrivals}, stage.bank,
           stage.pass,
           {routes, stage.experts, most_tiles(routes, stage.experts), stage.most_listed}, device,
           stream);
}

} // namespace moekern::cuda::sm80
