#include "kernels/cuda/exchange/exchange.h"
#include "kernels/cuda/experts/sm80/gemm.h"
#include "kernels/cuda/experts/sm90/decode_dequant/decode_dequant.h"
#include "kernels/cuda/experts/sm90/decode_fused/decode_fused.h"
#include "kernels/cuda/experts/sm90/tensor_maps.h"
#include "kernels/cuda/layer/layer.h"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/runtime/counter_pool.h"
#include "kernels/cuda/stages.h"
#include "kernels/failure.h"
#include "kernels/host/threads.h"

namespace moekern::cuda {
namespace {

// The most runs of blocks that launch_list_tiles lists.
int most_runs(const GemmCall &call) {
  return std::min(ceil_div(call.alignment.sorted_length, call.alignment.block_size),
                  call.matrix.experts + call.output.rows);
}

TileQueue carve_gemm(ScratchCarver &carver, const GemmCall &call) {
  TileQueue queue = carve_tile_queue(carver, call.alignment.sorted_length, most_runs(call));
  queue.bank_ends[0] = call.matrix.experts;
  return queue;
}

// A GEMM with an activation is a bank's first pass, and one without is its second.
Bank bank_of(const GemmCall &call) {
  Bank bank{.activation = call.activation,
            .quantization =
                call.input.dtype == DType::e4m3 ? call.quantization : Quantization::none};
  if (call.up.present()) {
    bank.gate = call.matrix;
    bank.up = call.up;
  } else {
    (call.activation.present() ? bank.up : bank.down) = call.matrix;
  }
  return bank;
}

class CudaBackend final : public Backend {
public:
  CudaBackend(const BackendOptions &options, CUcontext current)
      : device_(options, current), kernels_(device_.driver(), device_.architecture(), options.pdl) {
    const Device::Scope scope(device_);
    load_route_kernels(kernels_);
    load_quantize_kernel(kernels_);
    load_align_kernels(kernels_);
    load_list_tiles_kernel(kernels_);
    if (!device_.runs_hopper_kernels()) {
      sm80::load_gemm_kernels(kernels_);
    } else if constexpr (kHasHopperKernels) {
      sm90::load_gemm_kernels(kernels_);
      sm90::load_decode_fused_kernels(kernels_);
      sm90::load_decode_dequant_kernel(kernels_);
    }
    load_combine_kernels(kernels_);
    load_batched_align_kernel(kernels_);
    load_linear_kernels(kernels_);
    load_repack_kernels(kernels_);
    load_pack_kernel(kernels_);
    load_exchange_kernels(kernels_);
  }

  const BackendInfo &info() const override { return device_.info(); }

  void *allocate(size_t bytes) override {
    const Device::Scope scope(device_);
    void *data = nullptr;
    check(cudaMalloc(&data, bytes), "allocating device memory");
    return data;
  }

  void release(void *data) noexcept override {
    release_on(device_, [data] { cudaFree(data); });
  }

  void copy(void *destination, const void *source, size_t bytes, void *stream) override {
    const Device::Scope scope(device_);
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault,
                          static_cast<CUstream>(stream)),
          "copying");
    synchronize(stream);
  }

  void synchronize(void *stream) override {
    const Device::Scope scope(device_);
    check(cudaStreamSynchronize(static_cast<CUstream>(stream)), "waiting for the stream");
  }

  std::shared_ptr<void> lend_counters() override { return counters_.lend(); }

  bool can_address(const void *data) const override { return device_.can_address(data); }

  std::unique_ptr<LayerRunner> plan_layer(const LayerSpec &spec) override {
    return make_layer(device_, kernels_, spec);
  }

  std::unique_ptr<Exchanger> make_exchanger(const ExchangeOptions &options) override {
    return on_own_thread(
        [&] { return cuda::make_exchanger(device_, kernels_, exports_, options); });
  }

  size_t align_scratch_bytes(const AlignCall &call) const override {
    ScratchCarver carver;
    carve_span_counts(carver, call.meaning.experts);
    return carver.bytes_needed();
  }

