#include "support/suite.h"

namespace test {
namespace {

struct Case {
  const char *name;
  Shape shape;
  std::optional<Load> load{}; // none: routed by logits
  Recipe recipe{};
  Layout layout = Layout::gate_first;
  int routing_dtype = 0; // 0: f32 logits or i32 ids
  bool padded = false;
};

constexpr auto kLogits = std::nullopt;
constexpr Recipe kRawSoftmax{.renormalize = MOEKERN_RENORMALIZE_OFF};
constexpr Recipe kBiased{.score = MOEKERN_SCORE_SIGMOID, .bias_deviation = 0.1, .scale = 2.8F};

const std::vector<Case> kSmallCases{
    {"one token", {1, 8, 2, 1024, 512}},
    {"one token in groups", {1, 64, 8, 272, 144}, kLogits, kDeepSeekV3, Layout::up_first, kBf16},
    {"one expert", {40, 1, 1, 128, 128}},
    {"the narrowest", {300, 4, 2, 16, 16}, kLogits, {}, Layout::interleaved, kF16},
    {"the narrowest, few tokens", {3, 4, 2, 16, 16}, kLogits, {}, Layout::interleaved, kF16, true},
    {"48 wide", {77, 60, 4, 48, 48}, kLogits, kRawSoftmax, Layout::separate, kBf16, true},
    {"tails, few tokens", {7, 4, 3, 576, 704}, kLogits, {}, Layout::separate, kF32, true},
    {"groups", {65, 256, 8, 144, 32}, kLogits, kDeepSeekV3, Layout::interleaved},
    {"384 experts", {16, 384, 8, 64, 48}, kLogits, kBiased, Layout::up_first},
    {"1025 experts", {70, 1025, 6, 32, 48}, Load::same},
    {"4096 experts, top-32", {150, 4096, 32, 32, 16}},
    {"4096 experts, top-32, few tokens", {8, 4096, 32, 32, 16}, kLogits, kBiased},
    {"every expert for every token", {16, 32, 32, 144, 48}},
    {"one id 32 times, one token", {1, 3, 32, 144, 144}, Load::single},
    {"one id 32 times, few tokens",
     {16, 3, 32, 144, 144},
     Load::single,
     {},
     Layout::up_first,
     kI64},
    {"one id 8 times", {4, 8, 8, 144, 144}, Load::single},
    {"wild ids, few tokens", {6, 8, 4, 144, 80}, Load::wild, {}, Layout::gate_first, kI64, true},
    {"wild ids", {200, 8, 4, 144, 80}, Load::wild, {}, Layout::separate, kI64, true},
    {"wild i32 ids", {2100, 40, 4, 32, 32}, Load::wild},
    {"no valid id, few tokens", {2, 8, 2, 64, 64}, Load::none},
    {"no valid id", {90, 8, 2, 64, 64}, Load::none},
    // Few routes, many experts and widths in whole scale blocks are one launch on a GPU.
    {"one launch, groups", {1, 64, 8, 640, 384}, kLogits, kDeepSeekV3, Layout::up_first, kBf16},
    {"one launch, top-10",
     {2, 64, 10, 128, 640},
     kLogits,
     kRawSoftmax,
     Layout::separate,
     kF16,
     true},
    {"one launch, top-3", {2, 16, 3, 1152, 128}, kLogits, kBiased, Layout::interleaved},
    {"one launch, top-32", {1, 512, 32, 128, 128}},
    {"one launch, wild ids", {8, 160, 4, 128, 128}, Load::wild, {}, Layout::gate_first, kI64, true},
    {"one launch, no valid id", {3, 32, 2, 128, 128}, Load::none},
    {"one launch, one id 32 times", {1, 3, 32, 256, 128}, Load::single},
    {"top-1", {700, 5, 1, 400, 48}, kLogits, kBiased, Layout::up_first, kF32, true},
    {"every tile height", {2950, 36, 2, 144, 144}, Load::staircase},
    {"two chunks", {20'500, 5, 2, 16, 16}, Load::wild, {}, Layout::gate_first, kI32, true},
};

const std::vector<Case> kLargeCases{
    {"576 by 704", {96, 6, 2, 576, 704}, kLogits, {}, Layout::interleaved, kBf16, true},
    {"2880 by 576", {32, 4, 2, 2880, 576}, kLogits, kRawSoftmax, Layout::up_first},
    {"704 by 2880", {24, 3, 1, 704, 2880}, Load::uniform, {}, Layout::separate},
    {"the same experts for all", {300, 16, 2, 272, 512}, Load::same},
    {"a skewed load", {700, 64, 4, 272, 144}, Load::skewed, {}, Layout::gate_first, kI64},
    {"512 experts", {500, 512, 10, 128, 64}},
    {"896 experts, top-16", {90, 896, 16, 144, 48}, kLogits, kBiased},
    {"the widest H", {3, 2, 2, MOEKERN_MAX_WIDTH, 16}},
    {"the widest I", {3, 2, 2, 64, MOEKERN_MAX_WIDTH}},
    {"the most tokens", {MOEKERN_MAX_TOKENS, 8, 2, 16, 16}},
    {"the most tokens, skewed", {MOEKERN_MAX_TOKENS, 300, 1, 16, 16}, Load::skewed},
};

Batch make_batch(Random &random, const Case &test, int format) {
  const int dtype = test.routing_dtype;
  return test.load ? batch_with_ids(random, test.shape, format, *test.load, dtype ? dtype : kI32)
                   : batch_with_logits(random, test.shape, format, dtype ? dtype : kF32);
}

void check_case(const Device &device, const Case &test, int format) {
  Random random(test.name);
  const Model model(device, random, test.shape, format, test.recipe, test.layout, test.padded);
  const Batch batch = make_batch(random, test, format);

  Pipeline stages(device, model, batch, 16, test.padded);
  stages.enqueue();
  stages.finish();
  CHECK(stages.obeys_contract());

  const Batch by_ids{batch.input, {}, stages.routed.ids, stages.routed.weights};
  const Table output = model.layer.run(batch, {.padded = test.padded});
  REQUIRE(obeys_layer(model.experts, by_ids, output));
  REQUIRE(same_bits("the layer, against its stages", output, stages.output));

  for (const size_t block_size : {1, 192}) {
    Pipeline others(device, model, by_ids, block_size, !test.padded);
    others.enqueue();
    others.finish();
    REQUIRE(same_bits(text("stages with blocks of ", block_size), others.output, output));
  }
  REQUIRE(same_bits("by ids, in the other layout, on noise",
                    model.layer.run(by_ids, {.padded = !test.padded, .dirt = Dirt::noise}),
                    output));
  REQUIRE(same_bits(
      "in place, on zeros",
      model.layer.run(batch, {.padded = test.padded, .in_place = true, .dirt = Dirt::zeros}),
      output));
  for (const Device &twin : twins_of(device)) {
    CAPTURE(twin.options.threads, twin.options.pdl, twin.options.max_sms);
    REQUIRE(same_bits("on another context", Layer(twin, model.options).run(batch), output));
  }
}

void check_cases(const Device &device, const std::vector<Case> &cases) {
  for (const Case &test : cases) {
    for (const int format : device.formats()) {
      DYNAMIC_SECTION(test.name << " in " << name_of(format)) { check_case(device, test, format); }
    }
  }
}

TEST_ON_EVERY_BACKEND(small, "the layer matches the oracle and its stages", "[layer][memcheck]") {
  check_cases(device, kSmallCases);
}

TEST_ON_EVERY_BACKEND(large, "the layer matches them on large shapes", "[layer]") {
  check_cases(device, kLargeCases);
}

TEST_ON_EVERY_BACKEND(empty, "no tokens, with null data, leave no error behind",
                      "[layer][faults][memcheck]") {
  check_cases(device,
              {{"by logits", {0, 8, 2, 64, 32}}, {"by ids", {0, 8, 2, 64, 32}, Load::uniform}});
}

TEST_ON_EVERY_BACKEND(many_routes, "routes may outnumber a short axis of a grid",
                      "[layer][faults]") {
  check_cases(device,
              {{"65536 routes", {8192, 16, 8, 32, 16}, kLogits, {}, Layout::gate_first, kF16}});
}

TEST_ON_EVERY_BACKEND(layouts, "the layout of the weights changes no bit", "[layer][memcheck]") {
  for (const int format : device.formats()) {
    for (const size_t tokens : {2, 70}) {
      DYNAMIC_SECTION(tokens << " tokens in " << name_of(format)) {
        Random random("layouts");
        const Shape shape{tokens, 3, 2, 208, 272};
        const Model model(device, random, shape, format);
        const Batch batch = batch_with_ids(random, shape, format, Load::uniform);
        const Table want = model.layer.run(batch);
        for (const Layout layout : {Layout::up_first, Layout::interleaved, Layout::separate}) {
          for (const bool padded : {false, true}) {
            CAPTURE(layout, padded);
            const Bank bank(device, model.experts, layout, padded);
            REQUIRE(same_bits("output", Layer(device, {bank, nullptr}).run(batch), want));
          }
        }
      }
    }
  }
}

TEST_ON_EVERY_BACKEND(underflow, "a sum that underflows keeps its sign of zero", "[layer]") {
  Random random("underflow");
  const Shape shape{40, 8, 1, 128, 128};
  const Model model(device, random, shape, kBf16);
  Batch batch = batch_with_ids(random, shape, kBf16, Load::uniform);
  for (size_t token = 0; token < shape.tokens; ++token) {
    batch.weights.set(token, 0, 1e-44);
  }
  CHECK(same_bits("alone", model.layer.run(batch.select({0})), model.layer.run(batch).select({0})));
}

} // namespace
} // namespace test
