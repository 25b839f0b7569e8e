// The layer on a GPU: the router's GEMM, if any, and then one of two ways to run the rest.
#include "kernels/cuda/layer/layer.h"

#include "kernels/cuda/linear/linear.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

LayerShape shape_of(const LayerSpec &spec) {
  LayerShape shape{spec.hidden(), spec.meaning.experts, spec.router.rows};
  for (int index = 0; index < kMostBanks; ++index) {
    const Bank &bank = bank_at(spec, index);
    int alike = 0;
    while (bank_at(spec, alike).quantization != bank.quantization ||
           bank_at(spec, alike).input_scale != bank.input_scale) {
      ++alike;
    }
    shape.banks[index] = {mainloop_of(bank),   bank.up.experts, bank.up.rows,
                          bank.gate.present(), alike,           bank.up.first_row,
                          bank.quantization};
  }
  return shape;
}

} // namespace

CudaLayer::CudaLayer(const Device &device, const Kernels &kernels, const LayerSpec &spec)
    : layer_{device, spec, shape_of(spec)}, general_(layer_), decode_(layer_), kernels_(kernels),
      router_(plan_router(spec.routing, spec.logit_count)) {}

size_t CudaLayer::scratch_bytes(int tokens, int top_k) const {
  tokens = std::min(tokens, kMostChunkTokens);
  ScratchCarver general;
  carve_routing(general, layer_.shape, tokens, top_k);
  ScratchCarver decode = general;
  carve_layer(general, layer_.shape, tokens, top_k);
  general_.carve_spill(general, tokens * top_k);
  decode_.carve(decode, tokens, top_k);
  return std::max(general.bytes_needed(), decode.bytes_needed());
}

void CudaLayer::run(const LayerCall &call, const Resources &resources) const {
  const Device::Scope scope(layer_.device);
  const int tokens = call.input.rows;
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = next_chunk(tokens - first, call.top_k(layer_.spec.routing), layer_.shape.experts);
    Chunk chunk{.call = call.slice(first, count),
                .carver = ScratchCarver(resources.scratch),
                .counters = static_cast<Counters *>(resources.counters),
                .stream = {kernels_, static_cast<CUstream>(resources.stream)}};
    begin_routing(chunk);
    if (!decode_.run(chunk)) {
      general_.run(chunk);
    }
  }
}

void CudaLayer::begin_routing(Chunk &chunk) const {
  const LayerSpec &spec = layer_.spec;
  const LayerCall &call = chunk.call;
  const int top_k = call.top_k(spec.routing);
  const RoutingScratch scratch = carve_routing(chunk.carver, layer_.shape, call.input.rows, top_k);
  if (spec.shared_gate != nullptr) {
    chunk.shared_gate = {call.input, spec.shared_gate, scratch.shared_weights};
    chunk.shared_weights = scratch.shared_weights;
  }
  Rows ids = call.ids;
  Rows weights = call.weights;
  if (!ids.present() && call.input.rows == 0) {
    ids = scratch.ids;
    weights = scratch.weights;
  } else if (!ids.present()) {
    Rows logits = call.logits;
    if (call.router_input.present()) {
      logits = scratch.logits;
      launch_linear({.matrix = spec.router, .input = call.router_input, .output = logits},
                    layer_.device.info().workers, chunk.stream);
    }
    ids = scratch.ids;
    weights = scratch.weights;
    chunk.route = make_route_job({spec.routing, logits, ids, weights, call.tokens}, router_);
    if (router_.in_registers()) {
      return;
    }
    launch_route(chunk.route, chunk.stream);
  }
  chunk.route = make_route_job({{.top_k = top_k}, {}, ids, weights}, {});
}

std::unique_ptr<LayerRunner> make_layer(const Device &device, const Kernels &kernels,
                                        const LayerSpec &spec) {
  const Device::Scope scope(device);
  return std::make_unique<CudaLayer>(device, kernels, spec);
}

} // namespace moekern::cuda
