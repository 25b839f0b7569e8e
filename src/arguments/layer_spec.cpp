#include "src/arguments/layer_spec.h"

#include "src/arguments/matrices.h"
#include "src/arguments/scales.h"
#include "src/core/structs.h"

namespace moekern {
namespace {

constexpr Name kOptions = "options";
constexpr std::array kBankFields{"banks[0]", "banks[1]", "banks[2]"};
static_assert(kBankFields.size() == MOEKERN_MAX_BANKS);

// H is whole on every rank, and the activations between up and down have one set of groups.
void check_shard(const Bank &bank, const Name &name) {
  const char *reason = "in a bank, as a shard of scaled weights cuts I alone";
  check_zero(bank.up.first_col, name / "up" / "first_col", reason);
  check_zero(bank.down.first_row, name / "down" / "first_row", reason);
  if (bank.up.format.layout != bank.down.format.layout &&
      (bank.up.first_row != 0 || bank.down.first_col != 0)) {
    fail(
        MOEKERN_STATUS_UNSUPPORTED,
        {name, " starts ", std::max(bank.up.first_row, bank.down.first_col),
         " channels into a block of scales, but this release runs such a shard only if up and down "
         "are both scaled"});
  }
  check_count(bank.down.first_col, name / "down" / "first_col",
              exactly(bank.up.first_row, "up's first_row,"));
}

// What `matrix` multiplies, in a bank that asks for `quantization`.
ActivationFormat read_input_format(TensorChecker &checker, const Matrix &matrix,
                                   const Name &matrix_name, Quantization quantization,
                                   const moekern_tensor &scale, const Name &scale_name) {
  ActivationFormat format;
  if (const ActivationType type = row_of(matrix.format.layout).quantized;
      type != ActivationType::floats && quantization != Quantization::none) {
    format = {type, quantization};
  }
  checker.check_supported(matrix, matrix_name, format.type);
  format.static_scale =
      read_static_scale(checker, scale, scale_name, dtype_of(format.type, DType::none));
  return format;
}

// Weights that are packed for e4m3 take nothing else.
void check_expanded(const Bank &bank, const Name &name, Quantization way, bool up_may_quantize) {
  const bool down = is_expanded(bank.down.format.layout);
  if (down && !up_may_quantize) {
    refuse({name / "down" / "input_dtype", " is ", input_dtype_of(bank.down),
            " (e4m3), but must be 0 unless up is scaled or packed for e4m3: down's input is "
            "quantised only if up's is"});
  }
  if (way == Quantization::none && (down || is_expanded(bank.up.format.layout))) {
    refuse({name / "quantization", " is ", static_cast<int>(way), " (NONE), but must quantise, as ",
            name / (down ? "down" : "up"), " is packed for e4m3 activations"});
  }
}

void read_input_formats(TensorChecker &checker, const moekern_bank &given, const Name &name,
                        Bank &bank) {
  const auto may_quantize = [](const Matrix &matrix) {
    return row_of(matrix.format.layout).quantized != ActivationType::floats;
  };
  if (!may_quantize(bank.up) && !may_quantize(bank.down)) {
    check_zero(given.quantization, name / "quantization",
               "unless the weights are scaled or packed for e4m3");
  }
  const Quantization way =
      read_quantization(given.quantization, name / "quantization", Quantization::none);
  check_expanded(bank, name, way, may_quantize(bank.up));
  bank.input = read_input_format(checker, bank.up, name / "up", way, given.input_scale,
                                 name / "input_scale");
  // Down's input is quantised in the epilogue of a GEMM whose own is, a tile at a time.
  const Quantization kept = bank.input.quantization;
  bank.down_input = read_input_format(checker, bank.down, name / "down",
                                      kept == Quantization::tokens ? Quantization::groups : kept,
                                      given.down_input_scale, name / "down_input_scale");
}

// A null `source` is no norm. With `experts`, each may have weights of its own.
Norm read_norm(TensorChecker &checker, const moekern_norm *source, const Name &name, int width,
               std::optional<int> experts = std::nullopt) {
  if (source == nullptr) {
    return {};
  }
  const moekern_norm given = read_struct(source, name);
  Norm norm;
  norm.epsilon = check_finite(given.epsilon, name / "epsilon");
  if (norm.epsilon <= 0) {
    refuse({name / "epsilon", " is ", given.epsilon, ", but must be positive"});
  }
  norm.weighs_first = check_enum(given.order, name / "order", MOEKERN_NORM_WEIGHTS_BEFORE,
                                 "MOEKERN_NORM_WEIGHTS_*") == MOEKERN_NORM_WEIGHTS_BEFORE;
  const Range channels = exactly(width, "the width of the rows");
  if (experts && present(given.weights) && given.weights.rank == 2) {
    const Rows rows = checker.rows(given.weights, name / "weights", {DType::f32},
                                   exactly(*experts, "the bank's expert count"), channels, kRead);
    norm.weights = rows.row<float>(0);
    norm.expert_stride = rows.stride;
  } else {
    norm.weights = checker.optional_floats(given.weights, name / "weights", channels);
  }
  return norm;
}

// The rule for a matrix that shares a layer with `first`.
MatrixRule beside(const Matrix &first) {
  const bool f32 = first.dtype == DType::f32;
  return {.floats = f32 ? DTypes{DType::f32} : kHalfTypes,
          .cols = exactly(first.cols, "the first bank's hidden size"),
          .plain_because = f32 ? "the first bank's weights are f32" : nullptr};
}

// `rule` is for the bank's first matrix.
Bank read_bank(TensorChecker &checker, const moekern_bank *source, const Name &name,
               const MatrixRule &rule) {
  const moekern_bank given = read_struct(source, name);
  const bool gated = given.gate != nullptr;
  const Weights gate = gated ? read_matrix(checker, given.gate, name / "gate", rule) : Weights{};
  const Weights up = gated ? read_up(checker, given.up, name / "up", gate, rule)
                           : read_matrix(checker, given.up, name / "up", rule);
  Bank bank;
  bank.gate = gate.matrix;
  bank.up = up.matrix;
  MatrixRule down_rule = beside(bank.up);
  down_rule.experts = exactly(bank.up.experts, "up's expert count");
  down_rule.rows = exactly(bank.up.cols, "up's input count");
  down_rule.cols = exactly(bank.up.rows, "up's output count");
  bank.down = read_matrix(checker, given.down, name / "down", down_rule).matrix;
  check_shard(bank, name);
  bank.activation = read_activation(given.activation, name / "activation", gated);
  read_input_formats(checker, given, name, bank);
  bank.norm = read_norm(checker, given.norm, name / "norm", bank.down.rows, bank.down.experts);
  return bank;
}

void read_routed_banks(TensorChecker &checker, const moekern_layer_options &options,
                       LayerSpec &spec) {
  spec.bank_count =
      check_count(options.bank_count, kOptions / "bank_count", {1, MOEKERN_MAX_BANKS, "banks"});
  check_not_null(static_cast<const void *>(options.banks), kOptions / "banks");
  for (int index = 0; index < spec.bank_count; ++index) {
    const Name name = kOptions / kBankFields[index];
    spec.banks[index] = read_bank(checker, options.banks[index], name,
                                  index == 0 ? MatrixRule{} : beside(spec.banks[0].up));
    spec.meaning.experts += spec.banks[index].up.experts;
    if (!kExperts.holds(spec.meaning.experts)) {
      refuse({name, " brings the count of experts to ", spec.meaning.experts,
              ", but a layer has at most ", kExperts.high});
    }
  }
}

void read_latent(TensorChecker &checker, const moekern_layer_options &options, LayerSpec &spec,
                 LatentSpec &latent) {
  const Name name = kOptions / "latent";
  const moekern_latent given = read_struct(options.latent, name);
  if (present(options.shared_gate)) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {kOptions / "shared_gate", " is given (dtype ", options.shared_gate.dtype,
          "), but this release runs a latent only without one"});
  }
  MatrixRule rule = kLinearRule;
  rule.plain_because = "it is a latent projection";
  rule.rows = exactly(spec.hidden(), "the first bank's hidden size");
  rule.cols = kWidth;
  latent.input = read_matrix(checker, given.input, name / "input", rule).matrix;
  spec.outer_hidden = latent.input.cols;
  rule.cols = rule.rows;
  rule.rows = exactly(spec.outer_hidden, "the input projection's input count");
  latent.output = read_matrix(checker, given.output, name / "output", rule).matrix;
  latent.input_norm = read_norm(checker, given.input_norm, name / "input_norm", spec.hidden());
  latent.output_norm = read_norm(checker, given.output_norm, name / "output_norm", spec.hidden());
}

