// The steps of an exchange on the CPU, over the caller's all-to-all.
#include "kernels/cpu/exchange/mailboxes.h"
#include "kernels/cpu/layer.h"
#include "kernels/failure.h"

namespace moekern::cpu {
namespace {

// Calls body(first, count) for each chunk of `rows`.
template <class Body> void for_each_chunk(int rows, const Body &body) {
  for (int first = 0; first < rows; first += kChunkTokens) {
    body(first, std::min(kChunkTokens, rows - first));
  }
}

// What a layer's step keeps in scratch memory, before that of the layer's parts.
struct StepScratch {
  Rows ids, weights;    // of all the rank's tokens
  Rows rounded_input;   // likewise, room for an f32 one; absent if rows travel in f32
  Rows payload, scales; // likewise, if they travel as e4m3
  Rows partial_sums;    // of one chunk of records, in lean mode
};

class CpuExchanger final : public Exchanger {
public:
  CpuExchanger(const Machine &machine, const ExchangeOptions &options)
      : machine_(machine), shape_(options.shape), rank_(options.rank), post_(machine, options) {}

  Address address() const override { return {}; }
  bool try_to_connect(std::span<const Address> /*addresses*/) override { return true; }
  Fault fault() const override { return post_.fault(); }

  void dispatch(const DispatchCall &call, void * /*stream*/) override {
    const bool arrived = post_.send_records(call.tokens) && has_room(call.ids.rows);
    const int rows = arrived ? static_cast<int>(post_.arrivals().size()) : 0;
    const Records inbox = post_.inbox();
    machine_.pool.for_each_row(rows, shape_.hidden, [&](int row) {
      const int record = post_.arrivals()[row];
      copy_row(call.payload, row, inbox.payload, record);
      copy_row(call.scales, row, inbox.scales, record);
      copy_row(call.ids, row, inbox.ids, record);
      copy_row(call.weights, row, inbox.weights, record);
    });
    fill_bytes(call.ids.slice(rows, call.ids.rows - rows), kNoExpert);
    fill_bytes(call.weights.slice(rows, call.ids.rows - rows), 0);
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      *call.counts.row<int32_t>(rank) = arrived ? post_.records_from(rank) : 0;
    }
  }

  void combine(const CombineCall &call, void * /*stream*/) override {
    reply(post_.arrivals(), call.input, [](int arrival, int /*record*/) { return arrival; });
    if (post_.send_replies()) {
      post_.add_replies(call, 0);
    } else {
      fill_bytes(call.output, 0);
    }
  }

  void sum(const SumCall &call, void * /*stream*/) override {
    if (!post_.sum(call)) {
      fill_bytes(call.output, 0);
    }
  }

  size_t scratch_bytes(const LayerRunner &layer, int tokens) const override {
    Scratch scratch;
    lay_out(tokens, scratch);
    return scratch.bytes_needed() +
           layer.scratch_bytes(std::max(tokens, most_records()), shape_.top_k);
  }

  void run(const LayerRunner &runner, const LayerCall &given, const Resources &resources) override {
    const auto &layer = static_cast<const LayerParts &>(runner);
    Scratch rest(resources.scratch);
    const StepScratch own = lay_out(given.input.rows, rest);
    const LayerCall call = choose_experts(layer, given, own, rest);
    if (!post_.send_records(outgoing(layer.spec(), call, own)) || !answer(layer, own, rest)) {
      fill_bytes(call.output, 0);
      return;
    }
    for_each_chunk(call.input.rows, [&](int first, int count) {
      post_.add_replies(layer.run_own_terms(call.slice(first, count), rest), first);
    });
  }

private:
  int most_records() const { return shape_.ranks * shape_.pair_records(); }

  bool has_room(int rows) {
    const auto arrived = static_cast<int>(post_.arrivals().size());
    return arrived <= rows || post_.note({FaultKind::too_many_rows, rank_, 0, arrived, rows});
  }

  // `place(index in records, record)` is where the results are, counted in records.
  template <class Place>
  void reply(std::span<const int> records, const Rows &results, const Place &place) const {
    const int64_t each = shape_.replies_per_record();
    machine_.pool.for_each_row(
        static_cast<int>(records.size()), each * shape_.hidden, [&](int index) {
          post_.reply(records[index], results, place(index, records[index]) * each);
        });
  }

