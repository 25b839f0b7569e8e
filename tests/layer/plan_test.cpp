// moekern_layer_plan names the kernels that suit a batch, and those are the ones that run.
#include "formats/codings.h"
#include "support/launches.h"
#include "support/mixture_call.h"
#include "support/suite.h"

namespace test {
namespace {

struct Case {
  LayerRecipe recipe;
  size_t tokens;
  const char *hopper, *portable, *cpu;
};

const BankRecipe kFp8{fp8(kByGroups)};

const std::vector<Case> kCases{
    {{"one token", 2},
     1,
     "decode_fused(plain)",
     "decode",
     "route, sort, gemm(plain: gate_up), gemm(plain: down), combine"},
    {{"a router and fp8", 2, kRouter, {}, {kFp8}},
     1,
     "router, decode_fused(e4m3)",
     "decode",
     "router, route, sort, quantize, gemm(e4m3: gate_up), gemm(e4m3: down), combine"},
    {{"four bits by ids", 2, kByIds, {}, {{mxfp4()}}},
     16,
     "decode_dequant, combine",
     "decode",
     "sort, gemm(dequantize: gate_up), gemm(dequantize: down), combine"},
    {{"four bits beside a plain shared expert", 2, kRouter, {}, {{mxfp4()}}, BankRecipe{}},
     3,
     "decode",
     "decode",
     "router, route, sort, gemm(dequantize: gate_up), gemm(dequantize: down), "
     "gemm(plain: shared.gate_up), gemm(plain: shared.down), combine"},
    {{"four bits past the decode kernels", 2, kByIds, {}, {{mxfp4()}}},
     56,
     "sort, gemm(dequantize: gate_up down), combine",
     "sort, gemm(dequantize: gate_up), gemm(dequantize: down), combine",
     "sort, gemm(dequantize: gate_up), gemm(dequantize: down), combine"},
    {{"top-1", 1},
     112,
     "sort, gemm(plain: gate_up down combine)",
     "sort, gemm(plain: gate_up), gemm(plain: down combine)",
     "route, sort, gemm(plain: gate_up), gemm(plain: down), combine"},
    {{"a down of its own", 2, kByIds, {}, {{with_down({}, mxfp4())}}},
     224,
     "sort, gemm(plain: gate_up), gemm(dequantize: down), combine",
     "sort, gemm(plain: gate_up), gemm(dequantize: down), combine",
     "sort, gemm(plain: gate_up), gemm(dequantize: down), combine"},
    {{"three ways to quantise",
      2,
      kByIds,
      {},
      {kFp8, {fp8(kByPowers)}},
      BankRecipe{fp8(kByTokens)}},
     56,
     "quantize, sort, gemm(e4m3: gate_up bank1.gate_up shared.gate_up down bank1.down "
     "shared.down), combine",
     "quantize, sort, gemm(e4m3: gate_up), gemm(e4m3: bank1.gate_up), gemm(e4m3: shared.gate_up), "
     "gemm(e4m3: down), gemm(e4m3: bank1.down), gemm(e4m3: shared.down), combine",
     "sort, quantize, gemm(e4m3: gate_up), gemm(e4m3: down), quantize, gemm(e4m3: bank1.gate_up), "
     "gemm(e4m3: bank1.down), quantize, gemm(e4m3: shared.gate_up), gemm(e4m3: shared.down), "
     "combine"},
};

// A plan's word for each kernel that has another name.
const std::map<std::string, std::string> kWords{
    {"grouped_gemm", "gemm"}, {"multiply_pass", "gemm"}, {"sort_few_routes", "sort"},
    {"split", "router"},      {"staged", "router"},      {"dense_gemm", "router"}};

std::multiset<std::string> words_of(const std::string &plan) {
  std::multiset<std::string> words;
  std::istringstream steps(plan);
  for (std::string step; std::getline(steps >> std::ws, step, ',');) {
    words.insert(step.substr(0, step.find('(')));
  }
  return words;
}

TEST_ON_EVERY_BACKEND(plans, "a layer's plan names the kernels that it runs", "[layer]") {
  for (const Case &test : kCases) {
    CAPTURE(test.recipe.name);
    Random random(test.recipe.name);
    const Mixture mixture(random, test.recipe, {test.tokens, 2, 256, 128, 0}, kBf16);
    const PlacedMixture placed(device, mixture);
    const Layer layer(device, placed.options);
    const Batch batch = mixture.draw_batch(random, test.tokens);
    const std::string plan = layer.plan(batch);
    CHECK(plan == (!device.is_cuda()              ? test.cpu
                   : device.kernels() == "sm_90a" ? test.hopper
                                                  : test.portable));
    CHECK(layer.plan(batch.select({})).empty());
    if (device.is_cuda()) {
      Launches launches(device);
      layer.run(batch);
      std::multiset<std::string> ran;
      for (const std::string &kernel : launches.latest) {
        ran.insert(kWords.contains(kernel) ? kWords.at(kernel) : kernel);
      }
      CHECK(ran == words_of(plan));
    }
  }
}

} // namespace
} // namespace test
