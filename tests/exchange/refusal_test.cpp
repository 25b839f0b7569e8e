// What the exchange refuses. One rank, whose all-to-all is a copy, shows all of it.
#include "support/refusal.h"

#include <cstring>

namespace test {
namespace {

constexpr moekern_status kInvalid = MOEKERN_STATUS_INVALID_ARGUMENT;
using OwnedExchange = Owned<moekern_exchange, moekern_exchange_destroy>;

int copy_to_self(void * /*user*/, const moekern_transfer *transfer) {
  std::memcpy(transfer->receive, transfer->send, transfer->send_bytes[0]);
  return 0;
}

// Valid arguments of every call. Changes are made before the exchange and the layer are.
struct Args {
  explicit Args(Arena &memory) : arena(memory) {
    options.ranks = 1;
    options.experts = 4;
    options.top_k = 2;
    options.hidden = 32;
    options.capacity = 3;
    options.dtype = kBf16;
    options.transport = MOEKERN_TRANSPORT_CALLBACK;
    options.all_to_all = copy_to_self;
    dispatch.input = run.input = arena.in(kBf16, {3, 32});
    dispatch.ids = run.ids = arena.in(kI32, {3, 2});
    dispatch.weights = combine.weights = run.weights = arena.in(kF32, {3, 2});
    dispatch.received = arena.out(kBf16, {5, 32});
    dispatch.received_ids = arena.out(kI32, {5, 2});
    dispatch.received_weights = arena.out(kF32, {5, 2});
    dispatch.received_counts = arena.out(kI32, {1});
    combine.input = arena.in(kBf16, {10, 32});
    combine.output = run.output = arena.out(kBf16, {3, 32});
    sum = {sizeof sum, arena.in(kI32, {2, 4}), arena.out(kI32, {2, 4})};
    use_weights(kBf16);
    bank.up = &up;
    bank.down = &down;
    layer.banks = &bank_pointer;
    layer.bank_count = 1;
  }

  void use_weights(int dtype) {
    up = arena.matrix(dtype, {4, 16, 32});
    down = arena.matrix(dtype, {4, 32, 16});
  }

  Outcome create() {
    return attempt(moekern_exchange_create, arena.device.handle, &options, &exchange.handle, &card);
  }

  moekern_exchange connected() {
    REQUIRE(create().status == MOEKERN_STATUS_OK);
    if (options.ranks == 1 && connects) {
      call(moekern_exchange_connect, &exchange.handle, 1, &card, 1);
    }
    return exchange.handle;
  }

