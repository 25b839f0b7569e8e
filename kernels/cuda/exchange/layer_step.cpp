#include "kernels/cuda/exchange/layer_step.h"

namespace moekern::cuda {
namespace {

// The e4m3 copies of the rank's own tokens. Either may be absent.
struct OwnCopies {
  QuantizeCall payload, shared;
};

OwnCopies carve_copies(ScratchCarver &carver, const LayerSetup &layer, const ExchangeShape &shape,
                       const Rows &input) {
  const auto copy_for = [&](int index) {
    const Bank &bank = layer.spec.bank(index);
    const int scales = scales_per_row(bank.input.quantization, shape.hidden);
    return QuantizeCall{
        input, carver.take_rows(dtype_of(bank.input.type, shape.dtype), input.rows, shape.hidden),
        carver.take_rows(DType::f32, input.rows, scales), bank.input.static_scale,
        bank.input.quantization};
  };
  OwnCopies copies{};
  if (input.dtype == DType::e4m3) {
    return copies;
  }
  if (shape.payload == DType::e4m3) {
    copies.payload = copy_for(0);
  }
  if (const BankShape &shared = layer.shape.banks[kSharedBank]; shared.quantizes()) {
    const bool takes_payload = copies.payload.input.present() && shared.input_of == 0;
    copies.shared = takes_payload ? copies.payload : copy_for(kSharedBank);
  }
  return copies;
}

class LayerStep {
public:
  LayerStep(const CudaLayer &layer, Carrier &carrier, const Chunk &own)
      : layer_(layer), spec_(layer.setup().spec), carrier_(carrier), link_(carrier.link()),
        own_(own) {
    layer.run_routing(own_);
    copies_ = carve_copies(own_.carver, layer.setup(), link_.shape, own_.call.input);
  }

  // The shared expert takes the first chunk of the rank's tokens along with the last of the
  // records.
  void run() {
    inbox_ = carrier_.deliver(send_job(), std::nullopt, own_.stream);
    const int records = inbox_.records.ids.rows;
    int first = 0;
    for (int count = 0; (count = chunk_of(records - first)) < records - first; first += count) {
      ReplyJob job = answer(first, count, 0, 0).replies;
      job.is_last = false;
      launch_reply(link_, job, carrier_.sms(), own_.stream);
    }
    const int tokens = own_.call.input.rows;
    int count = spec_.shared.present() ? chunk_of(tokens) : tokens;
    const Answers last = answer(first, records - first, 0, count);
    const Rows replies = swap_replies(carrier_, last.replies, count, own_.stream);
    add_replies(replies, last.shared, 0, count);
    for (first = count; first < tokens; first += count) {
      count = chunk_of(tokens - first);
      add_replies(replies, answer(0, 0, first, count).shared, first, count);
    }
  }

private:
  struct Answers {
    ReplyJob replies;
    Rows shared;
  };

  int chunk_of(int rows) const { return layer_.first_chunk(rows, link_.shape.top_k); }

  SendJob send_job() const {
    const LayerCall &call = own_.call;
    SendJob job{{call.input, call.input_scales, own_.route.ids, own_.route.weights,
                 spec_.meaning_on_all_ranks(), static_scale_of(link_.shape, spec_)}};
    if (call.input.rows > 0) {
      job.prelude.route = own_.route;
      job.prelude.shared_gate = own_.shared_gate;
      QuantizeCall *next = job.prelude.quantize;
      if (copies_.payload.input.present()) {
        *next++ = copies_.payload;
        job.tokens.payload = copies_.payload.output;
        job.tokens.scales = copies_.payload.scales;
      }
      if (copies_.shared.output.data != copies_.payload.output.data) {
        *next = copies_.shared;
      }
    }
    // The sort comes next, and is small unless it has to quantise.
    const ExchangeShape &shape = link_.shape;
    const auto banks = std::span(spec_.banks).first(spec_.bank_count);
    const bool quantizes =
        shape.payload != DType::e4m3 && std::ranges::any_of(banks, &Bank::quantizes);
    job.lets_next_start = !quantizes && ceil_div(shape.ranks * shape.capacity * shape.top_k,
                                                 kSortThreads) <= carrier_.early_blocks();
    return job;
  }

