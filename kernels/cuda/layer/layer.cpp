#include "kernels/cuda/layer/layer.h"

#include "kernels/cuda/combine/combine.h"
#include "kernels/cuda/combine/norm.h"
#include "kernels/cuda/sort/sort.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

// For kernels that find the routes made.
RouteJob finished_routing(const Rows &ids, const Rows &weights) {
  return make_route_job({{.top_k = ids.cols}, {}, ids, weights}, {});
}

[[gnu::noinline]] void route(Chunk &chunk) {
  launch_route(chunk.route, chunk.stream);
  chunk.route = finished_routing(chunk.route.ids, chunk.route.weights);
}

// A GEMM that combines reads the weights as one dense column, which the caller's may not be.
bool needs_given_routes(const Launch &launch, const LayerCall &call) {
  const Rows &weights = call.chosen_weights;
  return launch.combines && weights.present() && weights.rows > 1 && weights.stride != 1;
}

LayerScratch carve_for(const LayerPlan &plan, const LayerShape &shape, Chunk &chunk) {
  const auto has = [&](Kernel kernel) {
    return std::ranges::any_of(plan, [&](const Launch &launch) { return launch.kernel == kernel; });
  };
  if (has(Kernel::decode_fused)) {
    return {};
  }
  const Batch &batch = chunk.batch;
  const DType half = chunk.call.output.dtype;
  return has(Kernel::decode) ? carve_decode(chunk.carver, shape, batch.tokens, batch.routes(), half)
                             : carve_layer(chunk.carver, shape, batch.tokens, batch.top_k, half);
}

} // namespace

CudaLayer::CudaLayer(const Device &device, const Kernels &kernels, const KernelSet &set,
                     const LayerSpec &spec)
    : device_(device), kernels_(kernels), set_(set), setup_(spec), experts_(set.prepare(setup_)),
      router_(plan_router(spec.routing, spec.logit_count)) {}

size_t CudaLayer::chunk_bytes(int tokens, int top_k) const {
  ScratchCarver carver;
  carve_routing(carver, setup_.shape, tokens, top_k);
  return experts_->scratch_bytes(carver, tokens, top_k);
}

int CudaLayer::largest_chunk(int tokens, int top_k) const {
  return cuda::largest_chunk(tokens, setup_.shape, top_k,
                             [&](int chunk) { return chunk_bytes(chunk, top_k); });
}

int CudaLayer::first_chunk(int tokens, int top_k) const {
  return next_chunk(tokens, largest_chunk(tokens, top_k), top_k, setup_.shape.experts);
}

size_t CudaLayer::scratch_bytes(int tokens, int top_k) const {
  return scratch_for_chunks(tokens, setup_.shape, top_k,
                            [&](int chunk) { return chunk_bytes(chunk, top_k); });
}

LayerPlan CudaLayer::plan(const LayerCall &call) const {
  const Routing &routing = setup_.spec.routing;
  const LayerCall chunk = call.slice(0, first_chunk(call.input.rows, call.top_k(routing)));
  Batch batch = batch_of(chunk, routing);
  return plan(chunk, batch);
}

LayerPlan CudaLayer::plan(const LayerCall &chunk, Batch &batch) const {
  const LayerPlan usual = plan(batch);
  if (std::ranges::none_of(
          usual, [&](const Launch &launch) { return needs_given_routes(launch, chunk); })) {
    return usual;
  }
  LayerPlan launches;
  if (batch.has_router_input) {
    launches.push_back({Kernel::router});
  }
  launches.push_back({Kernel::route});
  batch.has_router_input = false;
  batch.has_ids = true;
  experts_->plan(batch, launches);
  return launches;
}

LayerPlan CudaLayer::plan(const Batch &batch) const {
  LayerPlan launches;
  experts_->plan(batch, launches);
  return launches;
}

void CudaLayer::run(const LayerCall &call, const Resources &resources) const {
  const Device::Scope scope(device_);
  const int tokens = call.input.rows;
  const int top_k = call.top_k(setup_.spec.routing);
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = first_chunk(tokens - first, top_k);
    Chunk chunk{.call = call.slice(first, count),
                .carver = ScratchCarver(resources.scratch),
                .counters = static_cast<Counters *>(resources.counters),
                .stream = {kernels_, static_cast<CUstream>(resources.stream)}};
    prepare_routing(chunk);
    const LayerPlan launches = plan(chunk.call, chunk.batch);
    execute(launches, chunk, carve_for(launches, setup_.shape, chunk));
  }
}

void CudaLayer::run_routing(Chunk &chunk) const {
  prepare_routing(chunk);
  LayerPlan launches;
  plan_routing(setup_.shape, chunk.batch, launches);
  execute(launches, chunk, {});
}

LayerScratch CudaLayer::run_delivery(Chunk &chunk) const {
  const Batch &batch = chunk.batch;
  chunk.route = finished_routing(chunk.call.ids, chunk.call.weights);
  LayerScratch scratch =
      carve_layer(chunk.carver, setup_.shape, std::max(batch.tokens, batch.shared_tokens),
                  batch.top_k, chunk.call.output.dtype);
  scratch.queue.shared_routes = batch.shared_tokens;
  execute(plan(batch), chunk, scratch);
  return scratch;
}

