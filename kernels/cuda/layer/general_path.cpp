#include "kernels/cuda/experts/sm80/gemm.h"
#include "kernels/cuda/layer/layer_paths.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

// Among the weights that the dequantising decode kernel would run.
Format bulkiest_format(const LayerSpec &spec) {
  const Bank &routed = spec.banks[0];
  const Bank &shared = spec.shared.present() ? spec.shared : routed;
  return std::ranges::max(
      {routed.up.format, routed.down.format, shared.up.format, shared.down.format}, {},
      sm90::ktile_bytes);
}

} // namespace

GeneralPath::GeneralPath(const PlannedLayer &layer)
    : guess_(sm90::guess_weights(layer.spec.banks[0].down)), layer_(layer) {
  for (int index = 0, first_expert = 0; index < kMostBanks; ++index) {
    const Bank &bank = bank_at(layer.spec, index);
    const bool routed = index != kSharedBank;
    if (layer.device.runs_hopper_kernels()) {
      maps_[index] = sm90::make_gemm_tensor_maps(layer.device, bank);
    }
    banks_[index] = make_passes(bank);
    if (routed && layer.spec.weighs_input) {
      banks_[index].passes[kGateUp].weigh(Weighing::before_bias);
    }
    banks_[index].list = TileQueue::list_of(index);
    banks_[index].first_expert = routed ? first_expert : 0;
    first_expert += bank.up.experts;
  }
  if (layer.device.runs_hopper_kernels() && banks_[0].mainloop == Mainloop::dequantize) {
    const Bank &bank = layer.spec.banks[0];
    panels_ = Panels{{sm90::make_dequant_tensor_maps(layer.device, bank),
                      sm90::make_dequant_tensor_maps(layer.device, layer.spec.shared)},
                     bulkiest_format(layer.spec),
                     sm90::guess_weights(bank.up),
                     sm90::plan_head_start(bank.up, layer.device.info().workers)};
  }
}

float *GeneralPath::carve_spill(ScratchCarver &carver, int routes) const {
  int width = 0;
  for (const BankShape &bank : layer_.shape.banks) {
    width = std::max(width, bank.quantizes() ? bank.width : 0);
  }
  return sm80::carve_spill(carver, layer_.device.runs_hopper_kernels() ? 0 : routes, width);
}

void GeneralPath::run(Chunk &chunk) const {
  const LayerScratch scratch = carve_layer(chunk.carver, layer_.shape, chunk.call.input.rows,
                                           chunk.route.routing.top_k, chunk.call.output.dtype);
  if (run_panels(chunk, scratch)) {
    combine(chunk, scratch);
    return;
  }
  sort_and_multiply(chunk, scratch);
  if (!combines_in_gemm(chunk)) {
    combine(chunk, scratch);
  }
}

LayerScratch GeneralPath::run_experts(Chunk &chunk) const {
  LayerScratch scratch = carve_layer(chunk.carver, layer_.shape,
                                     std::max(chunk.call.input.rows, chunk.shared_tokens()),
                                     chunk.route.routing.top_k, chunk.call.output.dtype);
  scratch.queue.shared_routes = chunk.shared_tokens();
  sort_and_multiply(chunk, scratch);
  return scratch;
}

bool GeneralPath::runs_bank(int index, const Chunk &chunk) const {
  return layer_.shape.banks[index].present() &&
         (index == kSharedBank ? chunk.shared_tokens() : chunk.routes()) > 0;
}

void GeneralPath::sort_and_multiply(Chunk &chunk, const LayerScratch &scratch) const {
  sort(chunk, scratch);
  if (layer_.device.runs_hopper_kernels()) {
    multiply_on_hopper(chunk, scratch);
  } else {
    multiply_portably(chunk, scratch);
  }
}

