#include "src/arguments/layer_call.h"

#include "src/arguments/matrices.h"
#include "src/arguments/routing.h"
#include "src/arguments/scales.h"

#include <algorithm>

namespace moekern {
namespace {

constexpr Name kInput = kArgs / "input";
constexpr Name kInputScales = kArgs / "input_scales";
constexpr Name kRouterInput = kArgs / "router_input";
constexpr Name kOutput = kArgs / "output";
constexpr Name kLogits = kArgs / "logits";
constexpr Name kIds = kArgs / "ids";
constexpr Name kWeights = kArgs / "weights";
constexpr Name kChosenIds = kArgs / "chosen_ids";
constexpr Name kChosenWeights = kArgs / "chosen_weights";

// An input that the output replaces is the very same view, so only the strides remain to compare.
Access access_beside(const moekern_tensor &input, const moekern_tensor &output) {
  return input.data == output.data && input.dtype == output.dtype &&
                 input.shape[1] == output.shape[1]
             ? Access::aliased
             : Access::read;
}

void check_same_stride(const Rows &output, const Rows &input, const Name &name, Access access) {
  if (access == Access::aliased && output.stride != input.stride) {
    refuse({kOutput, " overlaps ", name, " with a row stride of ", output.stride,
            ", but must then be the very same view, of stride ", input.stride});
  }
}

// Whether the routed banks and the shared one all pass `test`.
bool every_bank(const LayerSpec &spec, bool (*test)(const Bank &)) {
  return std::all_of(spec.banks.begin(), spec.banks.begin() + spec.bank_count, test) &&
         (!spec.shared.present() || test(spec.shared));
}

[[noreturn]] void refuse_e4m3_input(const char *obstacle) {
  refuse({kInput / "dtype", " is ", static_cast<int>(DType::e4m3),
          " (e4m3), but must be the output's dtype, as ", obstacle});
}

// Absent if the banks' static scales serve.
Rows read_e4m3_scales(TensorChecker &checker, const LayerSpec &spec, const moekern_tensor &scales,
                      const Rows &input) {
  if (!every_bank(spec, [](const Bank &bank) { return bank.quantizes(); })) {
    refuse_e4m3_input("not all the layer's banks quantise their input");
  }
  if (spec.shared_gate != nullptr || spec.meaning.identity_experts != 0 || spec.outer_hidden != 0) {
    refuse_e4m3_input("the layer has a shared_gate, identity experts or a latent");
  }
  if (every_bank(spec, [](const Bank &bank) { return bank.input.static_scale != nullptr; })) {
    check_absent(scales, kInputScales, "when the banks have an input_scale");
    return {};
  }
  if (!every_bank(spec, [](const Bank &bank) { return bank.input.static_scale == nullptr; })) {
    refuse_e4m3_input("some of the layer's banks have an input_scale and some have none");
  }
  check_present(scales, kInputScales, "for e4m3 input when no bank has an input_scale");
  return read_group_scales(checker, scales, kInputScales, input,
                           group_count_or_one(scales, 0, input.cols), kRead);
}

// The checker sees to it that half tensors agree.
void check_both_or_neither_f32(const moekern_layer_args &args) {
  const auto input = static_cast<DType>(args.input.dtype);
  const auto output = static_cast<DType>(args.output.dtype);
  if (input != DType::e4m3 && (input == DType::f32) != (output == DType::f32)) {
    refuse({kInput / "dtype", " is ", args.input.dtype, " (", input, "), but must be ", output,
            ", as that of ", kOutput, " is"});
  }
}

void read_input_and_output(TensorChecker &checker, const LayerSpec &spec,
                           const moekern_layer_args &args, LayerCall &call) {
  const DTypes plain =
      (spec.dtype == DType::none ? kHalfTypes : DTypes{spec.dtype}).with(DType::f32);
  const DTypes inputs = input_dtypes(spec.banks[0].up, plain);
  check_dtype(args.input, kInput, inputs);
  check_dtype(args.output, kOutput, plain);
  check_both_or_neither_f32(args);
  const Range hidden = exactly(spec.outer_hidden != 0 ? spec.outer_hidden : spec.hidden(),
                               "the layer's hidden size");
  const Access access = access_beside(args.input, args.output);
  call.input =
      checker.rows(args.input, kInput, inputs, kTokens, hidden, {.access = access, .wide = true});
  if (call.input.dtype == DType::e4m3) {
    call.input_scales = read_e4m3_scales(checker, spec, args.input_scales, call.input);
  } else {
    check_absent(args.input_scales, kInputScales, "unless args.input is e4m3");
  }
  call.output =
      checker.rows(args.output, kOutput, plain, exactly(call.input.rows, "the input's token count"),
                   hidden, kWriteWide);
  check_same_stride(call.output, call.input, kInput, access);
}

Rows read_router_input(TensorChecker &checker, const Matrix &router, const moekern_layer_args &args,
                       const LayerCall &call, const Range &tokens) {
  if (call.input.dtype == DType::e4m3) {
    check_present(args.router_input, kRouterInput, "to run the router when args.input is e4m3");
  }
  if (call.input.cols != router.cols) {
    check_present(args.router_input, kRouterInput, "when the router's K is not the hidden size");
  }
  if (!present(args.router_input)) {
    return call.input;
  }
  if (router.cols > call.output.cols) { // a rounded row must fit into half of the output's
    checker.check_supported(args.router_input, kRouterInput);
  }
  const Access access = access_beside(args.router_input, args.output);
  const Rows input = checker.rows(args.router_input, kRouterInput, {call.output.dtype}, tokens,
                                  exactly(router.cols, "the router's input count"), {access});
  check_same_stride(call.output, input, kRouterInput, access);
  return input;
}

void read_ids(TensorChecker &checker, const moekern_layer_args &args, const Range &tokens,
              LayerCall &call) {
  const char *reason = "when args.ids is given";
  check_absent(args.router_input, kRouterInput, reason);
  check_null(args.token_routing, kArgs / "token_routing", reason);
  check_absent(args.chosen_ids, kChosenIds, reason);
  check_absent(args.chosen_weights, kChosenWeights, reason);
  call.ids = checker.rows(args.ids, kIds, kIdTypes, tokens, kTopK, kRead);
  call.weights = checker.rows(args.weights, kWeights, {DType::f32}, tokens,
                              exactly(call.ids.cols, "the ids' experts per token"), kRead);
}

Rows read_logits(TensorChecker &checker, const LayerSpec &spec, const moekern_layer_args &args,
                 const Range &tokens) {
  const char *reason = "when args.logits is given";
  check_absent(args.ids, kIds, reason);
  check_absent(args.router_input, kRouterInput, reason);
  if (spec.routing.top_k == 0) {
    check_absent(args.logits, kLogits, "for a layer created without a routing");
  }
  return checker.rows(args.logits, kLogits, kFloatTypes, tokens,
                      exactly(spec.logit_count, "the routing's expert count"), kRead);
}

void read_chosen(TensorChecker &checker, const Routing &routing, const moekern_layer_args &args,
                 const Range &tokens, LayerCall &call) {
  const Range top_k = exactly(routing.top_k, "the routing's top_k");
  if (present(args.chosen_ids)) {
    call.chosen_ids = checker.rows(args.chosen_ids, kChosenIds, kIdTypes, tokens, top_k, kWrite);
  }
  if (present(args.chosen_weights)) {
    call.chosen_weights =
        checker.rows(args.chosen_weights, kChosenWeights, {DType::f32}, tokens, top_k, kWrite);
  }
}

} // namespace

LayerCall read_layer_call(TensorChecker &checker, const LayerSpec &spec,
                          const moekern_layer_args &args) {
  LayerCall call;
  read_input_and_output(checker, spec, args, call);
  const Range tokens = exactly(call.input.rows, "the input's token count");
  if (present(args.logits)) {
    call.logits = read_logits(checker, spec, args, tokens);
  } else if (present(args.ids)) {
    read_ids(checker, args, tokens, call);
    return call;
  } else if (spec.router.present()) {
    call.router_input = read_router_input(checker, spec.router, args, call, tokens);
  } else {
    refuse({"args.logits and args.ids are both absent, but a layer without a router needs one"});
  }
  check_absent(args.weights, kWeights, "unless args.ids is given");
  call.tokens =
      read_token_routing(checker, args.token_routing, spec.routing, tokens, spec.logit_count);
  read_chosen(checker, spec.routing, args, tokens, call);
  return call;
}

} // namespace moekern
