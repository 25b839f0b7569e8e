#include "src/exchange/layer.h"

namespace moekern {
namespace {

template <class Value>
void check_same(const Name &name, const char *field, Value has, Value needed, const char *whose) {
  if (has != needed) {
    refuse({name, " has ", field, " ", has, ", but must have ", needed, ", ", whose});
  }
}

// One e4m3 copy of a token must serve every routed bank.
int scales_of_quantized_input(const LayerSpec &spec, const Name &name) {
  const Bank &first = spec.banks[0];
  for (int index = 0; index < spec.bank_count; ++index) {
    const Bank &bank = spec.banks[index];
    if (!bank.quantizes() || bank.input.static_scale != first.input.static_scale ||
        (bank.input.static_scale == nullptr &&
         bank.input.quantization != first.input.quantization)) {
      refuse({name, " has an e4m3 payload, but must not, as the layer's banks do not all quantise "
                    "their input alike"});
    }
  }
  if (first.input.static_scale != nullptr) {
    return 0;
  }
  return scales_per_row(first.input.quantization, spec.hidden());
}

void check_formats(const ExchangeShape &shape, const LayerSpec &spec, const LayerCall &call,
                   const Name &name) {
  const DType dtype = spec.working_dtype(call.output.dtype);
  check_same(name, "dtype", shape.dtype, dtype,
             dtype == call.output.dtype ? "that of args.output" : "which the experts work in");
  if (call.input.dtype == DType::e4m3) {
    check_same(name, "payload", shape.payload, DType::e4m3, "the dtype of args.input");
    check_same(name, "payload_scales", shape.payload_scales, call.input_scales.cols,
               "as args.input_scales has");
  } else if (shape.payload == DType::e4m3) {
    check_same(name, "payload_scales", shape.payload_scales, scales_of_quantized_input(spec, name),
               "as the banks quantise their input");
  }
}

size_t scratch_bytes(const Exchange &exchange, const LayerRunner &runner, const Latent *latent,
                     int tokens) {
  const size_t routed = exchange.exchanger().scratch_bytes(runner, tokens);
  return latent != nullptr ? latent->scratch_bytes(tokens, routed) : routed;
}

} // namespace

std::shared_ptr<Exchange> find_exchange_for(const Context &context, const LayerSpec &spec,
                                            moekern_exchange handle, const Name &name) {
  if (handle.opaque == 0) {
    if (spec.ranks > 1) {
      refuse(
          {name, " is the null handle, but must be given for a layer of ", spec.ranks, " ranks"});
    }
    return nullptr;
  }
  auto exchange = find<Exchange>(handle);
  if (&exchange->context() != &context) {
    refuse({name, " is ", Phrase::address(handle.opaque),
            ", of another context, but must belong to the layer's context"});
  }
  const ExchangeShape &shape = exchange->shape();
  check_same(name, "ranks", shape.ranks, spec.ranks, "the layer's");
  check_same(name, "experts", shape.experts, spec.meaning_on_all_ranks().experts,
             "those of the layer's banks on all ranks");
  check_same(name, "hidden", shape.hidden, spec.hidden(), "the layer's");
  return exchange;
}

size_t scratch_bytes_with(const Exchange &exchange, const LayerRunner &runner, const Latent *latent,
                          const moekern_batch_limits &limits) {
  const Name name = "limits";
  check_count_or(0, limits.top_k, name / "top_k",
                 exactly(exchange.shape().top_k, "the exchange's top_k"));
  return scratch_bytes(exchange, runner, latent,
                       check_count(limits.tokens, name / "tokens", exchange.tokens()));
}

void run_with(Exchange &exchange, const LayerSpec &spec, const LayerRunner &runner,
              const Latent *latent, LayerCall &call, Workspace &workspace, Footprint &footprint,
              void *stream) {
  const Name name = kArgs / "exchange";
  const ExchangeShape &shape = exchange.shape();
  check_count(call.input.rows, kArgs / "input" / "shape[0]", exchange.tokens());
  check_same(name, "top_k", shape.top_k, call.top_k(spec.routing), "the call's");
  check_formats(shape, spec, call, name);
  call.tokens.replica_offset += exchange.options().rank;
  Exchanger &exchanger = exchange.exchanger();
  const Rounding rounding(*exchange.context().backend, spec, call);
  exchange.step(false, stream, [&] {
    workspace.use(footprint, scratch_bytes(exchange, runner, latent, call.input.rows),
                  "moekern_layer_scratch_size", stream, [&](const Resources &resources) {
                    run_within(rounding, latent, call, resources,
                               [&](const Resources &rest) { exchanger.run(runner, call, rest); });
                  });
  });
}

} // namespace moekern
