// A layer spread over ranks, against the same layer whole.
#include "../formats/codings.h"
#include "../support/mixture_call.h"
#include "../support/option_names.h"
#include "scenario.h"
#include "shard.h"

#include <array>
#include <bit>

namespace test {
namespace {

enum class Placement { contiguous, shuffled, balanced };

struct Spread {
  LayerRecipe recipe;
  Placement placement;
  bool fp8_payload = true; // where the weights are fp8
};

constexpr BankRecipe kPlain{};
constexpr BankRecipe kStatic{{.scaling = Scaling::tensor, .static_input = true}};
constexpr BankRecipe kPerToken{
    {.scaling = Scaling::channels,
     .coding = {.encoding = MOEKERN_ENCODING_SCALED, .quantization = MOEKERN_QUANTIZATION_TOKENS}}};
constexpr Recipe kGrouped{
    .score = kSigmoid, .bias_deviation = 0.1, .groups = 4, .top_groups = 2, .load = true};

const std::vector<Spread> kSpreads{
    {{"DeepSeek-V3", 4, kRouter, kGrouped, {kPlain}, kPlain}, Placement::balanced},
    {{"Qwen3-Next", 3, kSharedGate | kPadded, {}, {kPlain}, kPlain}, Placement::contiguous, false},
    {{"Llama-4", 1, kInputWeighting, {.score = kSigmoid, .renormalize = kRaw}, {kStatic}, kStatic},
     Placement::shuffled},
    {{"LongCat", 5, kIdentityExperts, {.renormalize = kRaw}, {kPerToken}}, Placement::contiguous},
    {{"ERNIE-4.5-VL", 2, kTypes, {}, {{.blocks = 2}, kPlain}, kPlain}, Placement::shuffled},
    {{"fp8 input by ids", 4, kFp8Input | kByIds, {.index_dtype = kI64}}, Placement::balanced},
};

// Each rank gets an equal share of each bank, and a map says where everything went.
void shuffle(Mixture &shard, const Rank &rank) {
  Random random("shuffle");
  const Indices ids = range(0, shard.global_ids);
  Values map(ids.begin(), ids.end());
  const size_t slots = shard.experts / rank.team.ranks;
  size_t first = 0;
  for (Experts &bank : shard.banks) {
    const Indices order = random.permutation(bank.up.experts);
    const size_t each = order.size() / rank.team.ranks;
    for (size_t place = 0; place < order.size(); ++place) {
      const size_t slot = place / each * slots + first / rank.team.ranks + place % each;
      map[first + order[place]] = static_cast<double>(slot);
    }
    first += order.size();
    keep(bank, share_of(order, rank));
  }
  shard.expert_map = Table(kI32, 1, map.size(), map);
}

moekern_tensor host_view(Table &table) {
  return {table.bytes.data(), table.dtype, 2, {table.rows, table.cols}, {}};
}

// Half as many slots again, filled by the balancer. Ids that a call brings go to first replicas.
void balance(Mixture &shard, const Rank &rank) {
  const size_t experts = shard.experts;
  Random random("balance");
  Table load = scale_table(random, 1, experts, 100);
  Table slot_experts(kI32, 1, experts * 3 / 2);
  Table slots(kI32, experts, experts / 2 + 1);
  Table counts(kI32, 1, experts);
  auto args = sized<moekern_rebalance_args>();
  args.load = flat(host_view(load));
  args.gpus = rank.team.ranks;
  args.slot_experts = flat(host_view(slot_experts));
  args.replica_slots = host_view(slots);
  args.replica_counts = flat(host_view(counts));
  call(moekern_rebalance, &args);
  const Values owners = slot_experts.values();
  keep(shard.banks[0], share_of({owners.begin(), owners.end()}, rank));
  if (shard.recipe.has(kByIds)) {
    shard.expert_map = Table(kI32, 1, experts);
    for (size_t expert = 0; expert < experts; ++expert) {
      shard.expert_map.set(0, expert, slots.at(expert, 0));
    }
  } else {
    shard.router.replica_slots = slots;
    shard.router.replica_counts = counts;
  }
}

// Leaves the mixture with this rank's experts.
Mixture &place(Mixture &shard, Placement placement, const Rank &rank) {
  if (placement == Placement::contiguous) {
    keep(shard.banks[0], share_of(range(0, shard.experts), rank));
  } else {
    (placement == Placement::shuffled ? shuffle : balance)(shard, rank);
  }
  return shard;
}

// The routes that a layer chose. Tables that are absent are not asked for.
struct Chosen {
  Table ids, weights;
};

Ending run_step(const Rank &rank, const Layer &layer, const Exchange *exchange, const Batch &batch,
                Table &output, bool in_place = false, Chosen *chosen = nullptr) {
  Frame frame(rank.device, in_place);
  moekern_layer_args args = layer_args(frame, batch, output, in_place);
  const moekern_token_routing token_routing = place(frame, batch.routing);
  args.token_routing = batch.ids.present() ? nullptr : &token_routing;
  args.exchange = exchange != nullptr ? exchange->handle : moekern_exchange{};
  if (chosen != nullptr) {
    args.chosen_ids = frame.out(chosen->ids);
    args.chosen_weights = frame.out(chosen->weights);
  }
  const moekern_batch_limits limits{sizeof limits, batch.input.rows, batch.ids.cols, args.exchange};
  size_t bytes = 0;
  call(moekern_layer_scratch_size, layer.handle, &limits, &bytes);
  const Workspace workspace(rank.device, bytes);
  Ending ending{MOEKERN_STATUS_OK, ""};
  if (exchange != nullptr) {
    ending = exchange->step(moekern_layer_run, layer.handle, workspace.handle, &args);
  } else {
    layer.enqueue(workspace, args, rank.stream);
  }
  frame.finish(rank.stream);
  workspace.check_guards();
  return ending;
}

// The same seeded layer twice: whole, and as this rank's shard.
class Twins {
public:
  Twins(Rank &rank, const Spread &spread, int format, size_t hidden = 144)
      : rank_(rank), spread_(spread), geometry_{0, spread.recipe.banks.size() > 1 ? size_t{8} : 2,
                                                hidden, 32, 16},
        random_(spread.recipe.name), whole_(random_, spread.recipe, geometry_, format),
        shard_(whole_), placed_whole_(rank.device, whole_),
        placed_shard_(rank.device, place(shard_, spread.placement, rank)),
        whole_layer_(rank.device, placed_whole_.options),
        shard_layer_(rank.device, over_ranks(placed_shard_.options, rank)) {}