  size_t gemm_scratch_bytes(const GemmCall &call) const override {
    ScratchCarver carver;
    carve_gemm(carver, call);
    carve_spill(carver, call);
    return carver.bytes_needed();
  }

  void route(const RouteCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_route(make_route_job(call, plan_router(call.routing, call.logits.cols)), on(stream));
  }

  void align(const AlignCall &call, const Resources &resources) override {
    const Device::Scope scope(device_);
    if (call.counts.present()) {
      launch_batched_align(call, on(resources.stream));
      return;
    }
    ScratchCarver carver(resources.scratch);
    launch_align(call,
                 {carve_span_counts(carver, call.meaning.experts),
                  static_cast<Counters *>(resources.counters)},
                 on(resources.stream));
  }

  void quantize(const QuantizeCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_quantize(call, on(stream));
  }

  void gemm(const GemmCall &call, const Resources &resources) override {
    const Device::Scope scope(device_);
    const Stream stream = on(resources.stream);
    const int experts = call.matrix.experts;
    ScratchCarver carver(resources.scratch);
    const Bank bank = bank_of(call);
    GemmJob job{.queue = carve_gemm(carver, call),
                .sorted_routes = call.alignment.sorted_ids,
                .routes = call.output.rows,
                .f16 = call.input.dtype == DType::f16 || call.output.dtype == DType::f16,
                .route_weights = call.route_weights,
                .row_of_weight = Divider(call.routes_per_row)};
    GemmBank passes = make_passes(bank);
    passes.raster_group = plan_raster_group(job.routes, experts);
    const int index = bank.present() ? kGateUp : kDown;
    Pass &pass = passes.passes[index];
    if (call.route_weights.present()) {
      pass.weigh(call.weighs_after_bias ? Weighing::after_bias : Weighing::before_bias);
    }
    pass.input = by_route({call.input, call.input_scales, call.input_scale, pass.first_col},
                          call.routes_per_row);
    pass.output = by_route(
        {call.output, call.output_scales, call.output_scale, pass.first_row, call.quantization}, 1);
    if (!device_.runs_hopper_kernels()) {
      const sm80::Load load{job.routes, experts, most_tiles(job.routes, experts),
                            most_tiles(call.alignment.sorted_length, most_runs(call))};
      launch_list_tiles(call.alignment, experts, job.routes, job.queue, stream);
      sm80::Launcher(device_, job, carve_spill(carver, call),
                     static_cast<Counters *>(resources.counters), stream)
          .run(passes, index, load);
    } else if constexpr (kHasHopperKernels) {
      job.plan = plan_gemm(passes.mainloop, job.routes, experts, pass.channels, pass.columns,
                           info().workers);
      const sm90::GemmParams params{
          job, {passes}, {}, {sm90::make_gemm_tensor_maps(device_, bank)}};
      launch_list_tiles(call.alignment, experts, job.routes, job.queue, stream);
      sm90::launch_gemm(params, stream);
    }
  }

  void combine(const CombineCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_combine(call, nullptr, on(stream));
  }

  void linear(const LinearCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_linear(call, info().workers, on(stream));
  }

  void repack(const RepackCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_repack(call, on(stream));
  }

  void pack(const PackCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_pack(call, on(stream));
  }

private:
  float *carve_spill(ScratchCarver &carver, const GemmCall &call) const {
    const bool may_spill = !device_.runs_hopper_kernels() && call.output.dtype == DType::e4m3;
    return sm80::carve_spill(carver, may_spill ? call.output.rows : 0, call.matrix.rows);
  }

  Stream on(void *stream) const { return {kernels_, static_cast<CUstream>(stream)}; }

  Device device_;
  Kernels kernels_;
  CounterPool counters_{device_};
  Exports exports_{device_};
};

} // namespace
} // namespace moekern::cuda

std::unique_ptr<moekern::Backend> moekern::make_cuda_backend(const BackendOptions &options) {
  try {
    CUcontext current = cuda::current_context();
    return on_own_thread([&] { return std::make_unique<cuda::CudaBackend>(options, current); });
  } catch (const std::system_error &error) {
    throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                  std::string("CUDA needs threads, but none will start: ") + error.what());
  }
}
