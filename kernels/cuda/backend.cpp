#include "kernels/cuda/layer.h"
#include "kernels/cuda/sm90/decode.h"
#include "kernels/cuda/sm90/passes.h"
#include "kernels/cuda/stages.h"
#include "kernels/failure.h"

namespace moekern::cuda {
namespace {

TileQueue carve_gemm(ScratchCarver &carver, const GemmCall &call) {
  return carve_tile_queue(carver, call.alignment.sorted_length, call.matrix.experts);
}

class CudaBackend final : public Backend {
public:
  explicit CudaBackend(const BackendOptions &options)
      : device_(options), kernels_(device_.driver(), options.pdl) {
    if (options.portable) {
      throw Failure(MOEKERN_STATUS_UNSUPPORTED,
                    "options.kernels is MOEKERN_KERNELS_PORTABLE, but on CUDA it must be "
                    "MOEKERN_KERNELS_BEST");
    }
    const Device::Scope scope(device_);
    load_route_kernels(kernels_);
    load_quantize_kernel(kernels_);
    load_align_kernels(kernels_);
    load_list_tiles_kernel(kernels_);
    sm90::load_gemm_kernels(kernels_);
    sm90::load_decode_kernels(kernels_);
    load_combine_kernels(kernels_);
  }

  const BackendInfo &info() const override { return device_.info(); }

  void *allocate(size_t bytes) override {
    const Device::Scope scope(device_);
    void *data = nullptr;
    check(cudaMalloc(&data, bytes), "allocating device memory");
    return data;
  }

  void release(void *data) noexcept override {
    try {
      const Device::Scope scope(device_);
      cudaFree(data);
    } catch (...) { // NOLINT(bugprone-empty-catch): the memory went with its context
    }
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

  bool can_address(const void *data) const override { return device_.can_address(data); }

  std::unique_ptr<LayerRunner> plan_layer(const LayerSpec &spec) override {
    return make_layer(device_, kernels_, spec);
  }

  size_t align_scratch_bytes(const AlignCall &call) const override {
    ScratchCarver carver;
    carve_span_counts(carver, call.experts);
    return carver.bytes_needed();
  }

  size_t gemm_scratch_bytes(const GemmCall &call) const override {
    ScratchCarver carver;
    carve_gemm(carver, call);
    return carver.bytes_needed();
  }

  void route(const RouteCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_route(call, on(stream));
  }

  void align(const AlignCall &call, const Resources &resources) override {
    const Device::Scope scope(device_);
    ScratchCarver carver(resources.scratch);
    launch_align(
        call,
        {carve_span_counts(carver, call.experts), static_cast<Counters *>(resources.counters)},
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
    sm90::GemmParams params{};
    sm90::Pass &pass = params.passes[call.up.present() ? sm90::kGated : sm90::kPlain];
    pass = sm90::make_pass(device_, call.matrix, call.up);
    pass.input = sm90::by_route(call.input, call.input_scales, call.routes_per_row);
    pass.output = sm90::by_route(call.output, call.output_scales, 1);
    params.queue = carve_gemm(carver, call);
    params.sorted_routes = call.alignment.sorted_ids;
    params.routes = call.output.rows;
    params.plan = plan_gemm(params.routes, experts, pass.channels, pass.columns, info().workers);
    launch_list_tiles(call.alignment, experts, params.routes, params.queue, stream);
    sm90::launch_gemm(params, call.matrix.dtype, stream);
  }

  void combine(const CombineCall &call, void *stream) override {
    const Device::Scope scope(device_);
    launch_combine(call, nullptr, on(stream));
  }

private:
  Stream on(void *stream) const { return {kernels_, static_cast<CUstream>(stream)}; }

  Device device_;
  Kernels kernels_;
};

} // namespace
} // namespace moekern::cuda

std::unique_ptr<moekern::Backend> moekern::make_cuda_backend(const BackendOptions &options) {
  return std::make_unique<cuda::CudaBackend>(options);
}