  StepScratch lay_out(int tokens, Scratch &scratch) const {
    StepScratch own;
    own.ids = scratch.take_rows(DType::i32, tokens, shape_.top_k);
    own.weights = scratch.take_rows(DType::f32, tokens, shape_.top_k);
    if (shape_.dtype != DType::f32) {
      own.rounded_input = scratch.take_rows(shape_.dtype, tokens, shape_.hidden);
    }
    if (shape_.payload == DType::e4m3) {
      own.payload = scratch.take_rows(DType::e4m3, tokens, shape_.hidden);
    }
    if (shape_.payload_scales > 0) {
      own.scales = scratch.take_rows(DType::f32, tokens, shape_.payload_scales);
    }
    if (shape_.lean) {
      own.partial_sums =
          scratch.take_rows(shape_.dtype, std::min(most_records(), kChunkTokens), shape_.hidden);
    }
    return own;
  }

  static LayerCall choose_experts(const LayerParts &layer, LayerCall call, const StepScratch &own,
                                  const Scratch &rest) {
    if (call.ids.present()) {
      return call;
    }
    call.chosen_ids = call.ids_or(own.ids);
    call.chosen_weights = call.weights_or(own.weights);
    for_each_chunk(call.input.rows, [&](int first, int count) {
      layer.choose_experts(call.slice(first, count), rest);
    });
    call.ids = call.chosen_ids;
    call.weights = call.chosen_weights;
    return call;
  }

  Outgoing outgoing(const LayerSpec &spec, const LayerCall &call, const StepScratch &own) const {
    const Rows input = rounded(machine_, call.input, own.rounded_input);
    Outgoing tokens{input, call.input_scales, call.ids, call.weights, spec.meaning_on_all_ranks()};
    tokens.static_scale = static_scale_of(shape_, spec);
    if (input.dtype != shape_.payload) {
      const Bank &bank = spec.banks[0];
      quantize(machine_,
               {input, own.payload, own.scales, bank.input.static_scale, bank.input.quantization});
      tokens.payload = own.payload;
      tokens.scales = own.scales;
    }
    return tokens;
  }

  // Runs this rank's experts on the records where they lie, and sends their results back.
  bool answer(const LayerParts &layer, const StepScratch &own, const Scratch &rest) {
    const Records inbox = post_.inbox();
    const ExpertIds local{.experts = shape_.local_experts()};
    const std::span<const int> arrivals = post_.arrivals();
    for_each_chunk(inbox.ids.rows, [&](int first, int count) {
      const Records records = inbox.slice(first, count);
      LayerCall call;
      call.input = records.payload;
      call.input_scales = records.scales;
      call.output.dtype = shape_.dtype; // which the routes' rows have too
      call.ids = records.ids;
      call.weights = records.weights;
      Rows results = layer.run_routes(call, local, rest);
      if (shape_.lean) {
        const Rows sums = own.partial_sums.slice(0, count);
        cpu::combine(machine_, {.input = results,
                                .weights = call.weights,
                                .ids = call.ids,
                                .output = sums,
                                .meaning = local,
                                .weighs = layer.spec().combine_weighs(shape_.dtype)});
        results = sums;
      }
      reply({std::ranges::lower_bound(arrivals, first),
             std::ranges::lower_bound(arrivals, first + count)},
            results, [first](int /*index*/, int record) { return record - first; });
    });
    return post_.send_replies();
  }

  const Machine &machine_;
  ExchangeShape shape_;
  int rank_;
  Post post_;
};

} // namespace

std::unique_ptr<Exchanger> make_exchanger(const Machine &machine, const ExchangeOptions &options) {
  if (options.transport != TransportKind::callback) {
    throw Failure(MOEKERN_STATUS_UNSUPPORTED,
                  "options.transport is " + std::to_string(static_cast<int>(options.transport)) +
                      ", but must be MOEKERN_TRANSPORT_CALLBACK on the CPU");
  }
  return std::make_unique<CpuExchanger>(machine, options);
}

} // namespace moekern::cpu