void read_shared(TensorChecker &checker, const moekern_layer_options &options, LayerSpec &spec,
                 Bank &shared) {
  if (options.shared == nullptr) {
    check_absent(options.shared_gate, kOptions / "shared_gate", "when options.shared is NULL");
    return;
  }
  MatrixRule rule = beside(spec.banks[0].up);
  rule.experts = exactly(1, "the number of shared experts,");
  if (spec.outer_hidden != 0) {
    rule.cols = exactly(spec.outer_hidden, "the input projection's input count");
  }
  shared = read_bank(checker, options.shared, kOptions / "shared", rule);
  if (present(options.shared_gate)) {
    const Rows gate = checker.column(options.shared_gate, kOptions / "shared_gate",
                                     activation_dtypes(shared.up), rule.cols, kReadWide);
    spec.shared_gate = gate.data;
  }
}

void read_meaning(TensorChecker &checker, const moekern_layer_options &options, LayerSpec &spec) {
  ExpertIds &meaning = spec.meaning;
  spec.ranks = check_count_or(1, options.ranks, kOptions / "ranks",
                              {1, kExperts.high / meaning.experts, "the ranks that ids can count"});
  meaning.identity_experts = check_count(options.identity_experts, kOptions / "identity_experts",
                                         spare_ids(meaning.experts * spec.ranks));
  if (present(options.expert_map)) {
    const Rows map =
        checker.column(options.expert_map, kOptions / "expert_map", {DType::i32}, kExperts, kRead);
    meaning.map = map.row<int32_t>(0);
    meaning.map_length = map.rows;
  }
}