void CudaLayer::prepare_routing(Chunk &chunk) const {
  const LayerSpec &spec = setup_.spec;
  const LayerCall &call = chunk.call;
  const Batch &batch = chunk.batch = batch_of(call, spec.routing);
  const RoutingScratch scratch =
      carve_routing(chunk.carver, setup_.shape, batch.tokens, batch.top_k);
  if (spec.shared_gate != nullptr) {
    chunk.shared_gate = {call.input, spec.shared_gate, scratch.shared_weights};
    chunk.shared_weights = scratch.shared_weights;
  }
  if (batch.has_ids) {
    chunk.route = finished_routing(call.ids, call.weights);
  } else if (batch.tokens == 0) {
    chunk.route = finished_routing(scratch.ids, scratch.weights);
  } else {
    const Rows &logits = batch.has_router_input ? scratch.logits : call.logits;
    chunk.route = make_route_job({spec.routing, logits, call.ids_or(scratch.ids),
                                  call.weights_or(scratch.weights), call.tokens},
                                 router_);
  }
}

void CudaLayer::execute(const LayerPlan &plan, Chunk &chunk, const LayerScratch &scratch) const {
  for (int earlier = 0; const Launch &launch : plan) {
    switch (launch.kernel) {
    case Kernel::router:
      router(chunk);
      break;
    case Kernel::route:
      route(chunk);
      break;
    case Kernel::quantize:
      launch_quantize(setup_.copy_for(std::countr_zero(launch.quantizes), chunk, scratch),
                      chunk.stream);
      break;
    case Kernel::sort:
      sort(launch, chunk, scratch);
      break;
    case Kernel::gemm:
    case Kernel::decode:
    case Kernel::decode_fused:
    case Kernel::decode_dequant:
      experts_->run(launch, earlier++, chunk, scratch);
      break;
    case Kernel::norm:
      norm(launch.bank, chunk, scratch);
      break;
    case Kernel::combine:
      combine(chunk, scratch);
      break;
    }
  }
}

ExpertIds CudaLayer::meaning_in(const Chunk &chunk) const {
  return chunk.delivery ? ExpertIds{.experts = setup_.shape.experts} : setup_.spec.meaning;
}

// These are out of line, or their parameters would stay on the stack while the GEMMs are launched.

[[gnu::noinline]] void CudaLayer::router(const Chunk &chunk) const {
  set_.run_linear({.matrix = setup_.spec.router,
                   .input = chunk.call.router_input,
                   .output = chunk.route.logits},
                  device_.info().workers, chunk.stream);
}

[[gnu::noinline]] void CudaLayer::sort(const Launch &launch, const Chunk &chunk,
                                       const LayerScratch &scratch) const {
  Prelude prelude{.route = chunk.route, .shared_gate = chunk.shared_gate};
  for (int bank = 0, copies = 0; bank < kMostBanks; ++bank) {
    if (holds(launch.quantizes, bank)) {
      prelude.quantize[copies++] = setup_.copy_for(bank, chunk, scratch);
    }
  }
  launch_sort(
      prelude, chunk.route.ids, meaning_in(chunk),
      {scratch.sorted_routes, scratch.positions, scratch.queue},
      {scratch.span_counts, chunk.counters, chunk.delivery ? chunk.delivery->cancelled : nullptr},
      chunk.stream);
}

[[gnu::noinline]] void CudaLayer::norm(int bank, const Chunk &chunk,
                                       const LayerScratch &scratch) const {
  const Norm &norm = setup_.spec.bank(bank).norm;
  const Batch &batch = chunk.batch;
  if (bank == kSharedBank) {
    launch_norm({norm, scratch.outputs.slice(batch.routes(), batch.shared_tokens)}, nullptr,
                chunk.stream);
    return;
  }
  const BankShape &shape = setup_.shape.banks[bank];
  launch_norm({norm, scratch.outputs, chunk.route.ids, meaning_in(chunk), shape.first_expert,
               shape.experts},
              scratch.positions, chunk.stream);
}

[[gnu::noinline]] void CudaLayer::combine(const Chunk &chunk, const LayerScratch &scratch) const {
  const Rows &weights = chunk.route.weights;
  CombineCall call{.input = scratch.outputs,
                   .weights = weights,
                   .output = chunk.call.output,
                   .meaning = setup_.spec.meaning,
                   .identity_input = chunk.call.input,
                   .weighs = setup_.spec.combine_weighs(chunk.call.output.dtype)};
  if (setup_.spec.shared.present()) {
    call.shared = scratch.outputs.slice(weights.rows * weights.cols, weights.rows);
  }
  if (chunk.shared_gate.gate != nullptr && !setup_.spec.down_weighs(call.output.dtype)) {
    call.shared_weights = {chunk.shared_gate.weights, DType::f32, weights.rows, 1, 1};
  }
  launch_combine(call, scratch.positions, chunk.stream);
}

} // namespace moekern::cuda