  Arena &arena;
  moekern_exchange_options options = sized<moekern_exchange_options>();
  OwnedExchange exchange;
  moekern_exchange_card card{};
  bool connects = true, names_exchange = true;
  void *stream = nullptr;
  moekern_dispatch_args dispatch = sized<moekern_dispatch_args>();
  moekern_combine_args combine = sized<moekern_combine_args>();
  moekern_sum_args sum{};
  moekern_matrix up{}, down{};
  moekern_bank bank = sized<moekern_bank>();
  const moekern_bank *bank_pointer = &bank;
  moekern_layer_options layer = sized<moekern_layer_options>();
  moekern_layer_args run = sized<moekern_layer_args>();
};

Outcome create(Args &a) { return a.create(); }

Outcome dispatch(Args &a) {
  return attempt(moekern_exchange_dispatch, a.connected(), &a.dispatch, a.stream);
}

Outcome sum(Args &a) { return attempt(moekern_exchange_sum, a.connected(), &a.sum, a.stream); }

Outcome combine_alone(Args &a) {
  return attempt(moekern_exchange_combine, a.connected(), &a.combine, a.stream);
}

// Into memory of its own, so that the arena stays untouched.
void dispatch_aside(Args &a) {
  Arena other(a.arena.device);
  const Args valid(other);
  call(moekern_exchange_dispatch, a.connected(), &valid.dispatch, nullptr);
}

Outcome combine(Args &a) {
  dispatch_aside(a);
  return attempt(moekern_exchange_combine, a.exchange.handle, &a.combine, a.stream);
}

Outcome dispatch_twice(Args &a) {
  dispatch_aside(a);
  return attempt(moekern_exchange_dispatch, a.exchange.handle, &a.dispatch, a.stream);
}

Outcome run(Args &a) {
  Owned<moekern_layer, moekern_layer_destroy> layer;
  Outcome outcome = attempt(moekern_layer_create, a.arena.device.handle, &a.layer, &layer.handle);
  if (outcome.status != MOEKERN_STATUS_OK) {
    return outcome;
  }
  a.run.exchange = a.names_exchange ? a.connected() : a.run.exchange;
  return attempt(moekern_layer_run, layer.handle, a.arena.workspace.handle, &a.run, a.stream);
}

void use_fp8(Args &a, size_t scales) {
  a.use_weights(kE4m3);
  a.options.payload = kE4m3;
  a.options.payload_scales = scales;
}

void bring_fp8(Args &a) {
  a.run.input = a.arena.in(kE4m3, {3, 32});
  a.run.input_scales = a.arena.in(kF32, {3, 1});
}

const std::vector<Change<Args>> kBadOptions{
    {create, CHANGE(a.options.ranks = 0), "options.ranks is 0"},
    {create, CHANGE(a.options.ranks = MOEKERN_MAX_EXCHANGE_RANKS + 1), "options.ranks is 1025"},
    {create, CHANGE(a.options.ranks = 3), "options.ranks is 3, but must divide"},
    {create, CHANGE(a.options.rank = 1), "options.rank is 1"},
    {create, CHANGE(a.options.experts = 0), "options.experts is 0"},
    {create, CHANGE(a.options.top_k = 33), "options.top_k is 33"},
    {create, CHANGE(a.options.hidden = 24), "options.hidden is 24"},
    {create, CHANGE(a.options.capacity = 0), "options.capacity is 0"},
    {create, CHANGE(a.options.ranks = a.options.experts = 64; a.options.capacity = 65537),
     "options.capacity is 65537"},
    {create, CHANGE(a.options.route_capacity = 7), "options.route_capacity is 7"},
    {create, CHANGE(a.options.dtype = kE4m3), "options.dtype is 4"},
    {create, CHANGE(a.options.payload = kF16), "options.payload is 3"},
    {create, CHANGE(a.options.payload_scales = 1), "options.payload_scales is 1"},
    {create, CHANGE(use_fp8(a, 3)), "options.payload_scales is 3"},
    {create, CHANGE(a.options.mode = 2), "options.mode is 2"},
    {create, CHANGE(a.options.counts = -1), "options.counts is -1"},
    {create, CHANGE(a.options.transport = 3), "options.transport is 3"},
    {create, CHANGE(a.options.timeout_ms = size_t{1} << 31), "options.timeout_ms is 2147483648"},
    {create, CHANGE(a.options.reserved = 1), "options.reserved is 1"},
    {create, CHANGE(a.options.all_to_all = nullptr), "options.all_to_all is NULL"},
    {create, CHANGE(a.options.nccl_comm = &a), "options.nccl_comm is 0x"},
    {create, CHANGE(a.options.transport = MOEKERN_TRANSPORT_NCCL), "options.all_to_all is 0x"},
    {create, CHANGE(a.options.transport = 0; a.options.all_to_all = nullptr),
     "options.transport is 0", kUnsupported},
};

const std::vector<Change<Args>> kBadSteps{
    {dispatch, CHANGE(a.connects = false), "not connected"},
    {dispatch, CHANGE(a.stream = &a), "stream is 0x"},
    {dispatch, CHANGE(a.options.capacity = 2), "args.input.shape[0] is 3"},
    {dispatch, CHANGE(a.options.hidden = 16), "args.input.shape[1] is 32"},
    {dispatch, CHANGE(a.options.top_k = 3), "args.ids.shape[1] is 2"},
    {dispatch, CHANGE(a.options.payload = kE4m3), "args.input.dtype is 2"},
    {dispatch, CHANGE(a.dispatch.input_scales = a.dispatch.weights), "args.input_scales is given"},
    {dispatch, CHANGE(use_fp8(a, 2); a.dispatch.input.dtype = kE4m3), "args.input_scales.dtype"},
    {dispatch, CHANGE(a.dispatch.weights.shape[0] = 2), "args.weights.shape[0] is 2"},
    {dispatch, CHANGE(a.dispatch.received.data = a.dispatch.input.data), "overlaps args.input"},
    {dispatch, CHANGE(a.dispatch.received_ids.dtype = kI64), "args.received_ids.dtype is 6"},
    {dispatch, CHANGE(a.dispatch.received_weights.shape[0] = 4), "received_weights.shape[0] is 4"},
    {dispatch, CHANGE(a.dispatch.received_counts.shape[0] = 2), "received_counts.shape[0] is 2"},
    {dispatch_twice, CHANGE(), "its next step must be moekern_exchange_combine"},
    {combine_alone, CHANGE(), "no dispatch to combine"},
    {combine, CHANGE(a.combine.input.shape[0] = 6), "args.input.shape[0] is 6"},
    {combine, CHANGE(a.options.mode = MOEKERN_EXCHANGE_LEAN), "args.input.shape[0] is 10"},
    {combine, CHANGE(a.combine.weights.shape[0] = 2), "args.weights.shape[0] is 2"},
    {combine, CHANGE(a.combine.output.dtype = kF16), "args.output.dtype is 3"},
    {combine, CHANGE(a.combine.ids = a.run.ids; a.combine.experts = 5), "args.experts is 5"},
    {sum, CHANGE(a.sum.input.dtype = kF32), "args.input.dtype is 1"},
    {sum, CHANGE(a.sum.output.dtype = kI64), "args.output.dtype is 6"},
    {sum, CHANGE(a.sum.output.shape[1] = 3), "args.output.shape[1] is 3"},
    {sum, CHANGE(a.sum.input = a.sum.output; set_strides(a.sum.input, 5)), "the very same view"},
    {run, CHANGE(a.layer.ranks = 1025), "options.ranks is 1025"},
    {run, CHANGE(a.layer.ranks = 1024; a.layer.identity_experts = 1), "identity_experts is 1"},
    {run, CHANGE(a.layer.ranks = 2; a.names_exchange = false), "args.exchange is the null handle"},
    {run, CHANGE(a.names_exchange = false; a.run.exchange = {a.arena.device.handle.opaque}),
     "must be that of an exchange", MOEKERN_STATUS_INVALID_HANDLE},
    {run, CHANGE(a.layer.ranks = 2), "args.exchange has ranks 1, but must have 2"},
    {run, CHANGE(a.options.experts = 8), "args.exchange has experts 8"},
    {run, CHANGE(a.options.hidden = 16), "args.exchange has hidden 16"},
    {run, CHANGE(a.options.top_k = 1), "args.exchange has top_k 1"},
    {run, CHANGE(a.options.dtype = kF16), "args.exchange has dtype f16"},
    {run, CHANGE(a.options.capacity = 2), "args.input.shape[0] is 3"},
    {run, CHANGE(a.options.payload = kE4m3), "do not all quantise"},
    {run, CHANGE(use_fp8(a, 2)), "args.exchange has payload_scales 2"},
    {run, CHANGE(use_fp8(a, 0); bring_fp8(a)), "args.exchange has payload_scales 0"},
    {run, CHANGE(a.use_weights(kE4m3); bring_fp8(a)), "args.exchange has payload bf16"},
    {run, CHANGE(a.connects = false), "not connected"},
};

TEST_CASE("an exchange refuses bad options and steps, and writes nothing", "[exchange]") {
  Arena arena(shared_device(Backend::cpu));
  check_refused(arena, kBadOptions);
  check_refused(arena, kBadSteps);
  check_accepted<Args>(arena, {{dispatch, CHANGE(), "dispatch"},
                               {combine, CHANGE(), "combine"},
                               {sum, CHANGE(), "sum"},
                               {run, CHANGE(), "a layer"},
                               {run, CHANGE(use_fp8(a, 1)), "an fp8 payload"},
                               {run, CHANGE(use_fp8(a, 1); bring_fp8(a)), "an fp8 input"}});
}

TEST_CASE("one thread connects all ranks, by their own cards alone", "[exchange]") {
  Arena arena(shared_device(Backend::cpu));
  std::deque<Args> ranks;
  // The last two are strangers: one like rank 1, and one that counts otherwise.
  for (const size_t rank : {0, 1, 1, 1}) {
    Args &made = ranks.emplace_back(arena);
    made.options.ranks = 2;
    made.options.rank = rank;
    made.options.counts = ranks.size() == 4 ? MOEKERN_COUNTS_EXACT : MOEKERN_COUNTS_FIXED;
    REQUIRE(made.create().status == MOEKERN_STATUS_OK);
  }
  const auto connect = [&](const Indices &own, const Indices &from) {
    std::vector<moekern_exchange> exchanges;
    std::vector<moekern_exchange_card> cards;
    for (const size_t index : own) {
      exchanges.push_back(ranks[index].exchange.handle);
    }
    for (const size_t index : from) {
      cards.push_back(index < ranks.size() ? ranks[index].card : moekern_exchange_card{});
    }
    return attempt(moekern_exchange_connect, exchanges.data(), exchanges.size(), cards.data(),
                   cards.size());
  };
  CHECK(refused(connect({}, {0, 1}), kInvalid, "exchange_count is 0"));
  CHECK(refused(connect({0}, {0}), kInvalid, "card_count is 1"));
  CHECK(refused(connect({0}, {0, 9}), kInvalid, "cards[1] is no card"));
  CHECK(refused(connect({0}, {1, 0}), kInvalid, "cards[0] is of rank 1"));
  CHECK(refused(connect({0}, {0, 3}), kInvalid, "cards[1] has counts 1 and cards[0] has 0"));
  CHECK(refused(connect({0, 1}, {0, 2}), kInvalid, "exchanges[1] is of rank 1"));
  CHECK(refused(connect({0, 0}, {0, 1}), kInvalid, "exchanges[1] repeats"));
  CHECK(connect({1, 0}, {0, 1}).status == MOEKERN_STATUS_OK);
  CHECK(refused(connect({0}, {0, 1}), kInvalid, "connected already"));
}

TEST_CASE("a callback may ask for the status, makes no step, and its failure sticks",
          "[exchange]") {
  Arena arena(shared_device(Backend::cpu));
  Args args(arena);
  args.options.user = &args;
  args.options.all_to_all = [](void *user, const moekern_transfer *transfer) {
    const Args &own = *static_cast<Args *>(user);
    CHECK(transfer->ranks == own.options.ranks);
    CHECK(transfer->timeout_ms == 30000);
    CHECK(attempt(moekern_exchange_status, own.exchange.handle).status == MOEKERN_STATUS_OK);
    CHECK(refused(attempt(moekern_exchange_sum, own.exchange.handle, &own.sum, nullptr), kInvalid,
                  "in use by another call"));
    return 42;
  };
  CHECK(refused(sum(args), MOEKERN_STATUS_PEER_FAILED, "gave 42"));
  const moekern_exchange handle = args.exchange.handle;
  CHECK(refused(attempt(moekern_exchange_status, handle), MOEKERN_STATUS_PEER_FAILED, "gave 42"));
  CHECK(attempt(moekern_exchange_destroy, handle).status == MOEKERN_STATUS_OK);
  CHECK(refused(attempt(moekern_exchange_status, handle), MOEKERN_STATUS_INVALID_HANDLE, "0x"));
}

// Rows 0 to 3 hash to multiples of three.
TEST_ON_EVERY_BACKEND(offset, "replica_offset turns the choice of replicas", "[route]") {
  Router router{{}, 1};
  router.replica_slots = Table(kI32, 1, 3, {10, 11, 12});
  router.replica_counts = Table(kI32, 1, 1, {3});
  const PlacedRouter placed(device, router);
  const Table logits(kF32, 4, 1, Values(4, 0));
  Routed routed;
  Frame frame(device, false);
  moekern_route_args args = route_args(frame, placed, logits, kI32, routed);
  auto tokens = sized<moekern_token_routing>();
  args.token_routing = &tokens;
  for (tokens.replica_offset = 0; tokens.replica_offset < 5; ++tokens.replica_offset) {
    call(moekern_route, device.handle, &args, nullptr);
    frame.finish();
    CHECK(routed.ids.values() == Values(4, static_cast<double>(10 + tokens.replica_offset % 3)));
  }
  tokens.replica_offset = size_t{1} << 31;
  CHECK(refused(attempt(moekern_route, device.handle, &args, nullptr), kInvalid, "replica_offset"));
}

} // namespace
} // namespace test
