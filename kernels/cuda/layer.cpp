// The layer on a GPU: route and quantise, sort, both GEMMs, combine.
#include "kernels/cuda/layer.h"

#include "kernels/cuda/sm90/passes.h"
#include "kernels/cuda/stages.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

class CudaLayer final : public LayerRunner {
public:
  CudaLayer(const Device &device, const LayerSpec &spec)
      : gated_(sm90::make_pass(device, spec.gate, spec.up)),
        plain_(sm90::make_pass(device, spec.down, {})), device_(device), routing_(spec.routing),
        shape_{spec.gate.dtype, spec.gate.experts, spec.gate.cols, spec.gate.rows} {}

  size_t scratch_bytes(int tokens, int top_k) const override {
    ScratchCarver carver(nullptr);
    carve_layer(carver, shape_, std::min(tokens, kMostChunkTokens), top_k);
    return carver.used();
  }

  void run(const LayerCall &call, const Resources &resources) const override {
    const Device::Scope scope(device_);
    const int tokens = call.input.rows;
    const int chunk = chunk_tokens(tokens);
    for (int first = 0; first < tokens; first += chunk) {
      const auto slice = [&](const Rows &rows) {
        return rows.present() ? rows.slice(first, std::min(chunk, tokens - first)) : rows;
      };
      run_chunk({slice(call.input), slice(call.output), slice(call.logits), slice(call.ids),
                 slice(call.weights)},
                resources);
    }
  }

private:
  sm90::GemmParams gemm_params(const Rows &input, const LayerScratch &scratch) const {
    const Rows &outputs = scratch.outputs;
    sm90::GemmParams params{
        .passes = {gated_, plain_},
        .plain_output = sm90::make_clipping_map(device_, outputs),
        .queue = scratch.queue,
        .sorted_routes = scratch.sorted_routes,
        .routes = outputs.rows,
        .plan = plan_gemm(outputs.rows, shape_.experts, shape_.hidden, gated_.columns + plain_.columns,
                          device_.info().workers)};
    sm90::Pass &gated = params.passes[sm90::kGated];
    sm90::Pass &plain = params.passes[sm90::kPlain];
    gated.input = sm90::by_route(input, scratch.input_scales, scratch.ids.cols);
    gated.output = plain.input = sm90::by_position(scratch.activations, scratch.activation_scales);
    plain.output = sm90::by_position(outputs, {});
    return params;
  }

  void run_chunk(const LayerCall &call, const Resources &resources) const {
    const Stream stream = device_.stream(resources.stream);
    const bool routes_itself = call.logits.present();
    const bool quantizes = shape_.weights == DType::e4m3;
    ScratchCarver carver(resources.scratch);
    const LayerScratch scratch =
        carve_layer(carver, shape_, call.input.rows, routes_itself ? routing_.top_k : call.ids.cols);
    const Rows &ids = routes_itself ? scratch.ids : call.ids;
    const Rows &weights = routes_itself ? scratch.weights : call.weights;
    const sm90::GemmParams gemm = gemm_params(quantizes ? scratch.input : call.input, scratch);

    launch_route_and_quantize(
        routes_itself ? RouteCall{routing_, call.logits, ids, weights} : RouteCall{},
        quantizes ? QuantizeCall{call.input, scratch.input, scratch.input_scales} : QuantizeCall{},
        stream);
    launch_sort(ids, shape_.experts, {scratch.sorted_routes, scratch.positions, scratch.queue},
                scratch.span_counts, stream);
    sm90::launch_gemm(gemm, shape_.weights, stream);
    launch_combine({scratch.outputs, weights, {}, call.output}, scratch.positions, stream);
  }

  sm90::Pass gated_;
  sm90::Pass plain_;
  const Device &device_;
  Routing routing_;
  LayerShape shape_;
};

} // namespace

std::unique_ptr<LayerRunner> make_layer(const Device &device, const LayerSpec &spec) {
  const Device::Scope scope(device);
  return std::make_unique<CudaLayer>(device, spec);
}

} // namespace moekern::cuda