  moekern_exchange_options options(size_t capacity, int mode, int counts) const {
    size_t slots = 0;
    for (const Experts &bank : shard_.banks) {
      slots += bank.up.experts * rank_.team.ranks;
    }
    auto options = rank_.options(slots, spread_.recipe.top_k, whole_.hidden, capacity);
    options.dtype = activation_dtype(whole_.format);
    options.mode = mode;
    options.counts = counts;
    if (const Experts &bank = whole_.banks[0]; bank.quantizes() && spread_.fp8_payload) {
      const bool per_token = bank.style.coding.quantization == MOEKERN_QUANTIZATION_TOKENS;
      options.payload = kE4m3;
      options.payload_scales = bank.input_scale.present() ? 0
                               : per_token                ? 1
                                                          : blocks_of(whole_.hidden, kGroup);
    }
    return options;
  }

  Batch draw(size_t tokens) const {
    Random random(1000 * tokens + rank_.index);
    return whole_.draw_batch(random, tokens);
  }

  Ending run(const Exchange &exchange, const Batch &batch, Table &output,
             Chosen *chosen = nullptr) const {
    return run_step(rank_, shard_layer_, &exchange, batch, output, rank_.index % 2 == 1, chosen);
  }

  void require_same_bits(const Exchange &exchange, const Batch &batch) {
    Table got;
    Table want;
    Chosen got_routes;
    if (const size_t tokens = batch.input.rows; tokens % 2 == 0 && !batch.ids.present()) {
      got_routes = {{kI64, tokens, spread_.recipe.top_k}, {kF32, tokens, spread_.recipe.top_k}};
    }
    Chosen want_routes = got_routes;
    require(run(exchange, batch, got, &got_routes), MOEKERN_STATUS_OK);
    run_step(rank_, whole_layer_, nullptr, batch, want, false, &want_routes);
    require(same_bits("output", got, want), where());
    require(same_bits("chosen weights", got_routes.weights, want_routes.weights), where());
    if (!shard_.router.replica_slots.present()) { // else the shard's ids are slots
      require(same_bits("chosen ids", got_routes.ids, want_routes.ids), where());
    }
    require(placed_shard_.router.load().bytes == placed_whole_.router.load().bytes,
            "load counts the rank's own tokens, by expert");
  }

  void require_close(const Exchange &exchange, const Batch &batch) const {
    Table got;
    require(run(exchange, batch, got), MOEKERN_STATUS_OK);
    if (got.rows > 0) {
      require(whole_.obeyed_by(placed_whole_.run_stages(batch).by_ids, got), where());
    }
  }

private:
  std::string where() const { return text(spread_.recipe.name, " in ", name_of(whole_.format)); }

