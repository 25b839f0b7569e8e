// Values at the edge of a format's range.
#include "codings.h"
#include "support/mixture_call.h"
#include "support/suite.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

constexpr double kBias = 100000; // of each output of down, and past f16's range

void raise_bias(Experts &bank) {
  Table &bias = bank.down.bias;
  bias = Table(kF32, bias.rows, bias.cols, Values(bias.rows * bias.cols, kBias));
}

// The weights of a token's routes sum to 0.1, and the shared gate's is about as much.
TEST_ON_EVERY_BACKEND(f16_routes, "in f16, an expert's output is weighed before it is rounded",
                      "[layer][formats][memcheck]") {
  for (auto [name, style] : Styles{{"f16", {}},
                                   {"awq", kAwqStyle},
                                   {"fp8", fp8(kByGroups)},
                                   {"widened", fp8(kUnquantized)}}) {
    style.bias = kF32;
    const std::vector<LayerRecipe> recipes{{"top-1", 1, 0, {.scale = 0.1F}, {{style}}},
                                           {"shared",
                                            2,
                                            kSharedGate | kIdentityExperts,
                                            {.scale = 0.1F},
                                            {{style}},
                                            BankRecipe{style}}};
    for (const LayerRecipe &recipe : recipes) {
      CAPTURE(name, recipe.name);
      Random random(name);
      Mixture mixture(random, recipe, {600, 1, 256, 128, 0}, kF16);
      mixture.suit(device);
      raise_bias(mixture.banks[0]);
      Batch batch = mixture.draw_batch(random, 600);
      if (mixture.shared) {
        raise_bias(*mixture.shared);
        mixture.shared_gate = Table(kF16, 1, 256, Values(256, 0));
        mixture.shared_gate.set(0, 0, 1);
        for (size_t token = 0; token < batch.input.rows; ++token) {
          batch.input.set(token, 0, -2 - static_cast<double>(token % 7) / 8);
        }
      }
      const PlacedMixture placed(device, mixture);
      const Layer layer(device, placed.options);
      const Table whole = layer.run(batch);
      const Staged staged = placed.run_stages(batch);
      CHECK(staged.verdict);
      CHECK(matches_stages(whole, staged));
      CHECK(mixture.obeyed_by(staged.by_ids, whole));
      for (const size_t count : {1, 2, 14, 100}) {
        const Indices tokens = range(0, count);
        CHECK(same_bits(text(count, " tokens"), layer.run(batch.select(tokens)),
                        whole.select(tokens)));
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(bad_scales, "a static scale that is no positive normal number gives NaN",
                      "[quantize][formats]") {
  const auto all_nan = [](const Table &table) {
    return std::ranges::all_of(table.values(), [](double value) { return std::isnan(value); });
  };
  constexpr BankRecipe kStatic{{.scaling = Scaling::tensor, .static_input = true}};
  const LayerRecipe recipe{"static", 2, 0, {}, {kStatic}};
  for (const double scale : Values{0, 1e-40, -1, INFINITY, NAN}) {
    CAPTURE(scale);
    Random random("bad scales");
    const Table bad(kF32, 1, 1, {scale});
    CHECK(all_nan(quantize(device, normal_table(random, kBf16, 3, 144), bad).values));
    for (Table Experts::*which : {&Experts::input_scale, &Experts::down_input_scale}) {
      Mixture mixture(random, recipe, {40, 1, 256, 128, 0}, kE4m3);
      mixture.banks[0].*which = bad;
      const PlacedMixture placed(device, mixture);
      const Layer layer(device, placed.options);
      CHECK(all_nan(layer.run(mixture.draw_batch(random, 1))));
      CHECK(all_nan(layer.run(mixture.draw_batch(random, 40))));
    }
  }
}

} // namespace
} // namespace test
