// Hopper's kernel set: it turns each launch of a plan into its kernel's parameters.
#include "kernels/cuda/experts/kernel_set.h"

#include "kernels/cuda/experts/decode/decode.h"
#include "kernels/cuda/experts/sm80/gemm.h"
#include "kernels/cuda/experts/sm90/decode_dequant/decode_dequant.h"
#include "kernels/cuda/experts/sm90/linear/linear.h"
#include "kernels/cuda/experts/sm90/plan.h"
#include "kernels/cuda/experts/sm90/tensor_maps.h"

namespace moekern::cuda::sm90 {
namespace {

constexpr int kIdleBytes = 10 << 20; // what memory can fetch while the sort runs

class HopperExperts final : public Experts {
public:
  HopperExperts(const Device &device, const LayerSetup &layer)
      : device_(device), layer_(layer), sms_(device.info().workers),
        main_bank_(std::max(layer.shape.main_bank, 0)),
        up_guess_(guess_weights(layer.spec.banks[0].up, kIdleBytes)),
        down_guess_(guess_weights(layer.spec.banks[0].down, kIdleBytes)),
        head_start_(plan_head_start(layer.spec.banks[0].up, sms_)),
        decoder_(layer,
                 layer.shape.has(Mainloop::expand) ? expanding_decode_build() : decode_build(),
                 {sms_, kMostSharedBytes}) {
    for (int index = 0; index < kMostBanks; ++index) {
      gemm_maps_[index] = make_gemm_tensor_maps(device, layer.spec.bank(index));
    }
    for (int part = 0; part < kDecodeParts; ++part) {
      const int index = part == kSharedPart ? kSharedBank : main_bank_;
      const Bank &bank = layer.spec.bank(index);
      const BankShape &shape = layer.shape.banks[index];
      if (shape.runs_only(Mainloop::dequantize)) {
        decode_maps_[part] = make_dequant_tensor_maps(device, bank);
      } else if (shape.runs_only(Mainloop::plain) || shape.runs_only(Mainloop::e4m3)) {
        decode_maps_[part] = make_fused_tensor_maps(device, bank);
      }
      decode_banks_[part] = {weights_of(bank), Activator(bank.activation), bank.input.quantization,
                             bank.input.static_scale, bank.down_input.static_scale};
    }
  }

  void plan(const Batch &batch, LayerPlan &plan) const override {
    plan_experts(layer_.shape, batch, sms_, plan);
  }

  size_t scratch_bytes(ScratchCarver carver, int tokens, int top_k) const override {
    ScratchCarver fused = carver;
    carve_fused(fused, tokens, top_k);
    const size_t decoding = decoder_.scratch_bytes(carver, tokens, top_k);
    carve_layer(carver, layer_.shape, tokens, top_k);
    return std::max({carver.bytes_needed(), fused.bytes_needed(), decoding});
  }

  void run(const Launch &launch, int earlier, const Chunk &chunk,
           const LayerScratch &scratch) const override {
    if (launch.kernel == Kernel::decode_fused) {
      decode_fused(chunk);
    } else if (launch.kernel == Kernel::decode_dequant) {
      decode_dequant(launch, chunk, scratch);
    } else if (launch.kernel == Kernel::decode) {
      decoder_.run(launch, chunk, scratch);
    } else if (launch.mainloop == Mainloop::blocks) {
      sm80::run_gemm(device_, layer_, launch, earlier, chunk, scratch, nullptr);
    } else {
      gemm(launch, earlier, chunk, scratch);
    }
  }

private:
  float *carve_fused(ScratchCarver &carver, int tokens, int top_k) const {
    return carver.take<float>(decode_activations(layer_.shape, main_bank_, tokens, top_k));
  }

  // These three are out of line, or the caller's stack would hold the parameters of all.

  [[gnu::noinline]] void decode_fused(const Chunk &chunk) const {
    const LayerCall &call = chunk.call;
    const Batch &batch = chunk.batch;
    ScratchCarver carver = chunk.carver;
    const DecodeJob job{
        .input = call.input,
        .input_scales = call.input_scales,
        .output = call.output,
        .plan = *plan_decode_fused(layer_.shape, main_bank_, batch.tokens, batch.top_k, sms_),
        .meaning = layer_.spec.meaning,
        .first_expert = layer_.shape.banks[main_bank_].first_expert,
        .weighs_input = layer_.spec.weighs_input,
        .activations = carve_fused(carver, batch.tokens, batch.top_k),
        .counters = chunk.counters,
        .shared_gate = chunk.shared_gate,
        .route = chunk.route};
    launch_decode_fused(
        {job, {decode_banks_[0], decode_banks_[1]}, {decode_maps_[0], decode_maps_[1]}},
        layer_.spec.banks[main_bank_].up.dtype, chunk.stream);
  }

  [[gnu::noinline]] void decode_dequant(const Launch &launch, const Chunk &chunk,
                                        const LayerScratch &scratch) const {
    const GemmJob gemm = layer_.make_job(launch, chunk, scratch);
    const DequantJob job{
        .plan = *plan_decode_dequant(layer_.shape, chunk.batch.tokens, chunk.batch.top_k, sms_),
        .f16 = gemm.f16,
        .meaning = layer_.spec.meaning,
        .counters = chunk.counters,
        .positions = scratch.positions,
        .shared_gate = chunk.shared_gate,
        .guess = guesses_weights(gemm.routes, layer_.shape.experts) ? up_guess_ : WeightGuess{},
        .head_start = head_start_,
        .route = chunk.route,
        .banks = {layer_.make_bank(gemm, 0, chunk, scratch),
                  layer_.make_bank(gemm, kSharedBank, chunk, scratch)}};
    launch_decode_dequant({job, {decode_maps_[0], decode_maps_[1]}}, chunk.stream);
  }