bool weighs_input(const moekern_layer_options &options) {
  const Name name = kOptions / "weighting";
  const bool on_input = check_enum(options.weighting, name, MOEKERN_WEIGHTING_INPUT,
                                   "MOEKERN_WEIGHTING_*") == MOEKERN_WEIGHTING_INPUT;
  if (on_input && options.identity_experts != 0) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name, " is ", options.weighting,
          ", but this release runs MOEKERN_WEIGHTING_INPUT only without identity experts"});
  }
  return on_input;
}

void read_routing_and_router(TensorChecker &checker, const moekern_layer_options &options,
                             LayerSpec &spec) {
  const ExpertIds ids = spec.meaning_on_all_ranks();
  spec.logit_count = ids.map_length > 0 ? ids.map_length : ids.experts + ids.identity_experts;
  if (options.routing == nullptr) {
    check_null(options.router, kOptions / "router", "when options.routing is NULL");
    return;
  }
  const Name name = kOptions / "routing";
  const moekern_routing routing = read_struct(options.routing, name);
  spec.logit_count = replicated_experts_or(spec.logit_count, routing, name);
  spec.routing = read_routing(checker, routing, name, spec.logit_count);
  if (options.router != nullptr) {
    MatrixRule rule = kLinearRule;
    rule.plain_because = "it is a router";
    rule.rows = exactly(spec.logit_count, "the routing's expert count");
    spec.router = read_matrix(checker, options.router, kOptions / "router", rule).matrix;
  }
}

} // namespace

LayerSpec read_layer_spec(TensorChecker &checker, const moekern_layer_options *source,
                          LatentSpec &latent) {
  const moekern_layer_options options = read_struct(source, kOptions);
  LayerSpec spec;
  read_routed_banks(checker, options, spec);
  if (options.latent != nullptr) {
    read_latent(checker, options, spec, latent);
  }
  read_shared(checker, options, spec, options.latent != nullptr ? latent.shared : spec.shared);
  read_meaning(checker, options, spec);
  spec.weighs_input = weighs_input(options);
  read_routing_and_router(checker, options, spec);
  spec.dtype = spec.banks[0].up.dtype == DType::f32 ? DType::f32 : checker.half();
  return spec;
}

} // namespace moekern
