// The kernel set for any GPU from sm_80 on.
#include "kernels/cuda/experts/kernel_set.h"

#include "kernels/cuda/experts/decode/decode.h"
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

class PortableExperts final : public Experts {
public:
  PortableExperts(const Device &device, const LayerSetup &layer)
      : device_(device), layer_(layer),
        decoder_(layer, decode_build(), decode_room(device.info().workers)) {
    for (const BankShape &bank : layer.shape.banks) {
      spill_width_ = std::max(spill_width_, bank.scale_blocks() > 0 ? bank.width : 0);
    }
  }

  void plan(const Batch &batch, LayerPlan &plan) const override {
    plan_experts(layer_.shape, batch, device_.info().workers, plan);
  }

  size_t scratch_bytes(ScratchCarver carver, int tokens, int top_k) const override {
    const size_t decoding = decoder_.scratch_bytes(carver, tokens, top_k);
    carve_layer(carver, layer_.shape, tokens, top_k);
    carve_spill(carver, tokens * top_k, spill_width_);
    return std::max(carver.bytes_needed(), decoding);
  }

  void run(const Launch &launch, int earlier, const Chunk &chunk,
           const LayerScratch &scratch) const override {
    if (launch.kernel == moekern::Kernel::decode) {
      decoder_.run(launch, chunk, scratch);
    } else {
      gemm(launch, earlier, chunk, scratch);
    }
  }

private:
  // Out of line, or the stack would hold the parameters of both kernels.
  [[gnu::noinline]] void gemm(const Launch &launch, int earlier, const Chunk &chunk,
                              const LayerScratch &scratch) const {
    const Batch &batch = chunk.batch;
    const int pass = launch.passes[kGateUp] != 0 ? kGateUp : kDown;
    const int index = std::countr_zero(launch.passes[pass]);
    ScratchCarver carver = chunk.carver;
    const Params params{
        .job = layer_.make_job(launch, chunk, scratch),
        .follows_pass = earlier > 0,
        .spill = carve_spill(carver, std::max(batch.routes(), batch.shared_tokens), spill_width_),
        .arrivals = chunk.counters->arrivals};
    run_pass(params, layer_.make_bank(params.job, index, chunk, scratch), pass,
             load_of(layer_.shape, batch, index), device_, chunk.stream);
  }

  const Device &device_;
  const LayerSetup &layer_;
  decode::Decoder decoder_;
  int spill_width_ = 0;
};

class PortableKernels final : public KernelSet {
public:
  explicit PortableKernels(const Device &device) : device_(device) {}

  std::string name() const override {
    return "portable_sm_" + std::to_string(device_.architecture());
  }

  std::unique_ptr<Experts> prepare(const LayerSetup &layer) const override {
    return std::make_unique<PortableExperts>(device_, layer);
  }

  size_t scratch_bytes(ScratchCarver carver, const GemmCall &call) const override {
    const bool may_spill = type_of(call.output) != ActivationType::floats;
    carve_spill(carver, may_spill ? call.output.rows : 0, call.matrix.rows);
    return carver.bytes_needed();
  }

  void run(const GemmStage &stage, ScratchCarver carver, Counters *counters,
           const Stream &stream) const override {
    const int routes = stage.job.routes;
    // The spill is the last piece, so its size does not matter here.
    run_pass({.job = stage.job, .spill = carve_spill(carver, 0, 0), .arrivals = counters->arrivals},
             stage.bank, stage.pass,
             {routes, stage.experts, most_tiles(routes, stage.experts), stage.most_listed}, device_,
             stream);
  }

private:
  const Device &device_;
};

} // namespace

std::unique_ptr<KernelSet> load_kernel_set(const Device &device, Kernels &kernels) {
  load_gemm_kernels(kernels);
  kernels.load(decode_build(), kPortableSharedBytes);
  return std::make_unique<PortableKernels>(device);
}

} // namespace moekern::cuda::sm80
