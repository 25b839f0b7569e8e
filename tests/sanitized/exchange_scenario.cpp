// Each peer sends what it was sent, so that one thread can make the steps of an exchange.
#include "scenarios.h"

#include <sanitizer/asan_interface.h>

namespace sanitized {
namespace {

// What goes wrong with which transfer.
struct Wire {
  enum Fault { none, gives_up, garbles } fault;
  size_t transfers_left;
  size_t seed;
};

void garble(std::byte *data, size_t bytes, size_t seed) {
  for (size_t at = seed % 64 * 4; at + sizeof(int) <= bytes; at += 4 * (1 + seed / 64 * 8)) {
    const int values[]{-1, 1, 2, 1000, INT32_MAX, INT32_MIN, 0};
    std::memcpy(data + at, &values[(seed + at) % std::size(values)], sizeof(int));
  }
}

int mirror(void *user, const moekern_transfer *transfer) {
  Wire sound{};
  Wire &wire = user == nullptr || user == forbidden() ? sound : *static_cast<Wire *>(user);
  const Wire::Fault fault = wire.transfers_left-- == 0 ? wire.fault : Wire::none;
  for (size_t rank = 0; rank < transfer->ranks; ++rank) {
    const auto *from =
        static_cast<const std::byte *>(transfer->send) + transfer->send_offsets[rank];
    auto *to = static_cast<std::byte *>(transfer->receive) + transfer->receive_offsets[rank];
    const size_t sent = transfer->send_bytes[rank], received = transfer->receive_bytes[rank];
    require(__asan_region_is_poisoned(const_cast<std::byte *>(from), sent) == nullptr &&
                __asan_region_is_poisoned(to, received) == nullptr,
            "transfer", "its buffers are there");
    require(sent == received || wire.fault == Wire::garbles, "transfer",
            "a rank expects what is sent to it");
    std::memcpy(to, from, std::min(sent, received));
    if (fault == Wire::garbles) {
      garble(to, received, wire.seed);
    }
  }
  return fault == Wire::gives_up ? -1 : 0;
}

bool may_fail(const moekern_exchange_options &options) {
  return options.route_capacity != 0 ||
         static_cast<const Wire *>(options.user)->fault != Wire::none;
}

class ExchangeScenario {
public:
  explicit ExchangeScenario(Scene &scene) : scene_(scene), choices_(scene.choices) {}

  void scenario() {
    if (!choices_.one_in(16)) {
      rank_.connect();
    }
    for (size_t steps = choices_.from(2, 4); steps > 0; --steps) {
      meddle(scene_);
      const size_t step = choices_.below(10);
      if (step == 9) {
        choices_.flip() ? rank_.connect() : rank_.ask_status();
      } else if (step >= 7) {
        sum();
      } else if (rank_.has_dispatched() == (step != 6)) {
        combine();
      } else {
        dispatch();
      }
    }
  }

private:
  moekern_exchange_options draw_options() {
    const size_t ranks = choices_.size(choices_.from(1, 2), {3, 4}, 8), hidden = choices_.width();
    const bool e4m3 = choices_.one_in(3);
    return {.ranks = ranks,
            .experts = ranks * choices_.from(1, 3),
            .top_k = choices_.top_k(),
            .hidden = hidden,
            .capacity = std::max<size_t>(choices_.tokens(), 1),
            .payload_scales = e4m3 ? choices_.from(0, hidden / 16) : 0,
            .dtype = choices_.real(),
            .payload = e4m3 ? kE4m3 : 0};
  }

  template <class Entry, class Args>
  bool step(Rank::Step kind, const char *name, Entry entry, const Args &args, bool tight = false) {
    rank_.expect(kind);
    scene_.expected.may_fail |= tight;
    const bool made = scene_.call(name, entry, rank_.handle(), scene_.describe(args), kNoStream);
    rank_.note(kind);
    return made;
  }

  void dispatch() {
    const int payload = shape_.payload != 0 ? shape_.payload : shape_.dtype;
    const size_t top_k = shape_.top_k, scales = shape_.payload_scales;
    const size_t tokens = shape_.capacity - choices_.below(shape_.capacity + 1);
    const bool tight = choices_.one_in(4);
    const size_t rows = tight ? choices_.below(4) : shape_.ranks * shape_.capacity;
    const moekern_dispatch_args args{
        .input = scene_.tensor(payload, {tokens, shape_.hidden}),
        .input_scales = tensor_if(scene_, scales != 0, kF32, {tokens, scales}),
        .ids = scene_.tensor(choices_.index(), {tokens, top_k}, ids_below(shape_.experts)),
        .weights = scene_.tensor(kF32, {tokens, top_k}),
        .received = scene_.tensor(payload, {rows, shape_.hidden}),
        .received_scales = tensor_if(scene_, scales != 0, kF32, {rows, scales}),
        .received_ids = scene_.tensor(kI32, {rows, top_k}),
        .received_weights = scene_.tensor(kF32, {rows, top_k}),
        .received_counts = scene_.tensor(kI32, {shape_.ranks})};
    if (step(Rank::Step::dispatch, ENTRY(exchange_dispatch), args, tight)) {
      tokens_ = tokens;
      rows_ = rows;
    }
  }