// Returns false, and does nothing, if the chunk is not one for the dequantising decode kernel.
bool GeneralPath::run_panels(const Chunk &chunk, const LayerScratch &scratch) const {
  if (!panels_) {
    return false;
  }
  const Rows &ids = chunk.route.ids;
  const std::optional<sm90::DequantPlan> plan = sm90::plan_decode_dequant(
      layer_.shape, panels_->bulkiest, ids.rows, ids.cols, layer_.device.info().workers);
  if (!plan) {
    return false;
  }
  GemmJob job = make_job(chunk, scratch);
  job.combines = false;
  const sm90::DequantJob panels{
      .plan = *plan,
      .f16 = job.f16,
      .meaning = layer_.spec.meaning,
      .counters = chunk.counters,
      .positions = scratch.positions,
      .shared_gate = chunk.shared_gate,
      .guess = guesses_weights(job.routes, layer_.shape.experts) ? panels_->guess : WeightGuess{},
      .head_start = panels_->head_start,
      .route = chunk.route,
      .banks = {make_bank(job, 0, chunk, scratch), make_bank(job, kSharedBank, chunk, scratch)}};
  if constexpr (kHasHopperKernels) {
    sm90::launch_decode_dequant({panels, {panels_->maps[0], panels_->maps[1]}}, chunk.stream);
  }
  return true;
}

void GeneralPath::sort(const Chunk &chunk, const LayerScratch &scratch) const {
  Prelude prelude{.route = chunk.route, .shared_gate = chunk.shared_gate};
  const Rows &input = chunk.call.input;
  const int banks = chunk.delivery ? kMostRoutedBanks : kMostBanks;
  for (int index = 0, copies = 0; index < banks && input.dtype != DType::e4m3; ++index) {
    const BankScratch &bank = scratch.banks[index];
    if (!runs_bank(index, chunk) || !bank.input.present() ||
        layer_.shape.banks[index].input_of != index) {
      continue;
    }
    const Bank &spec = bank_at(layer_.spec, index);
    const QuantizeCall copy{input, bank.input, bank.input_scales, spec.input_scale,
                            spec.quantization};
    if (copies < Prelude::kMostCopies) {
      prelude.quantize[copies++] = copy;
    } else {
      launch_quantize(copy, chunk.stream);
    }
  }
  const ExpertIds local{.experts = layer_.shape.experts};
  launch_sort(
      prelude, chunk.route.ids, chunk.delivery ? local : layer_.spec.meaning,
      {scratch.sorted_routes, scratch.positions, scratch.queue},
      {scratch.span_counts, chunk.counters, chunk.delivery ? chunk.delivery->cancelled : nullptr},
      chunk.stream);
}

// It needs each token to have exactly one expert: only the combine kernel writes zeros for none.
bool GeneralPath::combines_in_gemm(const Chunk &chunk) const {
  const LayerSpec &spec = layer_.spec;
  return chunk.route.routing.top_k == 1 && !chunk.call.ids.present() &&
         !chunk.call.tokens.types.present() && !spec.routing.token_table.present() &&
         !spec.routing.replica_slots.present() && spec.meaning.map == nullptr &&
         spec.meaning.identity_experts == 0 && !spec.shared.present();
}

GemmJob GeneralPath::make_job(const Chunk &chunk, const LayerScratch &scratch) const {
  const Rows &weights = chunk.route.weights;
  const bool combines = combines_in_gemm(chunk);
  const bool weighs = layer_.spec.combine_weighs(chunk.call.output.dtype);
  return {.queue = scratch.queue,
          .sorted_routes = scratch.sorted_routes,
          .routes = weights.rows * weights.cols,
          .f16 = chunk.call.output.dtype == DType::f16,
          .combines = combines,
          .combine_weights = combines && weighs ? weights.row<float>(0) : nullptr,
          .route_weights = weights,
          .row_of_weight = Divider(weights.cols),
          .shared_weights = chunk.shared_weights};
}

GemmBank GeneralPath::make_bank(const GemmJob &job, int index, const Chunk &chunk,
                                const LayerScratch &scratch) const {
  const LayerCall &call = chunk.call;
  const Bank &spec = bank_at(layer_.spec, index);
  const BankScratch &own = scratch.banks[index];
  const bool quantized_here = own.input.present() && call.input.dtype != DType::e4m3;
  GemmBank bank = banks_[index];
  auto &[gate_up, down] = bank.passes;
  gate_up.input =
      by_route({quantized_here ? own.input : call.input,
                quantized_here ? own.input_scales : call.input_scales, spec.input_scale},
               chunk.route.routing.top_k);
  gate_up.output = down.input =
      by_position({own.activations, own.activation_scales, spec.down_input_scale, spec.up.first_row,
                   spec.down_quantization()});
  down.output = job.combines ? by_route({call.output}, 1) : by_position({scratch.outputs});
  bank.raster_group = plan_raster_group(chunk.likely_routes(), layer_.shape.experts);
  if (down_weighs(call.output.dtype)) {
    if (index == kSharedBank) {
      down.weigh(chunk.shared_weights != nullptr ? Weighing::by_shared_gate : Weighing::none);
    } else if (!layer_.spec.weighs_input) {
      down.weigh(Weighing::after_bias);
    }
  }
  if (index == kSharedBank) {
    if (const auto &own_tokens = chunk.delivery) {
      gate_up.input =
          by_route({own_tokens->shared_input, own_tokens->shared_scales, spec.input_scale}, 1);
    }
    gate_up.input.row_of_route = {}; // its positions are the tokens
    bank.first_output_row = job.routes;
    bank.raster_group = plan_raster_group(chunk.shared_tokens(), 1);
  }
  return bank;
}

