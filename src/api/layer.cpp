#include "src/exchange/layer.h"
#include "src/api/plan_text.h"
#include "src/api/workspace.h"
#include "src/arguments/layer_call.h"
#include "src/arguments/layer_spec.h"
#include "src/core/edge.h"
#include "src/core/structs.h"

#include <vector>

namespace moekern {
namespace {

struct Layer {
  using Handle = moekern_layer;
  static constexpr Kind kKind = Kind::layer;

  Layer(std::shared_ptr<Context> owner, const moekern_layer_options *options)
      : context(std::move(owner)) {
    TensorChecker checker(*context->backend);
    LatentSpec around;
    spec = read_layer_spec(checker, options, around);
    type_ranges.assign(spec.routing.type_ranges, spec.routing.type_ranges + spec.routing.types);
    spec.routing.type_ranges = type_ranges.data();
    tensors = checker.footprint();
    runner = context->backend->make_layer(spec);
    if (spec.outer_hidden != 0) {
      latent = std::make_unique<Latent>(*context->backend, around, spec.dtype);
    }
  }

  size_t scratch_bytes(int tokens, int top_k) const {
    const size_t routed = runner->scratch_bytes(tokens, top_k);
    return latent ? latent->scratch_bytes(tokens, routed) : routed;
  }

  std::shared_ptr<Context> context;              // first, so that it outlives the runner
  std::vector<moekern_expert_range> type_ranges; // `spec` points to them
  LayerSpec spec;
  Footprint tensors;
  std::unique_ptr<LayerRunner> runner;
  std::unique_ptr<Latent> latent; // null if it has none
};

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_layer_create(moekern_context context,
                                                   const moekern_layer_options *options,
                                                   moekern_layer *layer, moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(layer, "layer");
    *layer = publish(std::make_shared<Layer>(owner, options));
  });
}

MOEKERN_EXPORT moekern_status moekern_layer_check(moekern_context context,
                                                  const moekern_layer_options *options,
                                                  moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    TensorChecker checker(*owner->backend, Reading::shapes_only);
    LatentSpec around;
    read_layer_spec(checker, options, around);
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
    if (const auto exchange =
            find_exchange_for(*planned->context, planned->spec, most.exchange, name / "exchange")) {
      *bytes = scratch_bytes_with(*exchange, *planned->runner, planned->latent.get(), most);
      return;
    }
    const int tokens = check_count(most.tokens, name / "tokens", kTokens);
    const int top_k =
        check_count_or(planned->spec.routing.top_k, most.top_k, name / "top_k", kTopK);
    if (top_k == 0) {
      refuse({name / "top_k", " is 0, but must be given for a layer created without a routing"});
    }
    *bytes = tokens == 0 ? 0 : planned->scratch_bytes(tokens, top_k);
  });
}

MOEKERN_EXPORT moekern_status moekern_layer_plan(moekern_layer layer,
                                                 const moekern_layer_args *args, moekern_plan *plan,
                                                 moekern_error *error) {
  return guarded(error, [&] {
    const auto planned = find<Layer>(layer);
    const moekern_layer_args given = read_struct(args, kArgs);
    if (find_exchange_for(*planned->context, planned->spec, given.exchange, kArgs / "exchange")) {
      fail(MOEKERN_STATUS_UNSUPPORTED,
           {kArgs / "exchange", " is given, but this release has plans only for runs without one"});
    }
    TensorChecker checker(*planned->context->backend, Reading::shapes_only);
    LayerCall call = read_layer_call(checker, planned->spec, given);
    moekern_plan answer{};
    if (call.input.rows > 0) {
      const LayerRunner &runner = *planned->runner;
      const Rounding rounding(*planned->context->backend, planned->spec, call);
      const std::string text = rounding.plan(planned->latent ? planned->latent->plan(call, runner)
                                                             : text_of(runner.plan(call)));
      text.copy(answer.kernels, sizeof answer.kernels - 1);
    }
    write_struct(plan, answer, "plan");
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
    TensorChecker checker(*planned->context->backend, planned->tensors);
    const moekern_layer_args given = read_struct(args, kArgs);
    LayerCall call = read_layer_call(checker, planned->spec, given);
    const Latent *latent = planned->latent.get();
    if (const auto exchange = find_exchange_for(*planned->context, planned->spec, given.exchange,
                                                kArgs / "exchange")) {
      run_with(*exchange, planned->spec, *planned->runner, latent, call, *space,
               checker.footprint(), stream);
      return;
    }
    if (call.input.rows == 0) {
      return;
    }
    const int top_k = call.top_k(planned->spec.routing);
    const Rounding rounding(*planned->context->backend, planned->spec, call);
    space->use(checker.footprint(), planned->scratch_bytes(call.input.rows, top_k),
               "moekern_layer_scratch_size", stream, [&](const Resources &resources) {
                 run_within(rounding, latent, call, resources,
                            [&](const Resources &rest) { planned->runner->run(call, rest); });
               });
  });
}
