// The stages that work a row at a time and need no workspace: route, quantize and combine.
#include "src/api/row_stages.h"

#include "src/api/stage.h"
#include "src/arguments/routing.h"
#include "src/arguments/scales.h"

#include <tuple>

namespace moekern {
namespace {

void route(Backend &backend, TensorChecker &checker, const moekern_route_args &args, void *stream) {
  RouteCall call;
  call.logits = checker.rows(args.logits, kArgs / "logits", kFloatTypes, kTokens, kExperts, kRead);
  call.routing = read_routing(checker, read_struct(args.routing, kArgs / "routing"),
                              kArgs / "routing", call.logits.cols);
  const Range tokens = exactly(call.logits.rows, "the logits' token count");
  const Range top_k = exactly(call.routing.top_k, "the routing's top_k");
  call.tokens =
      read_token_routing(checker, args.token_routing, call.routing, tokens, call.logits.cols);
  call.ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, tokens, top_k, kWrite);
  call.weights = checker.rows(args.weights, kArgs / "weights", {DType::f32}, tokens, top_k, kWrite);
  if (call.logits.rows != 0) {
    backend.route(call, stream);
  }
}

void quantize(Backend &backend, TensorChecker &checker, const moekern_quantize_args &args,
              void *stream) {
  QuantizeCall call;
  checker.check_supported(args.input, kArgs / "input");
  call.input = checker.rows(args.input, kArgs / "input", kFloatTypes, kRoutes, kWidth, kReadWide);
  call.output = checker.rows(args.output, kArgs / "output", {DType::e4m3},
                             exactly(call.input.rows, "the input's row count"),
                             exactly(call.input.cols, "the input's width"), kWriteWide);
  constexpr Name kQuantization = kArgs / "quantization";
  call.quantization = read_quantization(args.quantization, kQuantization, Quantization::tokens);
  if (present(args.scale)) {
    check_zero(args.quantization, kQuantization, "with a static scale");
  }
  const Range count =
      call.quantization == Quantization::tokens ? kOnePerRow : group_count(0, call.input.cols);
  std::tie(call.scales, call.scale) =
      read_scaling(checker, args.scales, kArgs / "scales", args.scale, kArgs / "scale", call.output,
                   count, kWrite);
  if (call.input.rows != 0) {
    backend.quantize(call, stream);
  }
}

// The identity experts' input and the shared expert's term, which are both like the output.
void read_extra_terms(TensorChecker &checker, const moekern_combine_args &args, CombineCall &call) {
  const Range tokens = exactly(call.output.rows, "the output's token count");
  const auto like_output = [&](const moekern_tensor &view, const Name &name) {
    return checker.rows(view, name, {call.output.dtype}, tokens,
                        exactly(call.output.cols, "the output's width"), kReadWide);
  };
  const Name identity_input = kArgs / "identity_input";
  if (call.meaning.identity_experts != 0) {
    check_present(args.identity_input, identity_input, "with identity experts");
    call.identity_input = like_output(args.identity_input, identity_input);
  } else {
    check_absent(args.identity_input, identity_input, "when args.identity_experts is 0");
  }
  const Name shared_weights = kArgs / "shared_weights";
  if (!present(args.shared)) {
    check_absent(args.shared_weights, shared_weights, "unless args.shared is given");
    return;
  }
  call.shared = like_output(args.shared, kArgs / "shared");
  if (present(args.shared_weights)) {
    call.shared_weights =
        checker.column(args.shared_weights, shared_weights, {DType::f32}, tokens, kRead);
  }
}

void combine(Backend &backend, TensorChecker &checker, const moekern_combine_args &args,
             void *stream) {
  CombineCall call;
  call.weights = checker.rows(args.weights, kArgs / "weights", {DType::f32}, kTokens, kTopK, kRead);
  const Range routes = exactly(call.weights.rows * call.weights.cols, "the size of args.weights");
  checker.check_supported(args.input, kArgs / "input");
  call.input = checker.rows(args.input, kArgs / "input", kFloatTypes, routes, kWidth, kReadWide);
  read_combine_terms(checker, args, call);
  if (call.input.rows != 0) {
    backend.combine(call, stream);
  }
}

} // namespace

void read_combine_terms(TensorChecker &checker, const moekern_combine_args &args,
                        CombineCall &call) {
  const Range tokens = exactly(call.weights.rows, "the token count of args.weights");
  if (present(args.ids)) {
    call.ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, tokens,
                            exactly(call.weights.cols, "the width of args.weights"), kRead);
    call.meaning.experts = check_count(args.experts, kArgs / "experts", kExperts);
    call.meaning.identity_experts = check_count(args.identity_experts, kArgs / "identity_experts",
                                                spare_ids(call.meaning.experts));
  } else {
    check_zero(args.identity_experts, kArgs / "identity_experts", "unless args.ids is given");
  }
  call.output = checker.rows(args.output, kArgs / "output", {call.input.dtype}, tokens,
                             exactly(call.input.cols, "the input's width"), kWriteWide);
  read_extra_terms(checker, args, call);
}

} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_route(moekern_context context, const moekern_route_args *args,
                                            void *stream, moekern_error *error) {
  return run_stage(route, context, args, stream, error);
}

MOEKERN_EXPORT moekern_status moekern_quantize(moekern_context context,
                                               const moekern_quantize_args *args, void *stream,
                                               moekern_error *error) {
  return run_stage(quantize, context, args, stream, error);
}

MOEKERN_EXPORT moekern_status moekern_combine(moekern_context context,
                                              const moekern_combine_args *args, void *stream,
                                              moekern_error *error) {
  return run_stage(combine, context, args, stream, error);
}