// A launch for each mainloop.
void GeneralPath::multiply_on_hopper(const Chunk &chunk, const LayerScratch &scratch) const {
  const LayerShape &shape = layer_.shape;
  sm90::GemmParams params{make_job(chunk, scratch)};
  params.down_output = sm90::make_output_tensor_map(layer_.device, scratch.outputs);
  bool first_launch = true;
  for (const Mainloop mainloop : {Mainloop::dequantize, Mainloop::e4m3, Mainloop::half}) {
    int columns = 0;
    params.bank_count = 0;
    // The shared expert's tiles are the longest as a rule, so they go first.
    for (int place = 0; place < kMostBanks; ++place) {
      const int index = (kSharedBank + place) % kMostBanks;
      if (runs_bank(index, chunk) && shape.banks[index].mainloop == mainloop) {
        params.maps[params.bank_count] = maps_[index];
        params.banks[params.bank_count++] = make_bank(params, index, chunk, scratch);
        columns += banks_[index].passes[0].columns + banks_[index].passes[1].columns;
      }
    }
    if (params.bank_count > 0) {
      params.plan =
          plan_gemm(mainloop, chunk.likely_routes(), shape.experts, shape.hidden, columns,
                    layer_.device.info().workers, std::max(params.routes, chunk.shared_tokens()));
      params.guess = guesses_weights(chunk.likely_routes(), shape.experts) && first_launch
                         ? guess_
                         : WeightGuess{};
      if constexpr (kHasHopperKernels) {
        sm90::launch_gemm(params, chunk.stream);
      }
      ++params.queue.next_work;
      first_launch = false;
    }
  }
}

// A launch for each pass of each bank.
void GeneralPath::multiply_portably(Chunk &chunk, const LayerScratch &scratch) const {
  const GemmJob job = make_job(chunk, scratch);
  float *spill = carve_spill(chunk.carver, std::max(job.routes, chunk.shared_tokens()));
  // Tiles are sized by the routes of each expert, as if the empty ones had experts of their own.
  const auto sharers = static_cast<int>(std::clamp<int64_t>(
      int64_t{layer_.shape.experts} * job.routes / chunk.likely_routes(), 1, INT32_MAX));
  sm80::Launcher launcher(layer_.device, job, spill, chunk.counters, chunk.stream);
  for (const int pass : {kGateUp, kDown}) {
    for (int index = 0; index < kMostBanks; ++index) {
      if (const BankShape &bank = layer_.shape.banks[index]; runs_bank(index, chunk)) {
        const bool shared = index == kSharedBank;
        const int routes = shared ? chunk.shared_tokens() : job.routes;
        const int tiles = most_tiles(routes, bank.experts);
        launcher.run(make_bank(job, index, chunk, scratch), pass,
                     {routes, shared ? 1 : sharers, tiles, tiles});
      }
    }
  }
}

void GeneralPath::combine(const Chunk &chunk, const LayerScratch &scratch) const {
  const Rows &weights = chunk.route.weights;
  CombineCall call{.input = scratch.outputs,
                   .weights = weights,
                   .output = chunk.call.output,
                   .meaning = layer_.spec.meaning,
                   .identity_input = chunk.call.input,
                   .weighs = layer_.spec.combine_weighs(chunk.call.output.dtype)};
  if (layer_.spec.shared.present()) {
    call.shared = scratch.outputs.slice(weights.rows * weights.cols, weights.rows);
  }
  if (chunk.shared_gate.gate != nullptr && !down_weighs(call.output.dtype)) {
    call.shared_weights = {chunk.shared_gate.weights, DType::f32, weights.rows, 1, 1};
  }
  launch_combine(call, scratch.positions, chunk.stream);
}

} // namespace moekern::cuda
