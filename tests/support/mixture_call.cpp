#include "mixture_call.h"

namespace test {
namespace {

// Keeps the first problem.
void note(Verdict &first, const std::string &where, const Verdict &next) {
  if (first && !next) {
    first.problem = where + ": " + next.problem;
  }
}

Table filled(int dtype, size_t rows, size_t cols, double value) {
  return {dtype, rows, cols, Values(rows * cols, value)};
}

} // namespace

PlacedMixture::PlacedMixture(const Device &chosen, const Mixture &source, bool plain_twins)
    : device(chosen), mixture(source), router(device, mixture.router),
      options(sized<moekern_layer_options>()), padded_(mixture.recipe.has(kPadded)),
      plain_twins_(plain_twins), frame_(device, padded_), router_matrix_(sized<moekern_matrix>()) {
  const LayerRecipe &recipe = mixture.recipe;
  for (size_t index = 0; index < mixture.banks.size(); ++index) {
    bank_pointers_.push_back(&place(mixture.banks[index], recipe.banks[index].layout));
  }
  options.banks = bank_pointers_.data();
  options.bank_count = bank_pointers_.size();
  options.routing = recipe.has(kByIds) ? nullptr : &router.routing;
  if (mixture.router_weights.present()) {
    router_matrix_.values = frame_.in(mixture.router_weights);
    router_matrix_.bias = flat(frame_.in(mixture.router_bias));
    router_matrix_.contents = MOEKERN_CONTENTS_SETTLED;
    options.router = &router_matrix_;
  }
  if (mixture.shared && recipe.shared) {
    options.shared = &place(*mixture.shared, recipe.shared->layout);
    Bank &shared = weights_.back();
    for (moekern_matrix *matrix : {&shared.gate, &shared.up, &shared.down}) {
      for (moekern_tensor *tensor : {&matrix->values, &matrix->scales, &matrix->bias,
                                     &matrix->zero_points, &matrix->packed}) {
        if (!padded_) {
          drop_dimension(*tensor, 0);
        }
      }
    }
  }
  options.shared_gate = flat(frame_.in(mixture.shared_gate, Padding::wide));
  options.expert_map = flat(frame_.in(mixture.expert_map));
  options.identity_experts = mixture.identity_experts;
  options.weighting =
      recipe.has(kInputWeighting) ? MOEKERN_WEIGHTING_INPUT : MOEKERN_WEIGHTING_OUTPUT;
}

const moekern_bank &PlacedMixture::place(const Experts &experts, Layout layout) {
  weights_.emplace_back(device, plain_twins_ ? experts.plain_twin() : experts, layout, padded_);
  return banks_.emplace_back(weights_.back().describe());
}

void PlacedMixture::refresh() const {
  frame_.refresh();
  router.refresh();
}

Table PlacedMixture::logits_of(const Batch &batch) const {
  Table logits(kF32, batch.input.rows, mixture.routed_experts);
  Frame frame(device, padded_);
  auto args = sized<moekern_linear_args>();
  args.matrix = &router_matrix_;
  args.input =
      frame.in(batch.router_input.present() ? batch.router_input : batch.input, Padding::wide);
  args.output = frame.out(logits);
  call(moekern_linear, device.handle, &args, nullptr);
  frame.finish();
  return logits;
}

void PlacedMixture::route_stage(const Batch &batch, Staged &staged) const {
  const Table logits = batch.logits.present() ? batch.logits : logits_of(batch);
  const Routed routed = route(device, mixture.router, logits, batch.routing);
  staged.by_ids = {.input = batch.input,
                   .ids = routed.ids,
                   .weights = routed.weights,
                   .input_scales = batch.input_scales,
                   .half = batch.half};
  staged.winners = route(device, without_bookkeeping(mixture.router), logits, batch.routing).ids;
  staged.verdict = obeys_route(mixture.router, logits, routed.ids, routed.weights, batch.routing);
}

Verdict PlacedMixture::bank_stages(const Experts &experts, const moekern_bank &bank,
                                   const Batch &batch, const Table &ids, const Table &route_weights,
                                   const Table &output_weights, Table &output) const {
  Verdict verdict;
  Activations input(batch.input);
  if (batch.input.dtype == kE4m3) {
    input.scales = batch.input_scales;
    input.scale = experts.input_scale;
  } else if (experts.quantizes()) {
    input = quantize(device, batch.input, experts.input_scale, padded_,
                     experts.style.coding.quantization);
    verdict = obeys_quantize(batch.input, input);
  }

  const bool gated = experts.style.gated;
  const Epilogue epilogue{experts.style.activation, route_weights};
  Activations hidden(experts.down.operand, output.rows, experts.up.rows, experts.down_input_scale,
                     experts.down_quantization(), experts.up.first_row);
  gemm(device, gated ? *bank.gate : *bank.up, gated ? bank.up : nullptr, epilogue, ids, input,
       hidden, padded_);
  note(verdict, "first",
       obeys_gemm(gated ? experts.gate : experts.up, gated ? &experts.up : nullptr, ids, input,
                  hidden, epilogue));

  Activations rows(output.dtype, output.rows, output.cols);
  const Epilogue last =
      output_weights.present()
          ? Epilogue{{}, {kF32, output.rows, 1, output_weights.values()}, MOEKERN_WEIGHT_AFTER_BIAS}
          : Epilogue{};
  gemm(device, *bank.down, nullptr, last, ids, hidden, rows, padded_);
  note(verdict, "second", obeys_gemm(experts.down, nullptr, ids, hidden, rows, last));
  for (size_t route = 0; route < output.rows; ++route) {
    if (ids.at(0, route) >= 0) {
      output.set_raw(route, rows.values.raw(route));
    }
  }
  return verdict;
}

Staged PlacedMixture::run_stages(const Batch &batch) const {
  Staged staged;
  if (batch.ids.present()) {
    staged.by_ids = batch;
  } else {
    route_stage(batch, staged);
  }
  const Table &ids = staged.by_ids.ids;
  const Table &weights = staged.by_ids.weights;
  const bool weights_input = mixture.recipe.has(kInputWeighting);
  const int dtype = activation_dtype(mixture.format);

  Terms &terms = staged.terms;
  terms = {Table(dtype, ids.rows * ids.cols, mixture.hidden),
           weights,
           mixture.local_ids(ids, 0, mixture.experts + mixture.identity_experts),
           mixture.experts,
           mixture.identity_experts,
           mixture.identity_experts > 0 ? batch.input : Table{}};
  const bool weighs_early = dtype == kF16;
  for (size_t route = 0; route < terms.input.rows; ++route) {
    const bool is_identity = terms.ids.at(0, route) >= static_cast<double>(mixture.experts);
    if (weights_input || (weighs_early && !is_identity)) {
      terms.weights.set(route / ids.cols, route % ids.cols, 1);
    }
  }
  size_t first = 0;
  for (size_t index = 0; index < mixture.banks.size(); ++index) {
    const Experts &experts = mixture.banks[index];
    note(staged.verdict, text("bank ", index),
         bank_stages(experts, banks_[index], batch,
                     mixture.local_ids(ids, first, experts.up.experts),
                     weights_input ? weights : Table{},
                     weighs_early && !weights_input ? weights : Table{}, terms.input));
    first += experts.up.experts;
  }
  if (mixture.shared) {
    terms.shared = Table(dtype, ids.rows, mixture.hidden);
    const Table gates = mixture.shared_weights(batch);
    staged.has_shared_gate = gates.present();
    terms.shared_weights = weighs_early ? Table{} : gates;
    note(staged.verdict, "shared expert",
         bank_stages(*mixture.shared, banks_.back(), batch, filled(kI32, ids.rows, 1, 0), {},
                     weighs_early ? gates : Table{}, terms.shared));
  }
  staged.output = combine(device, terms, padded_);
  note(staged.verdict, "last", obeys_combine(terms, staged.output));
  return staged;
}

MixtureCall::MixtureCall(PlacedMixture &placed, const Device &device, const Layer &layer,
                         Batch tokens, const RunStyle &style)
    : placed_(placed), layer_(layer), batch_(std::move(tokens)), frame_(device, style.padded),
      args_(layer_args(frame_, batch_, output, style.in_place)),
      token_routing_(place(frame_, batch_.routing)),
      workspace_(device, layer.scratch_bytes(batch_.input.rows, batch_.ids.cols), style.dirt) {
  const Mixture &mixture = placed.mixture;
  if (is_routed() && mixture.recipe.has(kMaskedScores)) {
    masked_scores_ = Table(kF32, batch_.input.rows, mixture.routed_experts);
    token_routing_.masked_scores = frame_.out(masked_scores_);
  }
  args_.token_routing = is_routed() ? &token_routing_ : nullptr;
  if (mixture.router.load.present()) {
    load_ = placed.router.load();
  }
}

void MixtureCall::enqueue(void *stream) const { layer_.enqueue(workspace_, args_, stream); }

void MixtureCall::replace(Batch tokens) {
  batch_ = std::move(tokens);
  for (Table *table : {&output, &masked_scores_}) {
    *table = Table(table->dtype, table->rows, table->cols);
  }
  frame_.refresh();
}

void MixtureCall::fetch(void *stream) {
  frame_.finish(stream);
  workspace_.check_guards();
}

Verdict MixtureCall::finish(const Staged &staged, const Indices &tokens, void *stream) {
  fetch(stream);
  const Table winners = staged.winners.select(tokens);
  Verdict verdict;
  if (load_.present()) {
    const Table want = is_routed() ? oracle::counted_load(load_, winners) : load_;
    load_ = placed_.router.load(stream);
    verdict = same_bits("load", load_, want);
  }
  if (verdict && masked_scores_.present()) {
    verdict = same_bits(
        "masked scores", masked_scores_,
        oracle::masked_scores(winners, staged.by_ids.weights.select(tokens), masked_scores_.cols));
  }
  return verdict;
}

Verdict matches_stages(const Table &output, const Staged &staged) {
  Verdict verdict;
  note(verdict, "the layer, against its stages",
       staged.has_shared_gate ? obeys_combine(staged.terms, output)
                              : same_bits("output", output, staged.output));
  return verdict;
}

} // namespace test
