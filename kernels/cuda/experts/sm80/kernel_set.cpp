// The kernel set for any GPU from sm_80 on.
#include "kernels/cuda/experts/kernel_set.h"

#include "kernels/cuda/experts/decode/decode.h"
#include "kernels/cuda/experts/sm80/gemm.h"

namespace moekern::cuda::sm80 {
namespace {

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
      ScratchCarver carver = chunk.carver;
      const int routes = std::max(chunk.batch.routes(), chunk.batch.shared_tokens);
      run_gemm(device_, layer_, launch, earlier, chunk, scratch,
               carve_spill(carver, routes, spill_width_));
    }
  }

private:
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
    // The spill is the last piece, so its size does not matter here.
    run_gemm(device_, stage, carve_spill(carver, 0, 0), counters, stream);
  }

private:
  const Device &device_;
};

} // namespace

std::unique_ptr<KernelSet> load_kernel_set(const Device &device, Kernels &kernels) {
  for (const WeightKind kind : kWeightKinds) {
    load_gemm_kernels(kernels, kind);
  }
  decode::load_builds(kernels, decode_build(), kPortableSharedBytes);
  return std::make_unique<PortableKernels>(device);
}

} // namespace moekern::cuda::sm80