  [[gnu::noinline]] void gemm(const Launch &launch, int earlier, const Chunk &chunk,
                              const LayerScratch &scratch) const {
    const LayerShape &shape = layer_.shape;
    const Batch &batch = chunk.batch;
    GemmParams params{layer_.make_job(launch, chunk, scratch)};
    params.queue.next_work += earlier;
    params.down_output = make_output_tensor_map(device_, scratch.outputs);
    params.bank_count = 0;
    int columns = 0;
    bool lossless = true;
    // The shared expert's tiles are the longest as a rule, so they go first.
    for (int place = 0; place < kMostBanks; ++place) {
      const int index = (kSharedBank + place) % kMostBanks;
      if (holds(launch.passes[kGateUp] | launch.passes[kDown], index)) {
        params.maps[params.bank_count] = gemm_maps_[index];
        GemmBank &bank = params.banks[params.bank_count++];
        bank = layer_.make_bank(params, index, chunk, scratch);
        for (const int pass : {kGateUp, kDown}) {
          bank.passes[pass].columns *= holds(launch.passes[pass], index) ? 1 : 0;
          columns += bank.passes[pass].columns;
          lossless &= bank.passes[pass].columns == 0 ||
                      bank.passes[pass].format.layout == layouts::kLossless;
        }
      }
    }
    params.plan = plan_gemm(launch.mainloop, batch.likely_routes, shape.experts, shape.hidden,
                            columns, sms_, std::max(params.routes, batch.shared_tokens), lossless);
    if (earlier < 2 && chunk.stream.kernels.pdl() && !device_.spares_sms() &&
        launches_shared_alone(shape, batch)) {
      params.plan.overlap = earlier == 0 ? Overlap::first : Overlap::second;
    }
    if (params.plan.overlap == Overlap::first) { // more blocks would only wait for gate/up
      const int tiles = tiles_for(batch.shared_tokens) * params.banks[0].passes[kGateUp].columns;
      params.plan.blocks = std::min(params.plan.blocks, round_up(tiles, 2));
    } else if (earlier == 0 && guesses_weights(batch.likely_routes, shape.experts)) {
      params.guess = down_guess_;
    }
    launch_gemm(launch.mainloop, params, chunk.stream);
  }

  std::array<BankMaps, kMostBanks> gemm_maps_{};
  std::array<BankMaps, kDecodeParts> decode_maps_{}; // for the kernel that suits each part
  std::array<DecodeBank, kDecodeParts> decode_banks_{};
  const Device &device_;
  const LayerSetup &layer_;
  int sms_;
  int main_bank_;
  WeightGuess up_guess_, down_guess_;
  HeadStart head_start_;
  decode::Decoder decoder_;
};

class HopperKernels final : public KernelSet {
public:
  explicit HopperKernels(const Device &device) : device_(device) {}

  std::string name() const override { return "sm_90a"; }

  std::unique_ptr<Experts> prepare(const LayerSetup &layer) const override {
    return std::make_unique<HopperExperts>(device_, layer);
  }

  size_t scratch_bytes(ScratchCarver carver, const GemmCall & /*call*/) const override {
    return carver.bytes_needed();
  }

  void run(const GemmStage &stage, ScratchCarver /*carver*/, Counters *counters,
           const Stream &stream) const override {
    if (stage.bank.passes[stage.pass].mainloop == Mainloop::blocks) {
      sm80::run_gemm(device_, stage, nullptr, counters, stream);
    } else {
      gemm(stage, stream);
    }
  }

  void run_planned(const LinearCall &call, const linear::Plan &usual,
                   const Stream &stream) const override {
    if (const auto plan = plan_linear(call, device_.info().workers, usual.cycles)) {
      launch_linear(call, *plan, device_, stream);
    } else {
      KernelSet::run_planned(call, usual, stream);
    }
  }

private:
  // Out of line, or the stack would hold the parameters of both GEMMs.
  [[gnu::noinline]] void gemm(const GemmStage &stage, const Stream &stream) const {
    const Pass &pass = stage.bank.passes[stage.pass];
    GemmParams params{stage.job, {stage.bank}, {}, {make_gemm_tensor_maps(device_, stage.weights)}};
    params.plan =
        plan_gemm(pass.mainloop, params.routes, stage.experts, pass.channels, pass.columns,
                  device_.info().workers, 0, pass.format.layout == layouts::kLossless);
    launch_gemm(pass.mainloop, params, stream);
  }

  const Device &device_;
};

} // namespace

std::unique_ptr<KernelSet> load_kernel_set(const Device &device, Kernels &kernels) {
  load_gemm_kernels(kernels);
  sm90::load_linear_kernels(kernels);
  load_decode_fused_kernels(kernels);
  load_decode_dequant_kernel(kernels);
  sm80::load_gemm_kernels(kernels, sm80::WeightKind::blocks);
  kernels.load(expanding_decode_build(), kMostSharedBytes);
  decode::load_builds(kernels, decode_build(), kMostSharedBytes);
  return std::make_unique<HopperKernels>(device);
}

} // namespace moekern::cuda::sm90
