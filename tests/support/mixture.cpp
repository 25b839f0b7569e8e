#include "mixture.h"

#include "oracle.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

namespace test {
namespace {

constexpr size_t kOddWidth = 83;

// `experts` in one, two or three runs of unequal length.
std::vector<moekern_expert_range> split(size_t experts, size_t parts) {
  const std::vector<Indices> ends_in_eighths{{8}, {5, 8}, {3, 6, 8}};
  std::vector<moekern_expert_range> runs;
  size_t first = 0;
  for (const size_t end : ends_in_eighths.at(parts - 1)) {
    runs.push_back({first, experts * end / 8 - first});
    first += runs.back().count;
  }
  return runs;
}

Experts draw_bank(Random &random, const BankRecipe &bank, const Geometry &geometry, size_t experts,
                  int format) {
  if (bank.other_format && format != kF32) {
    format = format == kBf16 ? kE4m3 : kBf16;
  }
  const size_t width = bank.blocks * geometry.block + geometry.tail;
  return {random, {0, experts, 0, geometry.hidden, width}, format, bank.style};
}

// Weights whose products with a loud input are of about unit size.
Table projection(Random &random, int dtype, size_t rows, size_t cols) {
  return normal_table(random, dtype, rows, cols,
                      1 / (kLoud * std::sqrt(static_cast<double>(cols))));
}

} // namespace

Mixture::Mixture(Random &random, const LayerRecipe &chosen, const Geometry &geometry,
                 int weight_format)
    : recipe(chosen), format(weight_format), hidden(geometry.hidden), experts(8 * geometry.eighth),
      identity_experts(recipe.has(kIdentityExperts) ? 4 * geometry.eighth : 0),
      global_ids(experts + identity_experts + (recipe.has(kExpertMap) ? 4 * geometry.eighth : 0)),
      routed_experts(global_ids - (recipe.routing.replicas > 0 ? 2 * geometry.eighth : 0)) {
  for (const moekern_expert_range &run : split(experts, recipe.banks.size())) {
    banks.push_back(draw_bank(random, recipe.banks[banks.size()], geometry, run.count, format));
  }
  if (recipe.shared) {
    shared = draw_bank(random, *recipe.shared, geometry, 1, format);
  }
  if (recipe.has(kSharedGate)) {
    shared_gate = projection(random, activation_dtype(format), 1, hidden);
  }
  if (recipe.has(kRouter)) {
    const int dtype = recipe.has(kF32Router) ? kF32 : format == kF16 ? kF16 : kBf16;
    router_weights =
        projection(random, dtype, routed_experts, recipe.has(kOddRouterInput) ? kOddWidth : hidden);
    router_bias =
        recipe.has(kRouterBias) ? normal_table(random, dtype, 1, routed_experts, 0.5) : Table{};
  }
  if (recipe.has(kTypes)) {
    type_ranges_ = split(routed_experts, std::max<size_t>(banks.size(), 2));
  }
  if (recipe.has(kTypesReversed)) {
    std::ranges::reverse(type_ranges_);
  }
  draw_tables(random);
}

void Mixture::draw_tables(Random &random) {
  Recipe routing = recipe.routing;
  routing.type_ranges = type_ranges_;
  routing.slots = global_ids;
  router = make_router(random, {0, routed_experts, recipe.top_k}, routing);
  if (recipe.has(kExpertMap)) {
    const size_t ids = experts + identity_experts;
    const Values strangers{-1, static_cast<double>(ids), INT_MIN, INT_MAX};
    Values map;
    for (const size_t id : random.permutation(global_ids)) {
      map.push_back(id < ids ? static_cast<double>(id) : strangers[id % strangers.size()]);
    }
    expert_map = Table(kI32, 1, global_ids, map);
  }
}

Batch Mixture::draw_batch(Random &random, size_t tokens) const {
  const Shape shape{tokens, routed_experts, recipe.top_k, hidden};
  const int dtype = activation_dtype(format);
  Batch batch;
  if (recipe.has(kByIds)) {
    batch = batch_with_ids(random, shape, format, Load::wild, recipe.routing.index_dtype);
  } else if (!recipe.has(kRouter)) {
    batch.logits = normal_table(random, kF32, tokens, routed_experts);
    for (size_t token = 0; token < tokens; ++token) {
      batch.logits.set(token, 1, batch.logits.at(token, 1) + 1); // so that loads differ
    }
  } else if (recipe.has(kRouterInput | kOddRouterInput)) {
    batch.router_input = normal_table(random, dtype, tokens, router_weights.cols, kLoud);
  }
  batch.routing = make_token_routing(random, shape, router.recipe);
  if (recipe.has(kNoTypesGiven)) {
    batch.routing.types = {};
  }
  const bool quantized = recipe.has(kFp8Input) && banks.front().quantizes();
  batch.half = dtype;
  batch.input =
      normal_table(random, quantized ? kE4m3 : dtype, tokens, hidden, quantized ? 100 : kLoud);
  if (quantized && !banks.front().input_scale.present()) {
    const size_t groups = recipe.has(kTokenScales) ? 1 : blocks_of(hidden, kGroup);
    batch.input_scales = scale_table(random, tokens, groups, kLoud / 100);
  }
  return batch;
}

void Mixture::suit(const Device &device) {
  for (Experts &bank : banks) {
    bank.suit(device);
  }
  if (shared) {
    shared->suit(device);
  }
}

bool Mixture::has_plain_twins() const {
  return std::ranges::any_of(banks, &Experts::has_plain_twin) ||
         (shared && shared->has_plain_twin());
}

Table Mixture::local_ids(const Table &ids, size_t first, size_t count) const {
  Values local = ids.values();
  for (double &id : local) {
    if (expert_map.present()) {
      id = oracle::is_expert(id, global_ids) ? expert_map.at(0, static_cast<size_t>(id)) : -1;
    }
    id -= static_cast<double>(first);
    id = oracle::is_expert(id, count) ? id : -1;
  }
  return {kI32, ids.rows, ids.cols, local};
}

Table Mixture::shared_weights(const Batch &batch) const {
  if (!shared_gate.present()) {
    return {};
  }
  const Values gate = shared_gate.values();
  Table weights(kF32, 1, batch.input.rows);
  for (size_t token = 0; token < batch.input.rows; ++token) {
    const Values input = batch.input.row(token);
    const double logit = std::inner_product(gate.begin(), gate.end(), input.begin(), 0.0);
    weights.set(0, token, 1 / (1 + std::exp(-logit)));
  }
  return weights;
}

Values Mixture::exact(const Batch &batch, const Table &ids, const Table &gates,
                      size_t token) const {
  const auto through = [&](const Experts &bank, size_t expert, double weight) {
    const bool is_static = batch.input.dtype == kE4m3 && !batch.input_scales.present();
    const Values input =
        oracle::dequantize(batch.input, is_static ? bank.input_scale : batch.input_scales, token);
    const bool quantizes = bank.quantizes() && batch.input.dtype != kE4m3;
    return oracle::expert(
        bank, expert,
        quantizes ? oracle::quantize(input, bank.input_scale, bank.style.coding.quantization)
                  : input,
        weight);
  };
  Values sum(hidden);
  for (size_t slot = 0; slot < ids.cols; ++slot) {
    if (ids.at(token, slot) < 0) {
      continue;
    }
    const double weight = batch.weights.at(token, slot);
    auto id = static_cast<size_t>(ids.at(token, slot));
    auto bank = banks.begin();
    for (; bank != banks.end() && id >= bank->up.experts; ++bank) {
      id -= bank->up.experts;
    }
    if (bank == banks.end()) {
      oracle::accumulate(sum, weight, batch.input.row(token));
    } else if (recipe.has(kInputWeighting)) {
      oracle::accumulate(sum, 1, through(*bank, id, weight));
    } else {
      oracle::accumulate(sum, weight, through(*bank, id, 1));
    }
  }
  if (shared) {
    oracle::accumulate(sum, gates.present() ? gates.at(0, token) : 1, through(*shared, 0, 1));
  }
  return sum;
}

Verdict Mixture::obeyed_by(const Batch &batch, const Table &got) const {
  int coarsest = format;
  size_t narrowest = SIZE_MAX;
  const auto consider = [&](const Experts &bank) {
    coarsest = bank.quantizes() ? kE4m3 : coarsest;
    coarsest = bank.down.eight_bit_inputs && coarsest != kE4m3 ? kI8 : coarsest;
    narrowest = std::min(narrowest, bank.up.rows);
  };
  std::ranges::for_each(banks, consider);
  if (shared) {
    consider(*shared);
  }
  const Table ids = local_ids(batch.ids, 0, experts + identity_experts);
  const Table gates = shared_weights(batch);
  return close_to(
      "layer", got, range(0, got.rows), 3 * (ids.cols + 1) * narrowest * hidden,
      [&](size_t token) { return exact(batch, ids, gates, token); },
      layer_bounds(coarsest, narrowest, got.rows, OracleInput::quantized));
}

} // namespace test
