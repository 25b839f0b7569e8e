#include "kernels/cuda/combine/combine.h"
#include "kernels/cuda/combine/norm.h"
#include "kernels/cuda/exchange/exchange.h"
#include "kernels/cuda/experts/passes.h"
#include "kernels/cuda/layer/layer.h"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/runtime/counter_pool.h"
#include "kernels/cuda/sort/sort.h"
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
  const ActivationFormat input{type_of(call.input)};
  Bank bank{.activation = call.activation, .input = input, .down_input = input};
  if (call.up.present()) {
    bank.gate = call.matrix;
    bank.up = call.up;
  } else {
    (call.activation.present() ? bank.up : bank.down) = call.matrix;
  }
  return bank;
}

// The one place that chooses by architecture.
std::unique_ptr<KernelSet> load_kernel_set(const Device &device, const BackendOptions &options,
                                           Kernels &kernels) {
  if constexpr (MOEKERN_WITH_SM90) {
    if (device.architecture() == kHopper && options.kernels != MOEKERN_KERNELS_PORTABLE) {
      return sm90::load_kernel_set(device, kernels);
    }
  }
  return sm80::load_kernel_set(device, kernels);
}

class CudaBackend final : public Backend {
public:
  CudaBackend(const BackendOptions &options, CUcontext current)
      : device_(options, current), kernels_(device_.driver(), device_.architecture(), options.pdl) {
    const Device::Scope scope(device_);
    load_route_kernels(kernels_);
    load_quantize_kernel(kernels_);
    load_convert_kernels(kernels_);
    load_align_kernels(kernels_);
    load_list_tiles_kernel(kernels_);
    set_ = load_kernel_set(device_, options, kernels_);
    info_.kernels = set_->name();
    load_combine_kernels(kernels_);
    load_norm_kernel(kernels_);
    load_batched_align_kernel(kernels_);
    load_linear_kernels(kernels_);
    load_repack_kernels(kernels_);
    load_pack_kernel(kernels_);
    load_lossless_pack_kernels(kernels_);
    load_exchange_kernels(kernels_);
  }

  const BackendInfo &info() const override { return info_; }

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

  bool runs(Layout weights, ActivationType activations) const override {
    return set_->runs(weights, activations);
  }

  std::unique_ptr<LayerRunner> make_layer(const LayerSpec &spec) override {
    const Device::Scope scope(device_);
    return std::make_unique<CudaLayer>(device_, kernels_, *set_, spec);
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
    return set_->scratch_bytes(carver, call);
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

  void convert(const ConvertCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_convert(call, on(stream));
  }

  void gemm(const GemmCall &call, const Resources &resources) override {
    const Device::Scope scope(device_);
    const Stream stream = on(resources.stream);
    const int experts = call.matrix.experts;
    ScratchCarver carver(resources.scratch);
    const Bank bank = bank_of(call);
    const GemmJob job{.queue = carve_gemm(carver, call),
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
    launch_list_tiles(call.alignment, experts, job.routes, job.queue, stream);
    const int most_listed = most_tiles(call.alignment.sorted_length, most_runs(call));
    set_->run({bank, job, passes, index, experts, most_listed}, carver,
              static_cast<Counters *>(resources.counters), stream);
  }

  void combine(const CombineCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_combine(call, nullptr, on(stream));
  }

  void normalize(const NormCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_norm(call, nullptr, on(stream));
  }

  void linear(const LinearCall &call, void *stream) override {
    const Device::Scope scope(device_);
    set_->run_linear(call, info().workers, on(stream));
  }

  void repack(const RepackCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_repack(call, on(stream));
  }

  void measure(const PackCall &call, int64_t *bytes, void *stream) override {
    const Device::Scope scope(device_);
    launch_measure(call, bytes, on(stream));
  }

  void pack(const PackCall &call, void *stream) override {
    const Device::Scope scope(device_);
    (call.packed.format.layout == layouts::kLossless ? launch_lossless_pack
                                                     : launch_pack)(call, on(stream));
  }

private:
  Stream on(void *stream) const { return {kernels_, static_cast<CUstream>(stream)}; }

  Device device_;
  BackendInfo info_ = device_.info();
  Kernels kernels_;
  std::unique_ptr<KernelSet> set_;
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