  void combine() {
    moekern_combine_args args =
        draw_combine(scene_, shape_.dtype, tokens_, shape_.top_k, shape_.hidden, shape_.experts);
    const size_t each = shape_.mode == MOEKERN_EXCHANGE_LEAN ? 1 : shape_.top_k;
    args.input = scene_.tensor(shape_.dtype, {rows_ * each, shape_.hidden});
    step(Rank::Step::combine, ENTRY(exchange_combine), args);
  }

  void sum() {
    const int dtype = choices_.index();
    const size_t layers = choices_.from(1, 3), experts = choices_.experts();
    const bool single = choices_.flip();
    const auto counters = [&] {
      return single ? scene_.tensor(dtype, {experts}) : scene_.tensor(dtype, {layers, experts});
    };
    moekern_sum_args args{.input = counters()};
    args.output = choices_.flip() ? args.input : counters();
    step(Rank::Step::other, ENTRY(exchange_sum), args);
  }

  Scene &scene_;
  Choices &choices_;
  Rank rank_{scene_, draw_options()};
  const moekern_exchange_options &shape_ = rank_.options();
  size_t tokens_ = 0, rows_ = 0; // of the last dispatch
};

} // namespace

Rank::Rank(Scene &scene, moekern_exchange_options options) : scene_(scene), options_(options) {
  Choices &choices = scene.choices;
  options_.route_capacity =
      choices.one_in(4) ? choices.from(1, options.capacity * options.top_k) : 0;
  options_.mode = choices.up_to(MOEKERN_EXCHANGE_LEAN);
  options_.counts = choices.up_to(MOEKERN_COUNTS_EXACT);
  options_.transport = MOEKERN_TRANSPORT_CALLBACK;
  options_.all_to_all = mirror;
  options_.user =
      scene.memory.copy(Wire{choices.pick({Wire::none, Wire::none, Wire::garbles, Wire::gives_up}),
                             choices.below(4), choices.below(256)});
  for (; options_.rank < options.ranks; ++options_.rank) {
    auto *handle = scene.output<moekern_exchange>();
    auto *card = scene.output<moekern_exchange_card>();
    const bool made =
        scene.call(ENTRY(exchange_create), scene.context, scene.describe(options_), handle, card);
    scene.astray |= !made;
    handles_.push_back(made ? *handle : moekern_exchange{});
    cards_.push_back(*card);
  }
  scene.descriptors.clear();
  // The others may be connected along with this one, which comes first.
  std::swap(handles_.front(), handles_[choices.below(handles_.size())]);
  handles_.resize(choices.from(1, handles_.size()));
  handle_ = handles_.front();
}

void Rank::connect() {
  const auto dead = std::find_if(handles_.begin(), handles_.end(),
                                 [&](moekern_exchange each) { return !scene_.is_live(each); });
  if (connected_ && dead != handles_.begin()) {
    scene_.expected.status = MOEKERN_STATUS_INVALID_ARGUMENT;
  } else if (dead != handles_.end()) {
    scene_.expected.status = MOEKERN_STATUS_INVALID_HANDLE;
  }
  const moekern_exchange *handles = scene_.descriptors.array(handles_.data(), handles_.size());
  const moekern_exchange_card *cards = scene_.descriptors.array(cards_.data(), cards_.size());
  connected_ |=
      scene_.call(ENTRY(exchange_connect), handles, handles_.size(), cards, cards_.size());
}

void Rank::ask_status() {
  scene_.expected.status = failure_;
  scene_.call(ENTRY(exchange_status), handle_);
}

void Rank::expect(Step step) {
  const bool in_order = connected_ && dispatched_ == (step == Step::combine);
  scene_.expected = {!scene_.is_live(handle_)        ? MOEKERN_STATUS_INVALID_HANDLE
                     : failure_ != MOEKERN_STATUS_OK ? failure_
                     : in_order                      ? MOEKERN_STATUS_OK
                                                     : MOEKERN_STATUS_INVALID_ARGUMENT,
                     may_fail(options_)};
}

void Rank::note(Step step) {
  const moekern_status status = scene_.last_status();
  if (status == MOEKERN_STATUS_OK) {
    dispatched_ = step == Step::dispatch;
  } else if (is_failed_step(status)) {
    failure_ = status;
    ask_status();
  }
}

void exchange_scenario(Scene &scene) { ExchangeScenario(scene).scenario(); }

} // namespace sanitized
