// The layer on a GPU is one launch for a few routes, and else as a rule three: route, quantise and
// sort; both GEMMs; combine.
#include "kernels/cuda/layer.h"

#include "kernels/cuda/sm90/decode.h"
#include "kernels/cuda/sm90/passes.h"
#include "kernels/cuda/stages.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

LayerShape shape_of(const Matrix &gate) { return {gate.dtype, gate.experts, gate.cols, gate.rows}; }

class CudaLayer final : public LayerRunner {
public:
  CudaLayer(const Device &device, const Kernels &kernels, const LayerSpec &spec)
      : gated_(sm90::make_pass(device, spec.gate, spec.up)),
        plain_(sm90::make_pass(device, spec.down, {})),
        strips_{sm90::make_strips(device, spec.gate), sm90::make_strips(device, spec.up),
                sm90::make_strips(device, spec.down)},
        guess_(sm90::guess_weights(spec.down)), device_(device), kernels_(kernels),
        routing_(spec.routing), router_(plan_router(spec.gate.experts, spec.routing.groups)),
        shape_(shape_of(spec.gate)) {}

  size_t scratch_bytes(int tokens, int top_k) const override {
    ScratchCarver carver;
    carve_layer(carver, shape_, std::min(tokens, kMostChunkTokens), top_k);
    ScratchCarver decode_carver;
    carve_decode(decode_carver, std::min(tokens * top_k, sm90::kMostDecodeRoutes));
    return std::max(carver.bytes_needed(), decode_carver.bytes_needed());
  }

  void run(const LayerCall &call, const Resources &resources) const override {
    const Device::Scope scope(device_);
    const int tokens = call.input.rows;
    for (int first = 0, count = 0; first < tokens; first += count) {
      count = next_chunk(tokens - first, call.top_k(routing_), shape_.experts);
      const LayerCall chunk = call.slice(first, count);
      if (!run_decode(chunk, resources)) {
        run_general(chunk, resources);
      }
    }
  }

private:
  float *carve_decode(ScratchCarver &carver, int routes) const {
    return carver.take<float>(static_cast<size_t>(routes) * shape_.width);
  }

  // Returns false if the batch is not one for the decode kernel.
  bool run_decode(const LayerCall &call, const Resources &resources) const {
    Routing routing = routing_;
    routing.top_k = call.top_k(routing_);
    const std::optional<sm90::DecodePlan> plan =
        sm90::plan_decode(shape_, call.input.rows, routing.top_k, device_.info().workers);
    if (!plan || (call.logits.present() && !router_.in_registers())) {
      return false;
    }
    ScratchCarver carver(resources.scratch);
    sm90::launch_decode({call,
                         routing,
                         router_,
                         shape_,
                         *plan,
                         carve_decode(carver, plan->activations.rows),
                         &static_cast<Counters *>(resources.counters)->first,
                         {strips_[0], strips_[1], strips_[2]}},
                        Stream{kernels_, static_cast<CUstream>(resources.stream)});
    return true;
  }

  sm90::GemmParams gemm_params(const Rows &input, const LayerScratch &scratch) const {
    const Rows &outputs = scratch.outputs;
    sm90::GemmParams params{.passes = {gated_, plain_},
                            .plain_output = sm90::make_clipping_map(device_, outputs),
                            .queue = scratch.queue,
                            .sorted_routes = scratch.sorted_routes,
                            .routes = outputs.rows,
                            .plan =
                                plan_gemm(outputs.rows, shape_.experts, shape_.hidden,
                                          gated_.columns + plain_.columns, device_.info().workers)};
    sm90::Pass &gated = params.passes[sm90::kGated];
    sm90::Pass &plain = params.passes[sm90::kPlain];
    gated.input = sm90::by_route(input, scratch.input_scales, scratch.ids.cols);
    gated.output = plain.input = sm90::by_position(scratch.activations, scratch.activation_scales);
    plain.output = sm90::by_position(outputs, {});
    if (params.plan.guesses_weights) {
      params.guess = guess_;
    }
    return params;
  }

  void run_general(const LayerCall &call, const Resources &resources) const {
    const Stream stream{kernels_, static_cast<CUstream>(resources.stream)};
    const bool routes_itself = call.logits.present();
    const bool quantizes = shape_.weights == DType::e4m3;
    ScratchCarver carver(resources.scratch);
    const LayerScratch scratch = carve_layer(carver, shape_, call.input.rows, call.top_k(routing_));
    const Rows &ids = routes_itself ? scratch.ids : call.ids;
    const Rows &weights = routes_itself ? scratch.weights : call.weights;
    sm90::GemmParams gemm = gemm_params(quantizes ? scratch.input : call.input, scratch);
    // A caller's ids may name no expert, and only the combine kernel writes such a token's zeros.
    const bool combines_in_gemm = routes_itself && ids.cols == 1;
    if (combines_in_gemm) {
      gemm.route_weights = weights.row<float>(0);
      gemm.passes[sm90::kPlain].output = sm90::by_route(call.output, {}, 1);
    }

    Prelude prelude{.route = {}, .router = router_, .quantize = {}};
    if (const RouteCall route{routing_, call.logits, ids, weights}; routes_itself) {
      if (router_.in_registers()) {
        prelude.route = route;
      } else {
        launch_route(route, stream);
      }
    }
    if (quantizes) {
      prelude.quantize = {call.input, scratch.input, scratch.input_scales};
    }
    launch_sort(prelude, ids, shape_.experts,
                {scratch.sorted_routes, scratch.positions, scratch.queue},
                {scratch.span_counts, static_cast<Counters *>(resources.counters)}, stream);
    sm90::launch_gemm(gemm, shape_.weights, stream);
    if (!combines_in_gemm) {
      launch_combine({scratch.outputs, weights, {}, call.output}, scratch.positions, stream);
    }
  }

  sm90::Pass gated_;
  sm90::Pass plain_;
  std::array<sm90::WeightBox, 3> strips_;
  sm90::WeightGuess guess_;
  const Device &device_;
  const Kernels &kernels_;
  Routing routing_;
  RouterPlan router_;
  LayerShape shape_;
};

} // namespace

std::unique_ptr<LayerRunner> make_layer(const Device &device, const Kernels &kernels,
                                        const LayerSpec &spec) {
  const Device::Scope scope(device);
  return std::make_unique<CudaLayer>(device, kernels, spec);
}

} // namespace moekern::cuda