  Rank &rank_;
  const Spread &spread_;
  Geometry geometry_;
  Random random_;
  Mixture whole_, shard_;
  PlacedMixture placed_whole_, placed_shard_;
  Layer whole_layer_, shard_layer_;
};

constexpr size_t kCapacity = 12;

// All ranks full, then some with one token and some with none, then one rank alone.
Indices token_counts(const Rank &rank) {
  return {kCapacity, rank.index % 3, rank.index == 1 ? kCapacity - 1 : 0};
}

// Drawing weights is what takes time, so the teams share the formats of each spread.
int format_in_turn(const Rank &rank, size_t spread) {
  const std::array formats{kE4m3, kBf16, rank.device.is_cuda() || spread % 2 == 1 ? kF16 : kF32};
  return formats[(spread + std::bit_width(rank.team.ranks) + rank.team.transport) % formats.size()];
}

TEST_ON_EVERY_TEAM(exact_layers, "exact mode gives the bits of one rank, under any placement") {
  for (size_t index = 0; index < kSpreads.size(); ++index) {
    Twins twins(rank, kSpreads[index], format_in_turn(rank, index));
    for (const int counts : {MOEKERN_COUNTS_FIXED, MOEKERN_COUNTS_EXACT}) {
      const Exchange exchange(rank, twins.options(kCapacity, MOEKERN_EXCHANGE_EXACT, counts));
      for (const size_t tokens : token_counts(rank)) {
        twins.require_same_bits(exchange, twins.draw(tokens));
      }
    }
  }
}

TEST_CASE("cuda-portable ranks: exact mode gives the bits of one rank", "[cuda-portable][peer]") {
  check_on(exact_layers_scenario, {{Backend::cuda_portable, kPeerMemory, 2, true}});
}

TEST_WITH_TAGS_ON_EVERY_TEAM(expanded_layers, "weights for e4m3 give the bits of one rank",
                             "[four-bit-e4m3]") {
  const BankRecipe bank{for_e4m3(mxfp4())};
  const Spread spread{{"mxfp4 for e4m3", 4, kRouter, {}, {bank}, bank}, Placement::shuffled};
  Twins twins(rank, spread, kBf16);
  const Exchange exchange(rank, twins.options(kCapacity, MOEKERN_EXCHANGE_EXACT, 0));
  for (const size_t tokens : token_counts(rank)) {
    twins.require_same_bits(exchange, twins.draw(tokens));
  }
}

TEST_ON_EVERY_TEAM(lean_layers, "lean mode stays within the layer's bounds") {
  for (size_t index = 0; index < kSpreads.size(); ++index) {
    const Twins twins(rank, kSpreads[index], format_in_turn(rank, index));
    const int counts = index % 2 == 0 ? MOEKERN_COUNTS_FIXED : MOEKERN_COUNTS_EXACT;
    const Exchange exchange(rank, twins.options(kCapacity, MOEKERN_EXCHANGE_LEAN, counts));
    twins.require_close(exchange, twins.draw(rank.index % 3 == 1 ? 0 : kCapacity));
  }
}

TEST_ON_EVERY_TEAM(one_busy_rank, "every route may go to one rank") {
  const Spread spread{{"by ids", 3, kByIds}, Placement::contiguous};
  Twins twins(rank, spread, kBf16);
  const Exchange exchange(rank, twins.options(kCapacity, MOEKERN_EXCHANGE_EXACT, 0));
  Random random(rank.index);
  twins.require_same_bits(exchange,
                          batch_with_ids(random, {kCapacity, 16, 3, 144}, kBf16, Load::single));
}

TEST_WITH_TAGS_ON_EVERY_TEAM(idle_ranks, "ranks finish with fewer routes than experts, or none",
                             "[faults]") {
  constexpr size_t kLocal = 16;
  Random random("idle ranks");
  const Shape shape{1, kLocal * rank.team.ranks, 8, 128, 128};
  const Model whole(rank.device, random, shape, kBf16);
  Experts own = whole.experts;
  keep(own, share_of(range(0, shape.experts), rank));
  const Bank bank(rank.device, own);
  const LayerOptions options(bank, nullptr);
  const Layer layer(rank.device, over_ranks(options.options, rank));
  const Exchange exchange(rank, rank.options(shape.experts, shape.top_k, shape.hidden, 1));
  Random own_random(rank.index);
  for (const size_t chosen_from : {shape.experts, kLocal}) {
    const Batch batch = batch_with_ids(own_random, {1, chosen_from, shape.top_k, shape.hidden},
                                       kBf16, Load::uniform);
    Table got;
    Table want;
    require(run_step(rank, layer, &exchange, batch, got), MOEKERN_STATUS_OK);
    run_step(rank, whole.layer, nullptr, batch, want);
    require(same_bits("output", got, want), text("ids below ", chosen_from));
  }
}

// Between them these take each build of the kernels that send, reply and add replies.
TEST_ALONE(lone_layers, "a layer keeps its bits, and its bounds when lean") {
  const Spread plain{{"plain", 2}, Placement::contiguous};
  for (const auto &[spread, format] : {std::pair{&plain, kF16}, {&kSpreads[0], kE4m3}}) {
    Twins twins(rank, *spread, format);
    twins.require_same_bits(Exchange(rank, twins.options(3, MOEKERN_EXCHANGE_EXACT, 0)),
                            twins.draw(3));
  }
  const Twins twins(rank, plain, kE4m3);
  twins.require_close(Exchange(rank, twins.options(3, MOEKERN_EXCHANGE_LEAN, 0)), twins.draw(3));
}

TEST_ON_EVERY_TEAM(large_batch, "a batch of several chunks keeps its bits") {
  const size_t tokens = rank.device.is_cuda() ? 21000 : 2100;
  Twins twins(rank, kSpreads[0], kE4m3, 16);
  const Batch batch = twins.draw(rank.index == 1 ? tokens : 30);
  for (const int counts : {MOEKERN_COUNTS_FIXED, MOEKERN_COUNTS_EXACT}) {
    twins.require_same_bits(Exchange(rank, twins.options(tokens, MOEKERN_EXCHANGE_EXACT, counts)),
                            batch);
  }
  twins.require_close(Exchange(rank, twins.options(tokens, MOEKERN_EXCHANGE_LEAN, 0)), batch);
}

// These replicas differ, so the output tells which one ran.
TEST_ON_EVERY_TEAM(spread_replicas, "the single tokens of the ranks take different replicas") {
  const size_t ranks = rank.team.ranks;
  Random random("replicas");
  const Shape shape{1, ranks, 1, 32, 32};
  const Model whole(rank.device, random, shape, kBf16);
  const Indices slots = range(0, ranks);
  Router router{{}, 1};
  router.replica_slots = Table(kI32, 1, ranks, {slots.begin(), slots.end()});
  router.replica_counts = Table(kI32, 1, 1, {static_cast<double>(ranks)});
  const PlacedRouter placed(rank.device, router);
  Experts own = whole.experts;
  keep(own, {rank.index});
  const Bank bank(rank.device, own);
  const LayerOptions options(bank, &placed.routing);
  const Layer layer(rank.device, over_ranks(options.options, rank));
  const Exchange exchange(rank, rank.options(ranks, 1, shape.hidden, 4));

  const Batch batch = batch_with_logits(random, {1, 1, 1, shape.hidden}, kBf16);
  Table got;
  require(run_step(rank, layer, &exchange, batch, got), MOEKERN_STATUS_OK);
  const Table want = whole.layer.run({.input = batch.input,
                                      .ids = Table(kI32, 1, 1, {static_cast<double>(rank.index)}),
                                      .weights = Table(kF32, 1, 1, {1})});
  require(same_bits("output", got, want), "the replica of the token's rank");
}

TEST_ON_EVERY_TEAM(other_scales, "ranks whose static scales differ get zeros and a status") {
  const LayerRecipe recipe{"static", 2, 0, {}, {kStatic}};
  Random random(recipe.name);
  Mixture shard(random, recipe, {0, 2, 144, 32, 16}, kE4m3);
  Table &scale = shard.banks[0].input_scale;
  scale.set(0, 0, scale.at(0, 0) * (rank.index == 1 ? 2 : 1));
  const PlacedMixture placed(rank.device, place(shard, Placement::contiguous, rank));
  const Layer layer(rank.device, over_ranks(placed.options, rank));
  moekern_exchange_options options = rank.options(shard.experts, 2, 144, 3);
  options.payload = kE4m3;
  const Exchange exchange(rank, options);
  Table output;
  require(run_step(rank, layer, &exchange, shard.draw_batch(random, 3), output),
          MOEKERN_STATUS_PEER_FAILED, "another input_scale");
  require(output.values() == Values(3 * output.cols, 0), "the output is zero");
}

TEST_DEADLINE_ON_EVERY_TEAM(layer_without_peer,
                            "a layer whose peer is killed gives zeros and a status") {
  Twins twins(rank, kSpreads[0], kBf16);
  const Exchange exchange(rank, impatient(twins.options(kCapacity, MOEKERN_EXCHANGE_EXACT, 0)));
  twins.require_same_bits(exchange, twins.draw(3));
  rank.meet();
  rank.meets = false;
  if (rank.index == 0) {
    return rank.die();
  }
  Table output;
  require(twins.run(exchange, twins.draw(3), output), MOEKERN_STATUS_PEER_FAILED);
  require(output.values() == Values(3 * output.cols, 0), "the output is zero");
}

} // namespace
} // namespace test
