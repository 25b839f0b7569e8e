// Seeded cases of every shape, recipe and format: each stage against the oracle, the layer against
// its stages, and each token against itself in other batches, beside hostile ones too.
#include "draws.h"
#include "recipe_check.h"
#include "support/align_call.h"
#include "support/linear_call.h"

#include <atomic>
#include <cfloat>
#include <future>

namespace test {
namespace {

void insist(const Verdict &verdict, const char *where) {
  if (!verdict) {
    throw std::runtime_error(text(where, ": ", verdict));
  }
}

// They all must give the same bits.
std::deque<Device> make_contexts(const Device &device) {
  std::deque<Device> contexts;
  moekern_context_options options = device.options;
  options.threads = 1;
  contexts.emplace_back(options, Allocation::pooled);
  options.threads = 3;
  options.pdl = MOEKERN_PDL_OFF;
  contexts.emplace_back(options, device.is_cuda() ? Allocation::pooled : Allocation::fenced);
  options.pdl = MOEKERN_PDL_ON;
  for (const int sms : device.is_cuda() ? std::vector{1, 6} : std::vector<int>{}) {
    options.max_sms = sms;
    contexts.emplace_back(options, Allocation::pooled);
  }
  return contexts;
}

Batch draw_batch(Dice &dice, const Mixture &mixture, size_t tokens) {
  Batch batch = mixture.draw_batch(dice, tokens);
  if (batch.logits.present()) {
    const Table &logits = batch.logits;
    batch.logits = Table(dice.pick({kF32, kBf16, kF16}), logits.rows, logits.cols, logits.values());
  } else if (batch.ids.present() && dice.one_in(2)) {
    const Batch loaded = batch_with_ids(
        dice, {tokens, mixture.routed_experts, batch.ids.cols}, kBf16,
        dice.pick({Load::uniform, Load::skewed, Load::same, Load::single, Load::staircase}),
        batch.ids.dtype);
    batch.ids = loaded.ids;
    batch.weights = loaded.weights;
  }
  return batch;
}

// Some of the first tokens and a few others get values that are not finite, or nearly so, in one of
// their tables. Gives the tokens that are spared.
Indices spoil(Dice &dice, Batch &batch) {
  std::vector<Table *> tables{&batch.input,        &batch.logits,       &batch.weights,
                              &batch.input_scales, &batch.router_input, &batch.routing.keys};
  std::erase_if(tables, [](const Table *table) { return !table->present(); });
  Indices spared;
  for (size_t token = 0; token < batch.input.rows; ++token) {
    if (!dice.one_in(token < 4 ? 2 : 10)) {
      spared.push_back(token);
      continue;
    }
    Table &table = *tables[dice.below(tables.size())];
    const auto value = dice.pick<double>({NAN, INFINITY, -INFINITY, FLT_MAX, -60000});
    const size_t step = dice.pick<size_t>({1, 3, table.cols});
    for (size_t col = dice.below(std::min(step, table.cols)); col < table.cols; col += step) {
      table.set(token, col, value);
    }
  }
  return spared;
}

// Which NaN a sum of several gives is not specified.
Table with_one_nan(Table table) {
  for (size_t cell = 0; cell < table.rows * table.cols; ++cell) {
    if (std::isnan(table.at(0, cell))) {
      table.set(0, cell, NAN);
    }
  }
  return table;
}

void check_hostile(Dice &dice, PlacedMixture &placed, const Layer &layer, Batch batch,
                   const Table &calm) {
  const Indices spared = spoil(dice, batch);
  const auto run = [&](const Batch &tokens) {
    MixtureCall call(placed, placed.device, layer, tokens, {.dirt = Dirt::noise});
    call.enqueue();
    call.fetch();
    return call.output;
  };
  const Table whole = run(batch);
  insist(same_bits("output", whole.select(spared), calm.select(spared)), "beside hostile tokens");
  const Indices first = range(0, dice.spread(1, 8));
  insist(same_bits(text(first.size(), " tokens"), with_one_nan(run(batch.select(first))),
                   with_one_nan(whole.select(first))),
         "hostile tokens, in a smaller batch");
  // The oracle's sums of given scores neither overflow nor cancel where those in fp32 do.
  const Router &router = placed.mixture.router;
  if (batch.logits.present() && router.recipe.score != kGiven) {
    const Routed routed = route(placed.device, router, batch.logits, batch.routing);
    insist(obeys_route(router, batch.logits, routed.ids, routed.weights, batch.routing),
           "hostile logits");
  }
}

void check_layer(Dice &dice, const Device &device, const Device &twin, std::string &description) {
  const DrawnLayer drawn(dice, !device.is_cuda());
  description = drawn.description;
  const size_t tokens = drawn.geometry.tokens;
  Mixture mixture(dice, drawn.recipe, drawn.geometry, drawn.format);
  mixture.suit(device);
  const Batch batch = draw_batch(dice, mixture, tokens);
  PlacedMixture placed(device, mixture);
  const Staged staged = placed.run_stages(batch);
  insist(staged.verdict, "the stages");

  const Layer layer(device, placed.options);
  Windows windows(placed, batch, staged);
  insist(windows.run_whole(layer), "the whole batch");
  insist(matches_stages(windows.whole, staged), "the whole batch");
  const auto run_window = [&](const Device &context, const Layer &runner, size_t most) {
    const size_t count = dice.spread(1, most);
    const size_t first = dice.below(tokens - count + 1);
    const bool in_place = dice.one_in(3);
    windows.run(context, runner, first, count, in_place, dice.one_in(4));
  };
  run_window(device, layer, 3);
  run_window(device, layer, tokens);
  run_window(twin, Layer(twin, placed.options), dice.pick<size_t>({16, tokens}));
  insist(windows.verdict(), "parts of the batch");
  check_hostile(dice, placed, layer, batch, windows.whole);
}

void check_align(Dice &dice, const Device &device, std::string &description) {
  const Shape shape{dice.spread(1, 3000), dice.spread(1, MOEKERN_MAX_EXPERTS), dice.spread(1, 12)};
  Sort sort{.experts = shape.experts, .block_size = dice.spread(1, 128)};
  sort.tail = dice.pick({MOEKERN_TAIL_MINUS_ONE, MOEKERN_TAIL_ZERO});
  const Load load = dice.pick({Load::uniform, Load::skewed, Load::single, Load::wild});
  const int dtype = dice.pick({kI32, kU32, kI64});
  if (dice.one_in(4)) {
    sort.capacity = dice.spread(1, 40);
    sort.counts = make_ids(dice, {1, sort.capacity + 1, shape.experts}, load, dtype);
  } else {
    sort.ids = make_ids(dice, shape, load, dtype);
  }
  if (sort.ids.present() && dice.one_in(2)) {
    sort.expert_map = make_ids(dice, {1, shape.experts, shape.experts}, Load::wild);
    sort.map_mode = dice.pick({MOEKERN_MAP_BLOCKS, MOEKERN_MAP_IDS});
  }
  description = text("align: T ", sort.ids.rows, ", k ", sort.ids.cols, ", E ", shape.experts,
                     ", blocks of ", sort.block_size, ", capacity ", sort.capacity);
  insist(obeys_sort(sort, align(device, sort, shortest_lengths(sort), dice.one_in(2))), "the sort");
}

void check_linear(Dice &dice, const Device &device, std::string &description) {
  const int half = dice.pick({kBf16, kF16});
  DenseStyle style{.weights = dice.pick({half, kF32, kE4m3}),
                   .output = dice.pick({half, kF32, kE4m3}),
                   .gated = dice.one_in(3),
                   .bias = dice.pick<int>({MOEKERN_DTYPE_NONE, kF32, half}),
                   .input = half};
  if (dice.one_in(3)) {
    style.activation = draw_activation(dice, style.gated);
  }
  const size_t step = dice.pick<size_t>({1, 16, 64});
  const size_t inputs = step * dice.spread(1, 2048 / step);
  const size_t outputs = dice.spread(1, 300);
  const size_t tokens =
      dice.spread(1, 1 + std::min<size_t>(4'000'000 / (inputs + 100) / outputs, 600));
  const auto padding = [&] {
    return dice.pick({Padding::none, Padding::none, Padding::wide, Padding::narrow});
  };
  const Arrangement arrangement{"drawn",
                                padding(),
                                padding(),
                                padding(),
                                padding(),
                                dice.one_in(4),
                                dice.pick({MOEKERN_CONTENTS_IN_ORDER, MOEKERN_CONTENTS_SETTLED})};
  description = text("linear: ", name_of(style.weights), " [", outputs, ", ", inputs, "] to ",
                     name_of(style.output), ", T ", tokens, style.gated ? ", gated" : "");
  const Dense dense(dice, outputs, inputs, style);
  const DenseBatch batch = dense.batch(dice, tokens);
  const PlacedDense placed(device, dense, arrangement);
  const Table whole = placed.run(batch);
  insist(obeys_linear(dense, batch, whole), "the whole batch");
  const Indices one{dice.below(tokens)};
  insist(same_bits("output", placed.run(batch.select(one)), whole.select(one)), "one token");
}

// Every seed gives a layer, and some also a call of align or linear.
std::string problem_of_seed(const std::deque<Device> &contexts, size_t seed) {
  Dice dice(text("case ", seed));
  const Device &device = contexts[dice.one_in(4) ? dice.below(contexts.size()) : 0];
  const Device &twin = contexts[1 + dice.below(contexts.size() - 1)];
  std::string description;
  try {
    check_layer(dice, device, twin, description);
    if (dice.one_in(2)) {
      (dice.one_in(2) ? check_align : check_linear)(dice, device, description);
    }
    return "";
  } catch (const std::exception &failure) {
    return text("seed ", seed, ": ", description, "; max_sms ", device.options.max_sms, " and ",
                twin.options.max_sms, "\n", failure.what(), "\n");
  }
}

TEST_ON_EVERY_BACKEND(drawn, "drawn cases obey the oracle, and keep their bits in any batch",
                      "[property]") {
  constexpr size_t kMostProblems = 20;
  const size_t first = setting("MOEKERN_TEST_FIRST_SEED", 0);
  const size_t count = setting("MOEKERN_TEST_SEEDS", 60);
  const std::deque<Device> contexts = make_contexts(device);
  std::atomic<size_t> taken = 0;
  std::atomic<size_t> passed = 0;
  std::atomic<size_t> failed = 0;
  const auto work = [&] {
    std::string problems;
    for (size_t index = 0; failed < kMostProblems && (index = taken++) < count;) {
      const std::string problem = problem_of_seed(contexts, first + index);
      ++(problem.empty() ? passed : failed);
      problems += problem;
    }
    return Verdict{problems};
  };
  std::vector<std::future<Verdict>> results(setting("MOEKERN_TEST_THREADS", 1));
  std::ranges::generate(results, [&] { return std::async(std::launch::async, work); });
  for (std::future<Verdict> &result : results) {
    CHECK(result.get());
  }
  CHECK(passed == count);
}

} // namespace
} // namespace test
