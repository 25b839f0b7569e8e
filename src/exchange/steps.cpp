// The steps of an exchange that need no layer: dispatch, combine and sum.
#include "src/api/row_stages.h"
#include "src/core/edge.h"
#include "src/core/structs.h"
#include "src/exchange/exchange.h"

namespace moekern {
namespace {

Range top_k_of(const ExchangeShape &shape) { return exactly(shape.top_k, "the exchange's top_k"); }

Range hidden_of(const ExchangeShape &shape) {
  return exactly(shape.hidden, "the exchange's hidden size");
}

Rows read_payload_scales(TensorChecker &checker, const ExchangeShape &shape,
                         const moekern_tensor &view, const Name &name, const Range &rows, Use use) {
  if (shape.payload_scales == 0) {
    check_absent(view, name, "when the exchange's payload_scales is 0");
    return {};
  }
  return checker.rows(view, name, {DType::f32}, rows,
                      exactly(shape.payload_scales, "the exchange's payload_scales"), use);
}

Outgoing read_outgoing(TensorChecker &checker, const Exchange &exchange,
                       const moekern_dispatch_args &args) {
  const ExchangeShape &shape = exchange.shape();
  const Rows input = checker.rows(args.input, kArgs / "input", {shape.payload}, exchange.tokens(),
                                  hidden_of(shape), kReadWide);
  const Range tokens = exactly(input.rows, "the input's token count");
  return {
      input,
      read_payload_scales(checker, shape, args.input_scales, kArgs / "input_scales", tokens, kRead),
      checker.rows(args.ids, kArgs / "ids", kIdTypes, tokens, top_k_of(shape), kRead),
      checker.rows(args.weights, kArgs / "weights", {DType::f32}, tokens, top_k_of(shape), kRead),
      {.experts = shape.experts}};
}

void dispatch(Exchange &exchange, TensorChecker &checker, const moekern_dispatch_args &args,
              void *stream) {
  const ExchangeShape &shape = exchange.shape();
  DispatchCall call;
  call.tokens = read_outgoing(checker, exchange, args);
  call.payload = checker.rows(args.received, kArgs / "received", {shape.payload},
                              {0, MOEKERN_MAX_EXCHANGE_ROWS, "rows"}, hidden_of(shape), kWriteWide);
  const Range rows = exactly(call.payload.rows, "the row count of args.received");
  call.scales = read_payload_scales(checker, shape, args.received_scales, kArgs / "received_scales",
                                    rows, kWrite);
  call.ids = checker.rows(args.received_ids, kArgs / "received_ids", {DType::i32}, rows,
                          top_k_of(shape), kWrite);
  call.weights = checker.rows(args.received_weights, kArgs / "received_weights", {DType::f32}, rows,
                              top_k_of(shape), kWrite);
  call.counts = checker.column(args.received_counts, kArgs / "received_counts", {DType::i32},
                               exactly(shape.ranks, "the number of ranks"), kWrite);
  exchange.exchanger().dispatch(call, stream);
  exchange.dispatched = {call.tokens.ids.rows, call.payload.rows};
}

void combine(Exchange &exchange, TensorChecker &checker, const moekern_combine_args &args,
             void *stream) {
  const ExchangeShape &shape = exchange.shape();
  const auto [tokens, received_rows] = exchange.dispatched.value();
  CombineCall call;
  call.weights =
      checker.rows(args.weights, kArgs / "weights", {DType::f32},
                   exactly(tokens, "the dispatch's token count"), top_k_of(shape), kRead);
  const Range rows = exactly(received_rows * shape.replies_per_record(),
                             shape.lean ? "the dispatch's N" : "the dispatch's N * k");
  call.input =
      checker.rows(args.input, kArgs / "input", {shape.dtype}, rows, hidden_of(shape), kReadWide);
  if (present(args.ids)) {
    check_count(args.experts, kArgs / "experts", exactly(shape.experts, "the exchange's experts"));
  }
  read_combine_terms(checker, args, call);
  exchange.exchanger().combine(call, stream);
  exchange.dispatched.reset();
}

void sum(Exchange &exchange, TensorChecker &checker, const moekern_sum_args &args, void *stream) {
  const Stacking stacking = args.input.rank == 1 ? Stacking::single : Stacking::stacked;
  const auto read = [&](const moekern_tensor &view, const Name &name, DTypes dtypes, Shape shape,
                        Access access) {
    const Tensor tensor = checker.stack(view, name, dtypes, stacking, shape, {access});
    return Rows{tensor.data, tensor.dtype, tensor.shape[0], tensor.shape[1], tensor.strides[0]};
  };
  const bool in_place = args.input.data == args.output.data;
  SumCall call;
  call.input = read(args.input, kArgs / "input", kIdTypes,
                    {{1, MOEKERN_MAX_BALANCED_LAYERS, "layers"}, kExperts},
                    in_place ? Access::aliased : Access::read);
  call.output = read(args.output, kArgs / "output", {static_cast<DType>(args.input.dtype)},
                     {exactly(call.input.rows, "the input's layer count"),
                      exactly(call.input.cols, "the input's expert count")},
                     Access::write);
  if (in_place && call.output.stride != call.input.stride) {
    refuse({"args.output overlaps args.input with a row stride of ", call.output.stride,
            ", but must then be the very same view, of stride ", call.input.stride});
  }
  exchange.exchanger().sum(call, stream);
}

template <class Args>
moekern_status run_step(void (*step)(Exchange &, TensorChecker &, const Args &, void *),
                        moekern_exchange exchange, const Args *args, void *stream,
                        moekern_error *error) {
  return guarded(error, [&] {
    const auto own = find<Exchange>(exchange);
    own->step(std::is_same_v<Args, moekern_combine_args>, stream, [&] {
      TensorChecker checker(*own->context().backend);
      step(*own, checker, read_struct(args, kArgs), stream);
    });
  });
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_exchange_dispatch(moekern_exchange exchange,
                                                        const moekern_dispatch_args *args,
                                                        void *stream, moekern_error *error) {
  return run_step(dispatch, exchange, args, stream, error);
}

MOEKERN_EXPORT moekern_status moekern_exchange_combine(moekern_exchange exchange,
                                                       const moekern_combine_args *args,
                                                       void *stream, moekern_error *error) {
  return run_step(combine, exchange, args, stream, error);
}

MOEKERN_EXPORT moekern_status moekern_exchange_sum(moekern_exchange exchange,
                                                   const moekern_sum_args *args, void *stream,
                                                   moekern_error *error) {
  return run_step(sum, exchange, args, stream, error);
}
