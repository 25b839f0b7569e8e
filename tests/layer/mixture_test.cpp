// What maps, identity experts and replicas mean, and tables that change under a graph.
#include "recipe_check.h"

namespace test {
namespace {

TEST_ON_EVERY_BACKEND(map_padding, "padding ids never index the expert map",
                      "[recipe][faults][memcheck]") {
  for (const int format : device.formats()) {
    for (const size_t width : {48, 128}) {
      DYNAMIC_SECTION(width << " wide in " << name_of(format)) {
        Random random("padding ids");
        const Shape shape{2, 2, 2, width, width};
        Model model(device, random, shape, format);
        Batch batch = batch_with_ids(random, shape, format, Load::uniform);
        batch.ids = Table(kI32, 2, 2, {-1, 0, -1, -1});
        const Table want = model.layer.run(batch);
        REQUIRE(obeys_layer(model.experts, batch, want));
        REQUIRE(want.row(1) == Values(width, 0));

        // The cells on both sides of the map name experts too.
        const Table cells(kI32, 6, 1, {1, -1, -1, 0, 1, 1});
        const Placed map(device, cells, Padding::none, Role::input);
        model.options.options.expert_map = {map.view(1, 4).data, kI32, 1, {4}, {}};
        model.options.options.routing = nullptr;
        const Layer mapped(device, model.options);
        for (const double padding : {-1, 4}) {
          CAPTURE(padding);
          batch.ids = Table(kI32, 2, 2, {padding, 2, padding, padding});
          CHECK(same_bits("both tokens", mapped.run(batch), want));
          CHECK(same_bits("the first", mapped.run(batch.select({0})), want.select({0})));
          CHECK(same_bits("the second", mapped.run(batch.select({1})), want.select({1})));
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(identity, "identity experts whose weights sum to 1 return the input",
                      "[recipe][faults][memcheck]") {
  constexpr size_t kIdentity = 895;
  for (const int format : device.formats()) {
    for (const size_t tokens : {1, 2, 70}) {
      DYNAMIC_SECTION(tokens << " tokens in " << name_of(format)) {
        Random random("identity");
        const Shape shape{tokens, 1, 16, 3584, 128};
        Model model(device, random, shape, format);
        model.options.options.identity_experts = kIdentity;
        const Layer layer(device, model.options);
        // Values of bf16 make every partial sum exact.
        const Table input = normal_table(random, kBf16, tokens, shape.hidden);
        Batch batch{.input = Table(activation_dtype(format), tokens, shape.hidden, input.values()),
                    .ids = Table(kI32, tokens, shape.top_k),
                    .weights = Table(kF32, tokens, shape.top_k, Values(shape.routes(), 1.0 / 16))};
        for (size_t route = 0; route < shape.routes(); ++route) {
          batch.ids.set(0, route,
                        static_cast<double>(route == 0 ? kIdentity : 1 + random.below(kIdentity)));
        }
        CHECK(same_bits("output", layer.run(batch), batch.input));
        CHECK(same_bits("in place", layer.run(batch, {.in_place = true}), batch.input));
      }
    }
  }
}

// Deals the slots out to the experts, each of which gets at least one. Gives each slot's expert.
Indices deal_slots(Random &random, size_t experts, size_t slots, Router &router) {
  Indices owners(slots);
  Indices counts(experts);
  router.replica_slots =
      Table(kI32, experts, slots - experts + 1, Values(experts * (slots - experts + 1), -1));
  size_t dealt = 0;
  for (const size_t slot : random.permutation(slots)) {
    const size_t owner = dealt < experts ? dealt++ : random.below(experts / 2);
    owners[slot] = owner;
    router.replica_slots.set(owner, counts[owner]++, static_cast<double>(slot));
  }
  router.replica_counts = Table(kI32, 1, experts, Values(counts.begin(), counts.end()));
  return owners;
}

TEST_ON_EVERY_BACKEND(replicas, "replicas change no bit, and load counts the experts",
                      "[recipe][memcheck]") {
  for (const int format : device.formats()) {
    DYNAMIC_SECTION(name_of(format)) {
      Random random("replicas");
      const Shape shape{device.is_cuda() ? size_t{700} : 100, 56, 2, 128, 128};
      const Model plain(device, random, shape, format, kDeepSeekV3);
      const Batch batch = batch_with_logits(random, shape, format);
      const Table want = plain.layer.run(batch);
      const Table winners = route(device, plain.router, batch.logits).ids;

      Router router = plain.router;
      router.load = Table(kI32, 1, shape.experts, Values(shape.experts, 0));
      const Indices owners = deal_slots(random, shape.experts, 80, router);
      Experts copies = plain.experts;
      for (Weights *matrix : {&copies.gate, &copies.up, &copies.down}) {
        *matrix = matrix->select(owners);
      }
      const Bank bank(device, copies);
      PlacedRouter placed(device, router);
      const Layer layer(device, {bank, &placed.routing});
      Table load = router.load;
      for (const size_t count : Indices{1, 2, 3, 8, 40, shape.tokens}) {
        CAPTURE(count);
        const Indices tokens = range(0, count);
        CHECK(same_bits("output", layer.run(batch.select(tokens)), want.select(tokens)));
        load = oracle::counted_load(load, winners.select(tokens));
        REQUIRE(same_bits("load", placed.load(), load));
      }
    }
  }
}

const std::vector<LayerRecipe> kWithTables{
    {"replicas, types and a map",
     2,
     kTypes | kExpertMap | kMaskedScores,
     {.bias_deviation = 0.02, .expert_scales = true, .replicas = 3, .load = true},
     {BankRecipe{}},
     BankRecipe{}},
    {"a router and a token table",
     2,
     kRouter,
     {.vocabulary = 20, .replicas = 2, .load = true},
     {BankRecipe{}, BankRecipe{.other_format = true}}},
};

TEST_ON_EVERY_BACKEND(replays, "a layer reads its tables anew at each replay",
                      "[recipe][streams]") {
  for (const LayerRecipe &recipe : kWithTables) {
    for (const size_t tokens : device.is_cuda() ? Indices{1, 8, 60, 600} : Indices{3, 30}) {
      for (const int format : device.formats()) {
        DYNAMIC_SECTION(recipe.name << ", " << tokens << " tokens in " << name_of(format)) {
          check_replays(device, recipe, {tokens, tokens <= 8 ? size_t{9} : 1, 128, 128, 0}, format);
        }
      }
    }
  }
}

} // namespace
} // namespace test
