// The stages that work a row at a time and need no workspace: route, quantize and combine.
#include "src/context.h"
#include "src/edge.h"
#include "src/recipes.h"
#include "src/structs.h"

namespace moekern {
namespace {

constexpr Name kArgs = "args";

RouteCall read_call(TensorChecker &checker, const moekern_route_args &args) {
  RouteCall call;
  call.logits = checker.rows(args.logits, kArgs / "logits", kLogitTypes, kTokens, kExperts, kRead);
  call.routing = read_routing(checker, args.routing, kArgs / "routing", call.logits.cols);
  const Range tokens = exactly(call.logits.rows, "the logits' token count");
  const Range top_k = exactly(call.routing.top_k, "the routing's top_k");
  call.ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, tokens, top_k, kWrite);
  call.weights = checker.rows(args.weights, kArgs / "weights", {DType::f32}, tokens, top_k, kWrite);
  return call;
}

QuantizeCall read_call(TensorChecker &checker, const moekern_quantize_args &args) {
  QuantizeCall call;
  checker.check_supported(args.input, kArgs / "input");
  call.input = checker.rows(args.input, kArgs / "input", kFloatTypes, kRoutes, kWidth, kReadWide);
  call.output = checker.rows(args.output, kArgs / "output", {DType::e4m3},
                             exactly(call.input.rows, "the input's row count"),
                             exactly(call.input.cols, "the input's width"), kWriteWide);
  call.scales = checker.scales(args.scales, kArgs / "scales", call.output, kWrite);
  return call;
}

CombineCall read_call(TensorChecker &checker, const moekern_combine_args &args) {
  CombineCall call;
  call.weights = checker.rows(args.weights, kArgs / "weights", {DType::f32}, kTokens, kTopK, kRead);
  const Range tokens = exactly(call.weights.rows, "the token count of args.weights");
  const Range routes = exactly(call.weights.rows * call.weights.cols, "the size of args.weights");
  checker.check_supported(args.input, kArgs / "input");
  call.input = checker.rows(args.input, kArgs / "input", kFloatTypes, routes, kWidth, kReadWide);
  if (present(args.ids)) {
    call.ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, tokens,
                            exactly(call.weights.cols, "the width of args.weights"), kRead);
    call.meaning.experts = check_count(args.experts, kArgs / "experts", kExperts);
  }
  call.output = checker.rows(args.output, kArgs / "output", {call.input.dtype}, tokens,
                             exactly(call.input.cols, "the input's width"), kWriteWide);
  return call;
}

// Checks `args`, and runs `stage` unless the call's tensor `sized_by` has no rows.
template <class Args, class Call>
void run_stage(moekern_context context, const Args *args, void *stream,
               void (Backend::*stage)(const Call &, void *), Rows Call::*sized_by) {
  const auto owner = find<Context>(context);
  owner->check_stream(stream);
  Backend &backend = *owner->backend;
  TensorChecker checker(backend);
  const Call call = read_call(checker, read_struct(args, kArgs));
  if ((call.*sized_by).rows != 0) {
    (backend.*stage)(call, stream);
  }
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_route(moekern_context context, const moekern_route_args *args,
                                            void *stream, moekern_error *error) {
  return guarded(error,
                 [&] { run_stage(context, args, stream, &Backend::route, &RouteCall::logits); });
}

MOEKERN_EXPORT moekern_status moekern_quantize(moekern_context context,
                                               const moekern_quantize_args *args, void *stream,
                                               moekern_error *error) {
  return guarded(
      error, [&] { run_stage(context, args, stream, &Backend::quantize, &QuantizeCall::input); });
}

MOEKERN_EXPORT moekern_status moekern_combine(moekern_context context,
                                              const moekern_combine_args *args, void *stream,
                                              moekern_error *error) {
  return guarded(error,
                 [&] { run_stage(context, args, stream, &Backend::combine, &CombineCall::input); });
}
