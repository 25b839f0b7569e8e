// Judges a layer's recipe: by the oracle, against its stages, against the same layer with
// dequantised weights, and against parts of its own batch.
#pragma once

#include "support/mixture_call.h"
#include "support/replay.h"
#include "support/suite.h"

#include <algorithm>
#include <utility>

namespace test {

// How a recipe is sized, and the factor from one size of window to the next.
struct Plan {
  const char *name;
  Geometry (*geometry)(size_t top_k, bool cuda);
  double growth;
};

// So many experts, of whole scale blocks, that a GPU runs up to 8 tokens in one launch.
constexpr Plan kSparse{"many experts",
                       [](size_t top_k, bool) {
                         return Geometry{40, blocks_of(35 * top_k, 8), 256, 128, 0};
                       },
                       2};

// A recipe's layer, and parts of one batch to run through it.
class Windows {
public:
  Windows(PlacedMixture &placed, const Batch &batch, const Staged &staged)
      : placed_(placed), batch_(batch), staged_(staged) {}

  // The whole batch, which later windows are compared with.
  Verdict run_whole(const Layer &layer) {
    MixtureCall call(placed_, placed_.device, layer, batch_,
                     {.padded = placed_.mixture.recipe.has(kPadded)});
    call.enqueue();
    Verdict verdict = call.finish(staged_, range(0, batch_.input.rows));
    whole = call.output;
    return verdict;
  }

  // Away from the start, routing would choose other replicas, so the ids are given.
  void run(const Device &device, const Layer &layer, size_t first, size_t count, bool in_place,
           bool by_ids = false) {
    by_ids |= first > 0 && placed_.mixture.router.replica_slots.present();
    const Indices tokens = range(first, first + count);
    MixtureCall call(placed_, device, layer, (by_ids ? staged_.by_ids : batch_).select(tokens),
                     {.padded = count % 2 == 1,
                      .in_place = in_place,
                      .dirt = in_place ? Dirt::noise : Dirt::ones});
    call.enqueue();
    const Verdict bookkeeping = call.finish(staged_, tokens);
    const Verdict bits = same_bits("output", call.output, whole.select(tokens));
    if (!bits || !bookkeeping) {
      const std::string name = text(" ", count, by_ids ? "i" : "", in_place ? "p" : "",
                                    first > 0 ? text("@", first) : "");
      first_problem_ =
          failed_.empty() ? text("window", name, ": ", bits ? bookkeeping : bits) : first_problem_;
      failed_ += name;
    }
  }

  // Of the runs since the last verdict. Which ones fail tells which kernel is wrong.
  Verdict verdict() {
    const std::string failed = std::exchange(failed_, "");
    return {
        failed.empty()
            ? ""
            : text(first_problem_,
                   "\nwindows that differ, as tokens[i: by ids][p: in place][@first]:", failed)};
  }

  Table whole;

private:
  PlacedMixture &placed_;
  const Batch &batch_;
  const Staged &staged_;
  std::string first_problem_, failed_;
};

inline void check_recipe(const Device &device, const LayerRecipe &recipe, const Plan &plan,
                         int format) {
  const Geometry geometry = plan.geometry(recipe.top_k, device.is_cuda());
  const size_t tokens = geometry.tokens;
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, format);
  mixture.suit(device);
  INFO("T " << tokens << ", k " << recipe.top_k << ", E " << mixture.experts << ", H "
            << mixture.hidden << ", first I " << mixture.banks.front().up.rows);
  const Batch batch = mixture.draw_batch(random, tokens);
  PlacedMixture placed(device, mixture);
  const Staged staged = placed.run_stages(batch);
  CHECK(staged.verdict);

  const Layer layer(device, placed.options);
  Windows windows(placed, batch, staged);
  CHECK(windows.run_whole(layer));
  CHECK(mixture.obeyed_by(staged.by_ids, windows.whole));
  CHECK(matches_stages(windows.whole, staged));
  if (mixture.has_plain_twins()) {
    PlacedMixture plain(device, mixture, true);
    const Layer plain_layer(device, plain.options);
    MixtureCall call(plain, device, plain_layer, batch);
    call.enqueue();
    CHECK(call.finish(staged, range(0, tokens)));
    CHECK(same_bits("the layer, against one of dequantised weights", windows.whole, call.output));
  }

  for (const size_t count : {1, 2, 3, 8}) {
    windows.run(device, layer, 0, count, false);
    windows.run(device, layer, tokens - count, count, true);
    windows.run(device, layer, tokens / 2, count, false, count % 2 == 1);
  }
  const double growth = device.is_cuda() ? plan.growth : std::max(plan.growth, 3.0);
  for (size_t count = 9; count < tokens;
       count = static_cast<size_t>(growth * static_cast<double>(count))) {
    windows.run(device, layer, 0, count, count % 3 == 1, count % 5 == 2);
  }
  windows.run(device, layer, 0, 0, false);
  windows.run(device, layer, 0, tokens, true);
  CHECK(windows.verdict());

  for (const Device &twin : twins_of(device)) {
    CAPTURE(twin.options.threads, twin.options.pdl, twin.options.max_sms);
    const Layer other(twin, placed.options);
    for (const size_t count : Indices{1, 8, tokens}) {
      windows.run(twin, other, 0, count, count == 8);
    }
    CHECK(windows.verdict());
  }
}

inline void check_recipes(const Device &device, const std::vector<LayerRecipe> &recipes,
                          const std::vector<Plan> &plans, const std::vector<int> &formats) {
  for (const LayerRecipe &recipe : recipes) {
    for (const Plan &plan : plans) {
      for (const int format : formats) {
        DYNAMIC_SECTION(recipe.name << " with " << plan.name << " in " << name_of(format)) {
          check_recipe(device, recipe, plan, format);
        }
      }
    }
  }
}

// With new tables and a new batch each time.
inline void check_replays(const Device &device, const LayerRecipe &recipe, const Geometry &geometry,
                          int format) {
  const size_t tokens = geometry.tokens;
  Random random(recipe.name);
  Mixture mixture(random, recipe, geometry, format);
  mixture.suit(device);
  PlacedMixture placed(device, mixture);
  const Layer layer(device, placed.options);
  MixtureCall call(placed, device, layer, mixture.draw_batch(random, tokens));
  const Replay replay(device, [&](void *stream) { call.enqueue(stream); });
  for (int round = 0; round < 3; ++round) {
    CAPTURE(round);
    mixture.draw_tables(random);
    placed.refresh();
    const Batch batch = mixture.draw_batch(random, tokens);
    call.replace(batch);
    const Staged staged = placed.run_stages(batch);
    CHECK(staged.verdict);
    replay.run();
    CHECK(call.finish(staged, range(0, tokens), replay.stream()));
    CHECK(matches_stages(call.output, staged));
  }
}

} // namespace test