  // Runs the routed banks on some records, and the shared expert on some of the rank's tokens.
  Answers answer(int first_record, int count, int first_token, int tokens) const {
    const Records records = inbox_.records.slice(first_record, count);
    const bool copied = copies_.shared.input.present();
    tokens = spec_.shared.present() ? tokens : 0;
    if (count == 0 && tokens == 0) {
      return {{records, link_.shape.replies_at(nullptr, 0)}, {}};
    }
    const int64_t likely_routes =
        int64_t{inbox_.likely_routes} * count / std::max(inbox_.records.ids.rows, 1);
    Chunk chunk{
        .call = {.input = records.payload,
                 .output = {.dtype = link_.shape.dtype},
                 .ids = records.ids,
                 .weights = records.weights,
                 .input_scales = records.scales},
        .carver = own_.carver,
        .counters = own_.counters,
        .stream = own_.stream,
        .batch = {.tokens = count,
                  .top_k = records.ids.cols,
                  .likely_routes = std::max(static_cast<int>(likely_routes), 1),
                  .shared_tokens = tokens,
                  .from_exchange = true,
                  .has_ids = true,
                  .quantized = type_of(records.payload) != ActivationType::floats},
        .shared_weights =
            own_.shared_weights != nullptr ? own_.shared_weights + first_token : nullptr,
        .delivery = Delivery{
            (copied ? copies_.shared.output : own_.call.input).slice(first_token, tokens),
            (copied ? copies_.shared.scales : own_.call.input_scales).slice(first_token, tokens),
            &link_.state->failed}};
    const LayerScratch scratch = layer_.run_delivery(chunk);
    const int routes = count * records.ids.cols;
    return {{.records = records,
             .results = scratch.outputs.slice(0, routes),
             .positions = scratch.positions,
             .weighs = spec_.combine_weighs(link_.shape.dtype)},
            tokens > 0 ? scratch.outputs.slice(routes, tokens) : Rows{}};
  }

  void add_replies(const Rows &replies, const Rows &shared, int first, int count) const {
    CombineCall call{.input = replies,
                     .weights = own_.route.weights.slice(first, count),
                     .ids = own_.route.ids.slice(first, count),
                     .output = own_.call.output.slice(first, count),
                     .meaning = spec_.meaning_on_all_ranks(),
                     .identity_input = own_.call.input.slice(first, count),
                     .shared = shared,
                     .weighs = spec_.combine_weighs(link_.shape.dtype)};
    if (own_.shared_gate.gate != nullptr && !spec_.down_weighs(link_.shape.dtype)) {
      call.shared_weights = {own_.shared_gate.weights + first, DType::f32, count, 1, 1};
    }
    launch_add_replies(link_, call, first, own_.stream);
  }

  const CudaLayer &layer_;
  const LayerSpec &spec_;
  Carrier &carrier_;
  const Link &link_;
  Chunk own_;
  OwnCopies copies_{};
  Inbox inbox_;
};

} // namespace

size_t layer_step_bytes(const CudaLayer &layer, const ExchangeShape &shape, int tokens) {
  const LayerSetup &setup = layer.setup();
  const int rows =
      layer.largest_chunk(std::max(shape.ranks * shape.pair_records(), tokens), shape.top_k);
  ScratchCarver carver;
  carve_routing(carver, setup.shape, tokens, shape.top_k);
  carve_copies(carver, setup, shape, {.dtype = shape.dtype, .rows = tokens});
  return layer.experts().scratch_bytes(carver, rows, shape.top_k);
}

void run_layer_step(const CudaLayer &layer, Carrier &carrier, const Chunk &own) {
  LayerStep(layer, carrier, own).run();
}

Rows swap_replies(Carrier &carrier, ReplyJob job, int tokens, const Stream &stream) {
  const Link &link = carrier.link();
  job.lets_next_start =
      tokens > 0 && add_replies_blocks(tokens, link.shape.hidden) <= carrier.early_blocks();
  launch_reply(link, job, carrier.sms(), stream);
  return carrier.collect_replies(stream);
}

} // namespace moekern::cuda
