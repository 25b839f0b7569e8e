#include "src/edge.h"
#include "src/recipes.h"
#include "src/structs.h"
#include "src/workspace.h"

namespace moekern {
namespace {

struct Layer {
  using Handle = moekern_layer;
  static constexpr Kind kKind = Kind::layer;

  std::shared_ptr<Context> context; // first, so that it outlives the runner
  LayerSpec spec;
  Footprint weights;
  std::unique_ptr<LayerRunner> runner;

  bool has_routing() const { return spec.routing.top_k != 0; }
};

LayerSpec read_spec(TensorChecker &checker, const moekern_layer_options *source) {
  const Name name = "options";
  const moekern_layer_options options = read_struct(source, name);
  if (options.bank_count != 1) {
    fail(options.bank_count == 0 ? MOEKERN_STATUS_INVALID_ARGUMENT : MOEKERN_STATUS_UNSUPPORTED,
         {name / "bank_count", " is ", options.bank_count, ", but must be 1 in this release"});
  }
  check_not_null(static_cast<const void *>(options.banks), name / "banks");
  const Name bank_name = name / "banks[0]";
  const moekern_bank bank = read_struct(options.banks[0], bank_name);

  LayerSpec spec;
  spec.banks[0].gate = read_matrix(checker, bank.gate, bank_name / "gate", {});
  MatrixRule rule = like_gate(spec.banks[0].gate);
  spec.banks[0].up = read_matrix(checker, bank.up, bank_name / "up", rule);
  std::swap(rule.rows, rule.cols);
  spec.banks[0].down = read_matrix(checker, bank.down, bank_name / "down", rule);
  if (options.routing != nullptr) {
    spec.routing =
        read_routing(checker, options.routing, name / "routing", spec.banks[0].gate.experts);
  }
  spec.bank_count = 1;
  spec.banks[0].activation.function = Function::silu;
  spec.logit_count = spec.meaning.experts = spec.banks[0].gate.experts;
  return spec;
}

LayerCall read_call(TensorChecker &checker, const Layer &layer, const moekern_layer_args *source) {
  const Name name = "args";
  const moekern_layer_args args = read_struct(source, name);
  const DTypes dtype{activation_dtype(layer.spec.banks[0].gate)};
  const Range hidden = exactly(layer.spec.banks[0].gate.cols, "the layer's hidden size");
  const bool in_place = args.output.data == args.input.data;

  LayerCall call;
  call.input = checker.rows(args.input, name / "input", dtype, kTokens, hidden,
                            {.access = in_place ? Access::aliased : Access::read, .wide = true});
  const Range tokens = exactly(call.input.rows, "the input's token count");
  call.output = checker.rows(args.output, name / "output", dtype, tokens, hidden, kWriteWide);
  if (in_place && call.output.stride != call.input.stride) {
    refuse({"args.output overlaps args.input with a row stride of ", call.output.stride,
            ", but must then be the very same view, of stride ", call.input.stride});
  }

  if (present(args.logits)) {
    check_absent(args.ids, name / "ids", "when args.logits is given");
    check_absent(args.weights, name / "weights", "when args.logits is given");
    if (!layer.has_routing()) {
      check_absent(args.logits, name / "logits", "for a layer created without a routing");
    }
    call.logits =
        checker.rows(args.logits, name / "logits", kLogitTypes, tokens,
                     exactly(layer.spec.banks[0].gate.experts, "the layer's expert count"), kRead);
  } else if (present(args.ids)) {
    call.ids = checker.rows(args.ids, name / "ids", kIdTypes, tokens, kTopK, kRead);
    call.weights = checker.rows(args.weights, name / "weights", {DType::f32}, tokens,
                                exactly(call.ids.cols, "the ids' experts per token"), kRead);
  } else {
    refuse({"args.logits and args.ids are both absent, but one must be given"});
  }
  return call;
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_layer_create(moekern_context context,
                                                   const moekern_layer_options *options,
                                                   moekern_layer *layer, moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(layer, "layer");
    TensorChecker checker(*owner->backend);
    const LayerSpec spec = read_spec(checker, options);
    *layer = publish(std::make_shared<Layer>(
        Layer{owner, spec, checker.footprint(), owner->backend->plan_layer(spec)}));
  });
}

MOEKERN_EXPORT moekern_status moekern_layer_destroy(moekern_layer layer, moekern_error *error) {
  return guarded(error, [&] { erase_object(Kind::layer, layer.opaque); });
}

MOEKERN_EXPORT moekern_status moekern_layer_scratch_size(moekern_layer layer,
                                                         const moekern_batch_limits *limits,
                                                         size_t *bytes, moekern_error *error) {
  return guarded(error, [&] {
    const auto planned = find<Layer>(layer);
    const Name name = "limits";
    const moekern_batch_limits most = read_struct(limits, name);
    check_not_null(bytes, "bytes");
    const int tokens = check_count(most.tokens, name / "tokens", kTokens);
    const int top_k =
        check_count_or(planned->spec.routing.top_k, most.top_k, name / "top_k", kTopK);
    if (top_k == 0) {
      refuse({name / "top_k", " is 0, but must be given for a layer created without a routing"});
    }
    *bytes = tokens == 0 ? 0 : planned->runner->scratch_bytes(tokens, top_k);
  });
}

MOEKERN_EXPORT moekern_status moekern_layer_run(moekern_layer layer, moekern_workspace workspace,
                                                const moekern_layer_args *args, void *stream,
                                                moekern_error *error) {
  return guarded(error, [&] {
    const auto planned = find<Layer>(layer);
    const auto space = find<Workspace>(workspace);
    if (&space->context() != planned->context.get()) {
      refuse({"workspace is ", Phrase::address(workspace.opaque),
              ", of another context, but must belong to the layer's context"});
    }
    planned->context->check_stream(stream);
    TensorChecker checker(*planned->context->backend);
    checker.footprint() = planned->weights;
    const LayerCall call = read_call(checker, *planned, args);
    if (call.input.rows == 0) {
      return;
    }
    const int top_k = call.top_k(planned->spec.routing);
    space->use(checker.footprint(), planned->runner->scratch_bytes(call.input.rows, top_k),
               "moekern_layer_scratch_size", stream,
               [&](const Resources &resources) { planned->runner->run(call, resources); });
  });
}
