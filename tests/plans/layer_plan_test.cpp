// The order of a layer's launches, for any banks and either kernel set.
#include "draw.h"
#include "kernels/cuda/experts/decode/plan.h"
#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/experts/sm90/plan.h"

#include <catch2/catch_test_macros.hpp>

namespace moekern::cuda {
namespace {

// Returns how many GEMMs it has.
int check_order(const LayerShape &shape, const Batch &batch, const LayerPlan &plan) {
  BankSet quantized = 0;
  std::array<BankSet, kPasses> done{};
  int gemms = 0;
  bool sorted = false;
  bool combined = false;
  bool decoded = false;
  for (const Launch &launch : plan) {
    REQUIRE(((!combined || launch.combines) && (quantized & launch.quantizes) == 0));
    quantized |= launch.quantizes;
    sorted |= launch.kernel == Kernel::sort;
    gemms += launch.kernel == Kernel::gemm ? 1 : 0;
    for (const int pass : {kGateUp, kDown}) {
      for (int index = 0; index < kMostBanks; ++index) {
        const BankShape &bank = shape.banks.at(index);
        if (holds(launch.passes.at(pass), index)) {
          const bool has_input = pass == kDown
                                     ? holds(done[kGateUp], index)
                                     : !bank.quantizes() || holds(quantized, bank.input_of);
          REQUIRE((sorted && has_input && !holds(done.at(pass), index)));
          REQUIRE(launch.mainloop == bank.mainloops.at(pass));
          REQUIRE((pass == kGateUp || launch.combines == gemm_combines(shape, batch)));
          done.at(pass) |= only(index);
        }
      }
    }
    combined |= launch.kernel == Kernel::combine || launch.kernel == Kernel::decode_fused;
    decoded |= launch.kernel == Kernel::decode;
  }
  const BankSet banks = sorted ? banks_to_run(shape, batch) : 0;
  REQUIRE(done == std::array{banks, banks});
  REQUIRE(!(decoded && sorted));
  const auto decoding = decode::plan_decode(shape, batch, {132, kMostSharedBytes});
  const bool decode_combines = decoded && decoding && decoding->combines;
  REQUIRE(combined == !(decode_combines || (sorted && gemm_combines(shape, batch))));
  return gemms;
}

TEST_CASE("a plan runs each pass of each bank once, after what makes its input") {
  Draw draw;
  int most_on_hopper = 0;
  for (int round = 0; round < 20'000; ++round) {
    CAPTURE(round);
    LayerShape shape = draw.shape_with_recipes();
    shape.routes_to_banks = round % 2 == 0;
    for (BankShape &bank : shape.banks) {
      bank.formats.fill({layouts::kMxfp4});
      for (int pass = 0; pass < kPasses && round % 3 == 0 && bank.present(); ++pass) {
        if (bank.mainloops.at(pass) == Mainloop::dequantize && draw.below(4) > 0) {
          bank.mainloops.at(pass) = Mainloop::blocks;
          bank.formats.at(pass) = {layouts::kInt8};
        }
      }
    }
    const Batch batch{draw.size(512), draw.size(4)};
    LayerPlan portable;
    sm80::plan_experts(shape, batch, 132, portable);
    check_order(shape, batch, portable);
    LayerPlan hopper;
    sm90::plan_experts(shape, batch, 132, hopper);
    most_on_hopper = std::max(most_on_hopper, check_order(shape, batch, hopper));
  }
  CHECK(most_on_hopper == TileQueue::kMostLaunches);
}

BankShape bank_of(Mainloop mainloop, Layout layout, int experts) {
  return {.mainloops = {mainloop, mainloop},
          .experts = experts,
          .width = 512,
          .formats = {Format{layout}, Format{layout}}};
}

std::vector<Kernel> kernels_of(const LayerShape &shape, const Batch &batch, bool hopper = true) {
  LayerPlan plan;
  (hopper ? sm90::plan_experts : sm80::plan_experts)(shape, batch, 132, plan);
  std::vector<Kernel> kernels;
  for (const Launch &launch : plan) {
    kernels.push_back(launch.kernel);
  }
  return kernels;
}

TEST_CASE("Hopper's kernels change at the stated sizes") {
  const auto first_kernel = [](Mainloop mainloop, Layout layout, int tokens, int top_k) {
    return kernels_of({2048, 256, 0, {bank_of(mainloop, layout, 256)}}, {tokens, top_k})[0];
  };
  CHECK(first_kernel(Mainloop::plain, layouts::kPlain, 8, 4) == Kernel::decode_fused);
  CHECK(first_kernel(Mainloop::plain, layouts::kPlain, 9, 1) == Kernel::decode);
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 4, 8) == Kernel::decode_fused);
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 3, 11) == Kernel::decode);
  // 50 active experts have one and a half tiles for each SM.
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 11, 5) == Kernel::decode);
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 8, 7) == Kernel::sort);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 16, 10) == Kernel::decode_dequant);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 16, 11) == Kernel::route);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 8, 21) == Kernel::decode);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 17, 1) == Kernel::route);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 127, 8) == Kernel::route);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 128, 8) == Kernel::sort);
  CHECK(first_kernel(Mainloop::expand, layouts::kInt4ForE4m3, 63, 8) == Kernel::route);
  CHECK(first_kernel(Mainloop::expand, layouts::kInt4ForE4m3, 64, 8) == Kernel::sort);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kE4m3, 4, 8) == Kernel::decode_dequant);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kE4m3, 5, 8) == Kernel::decode);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kLossless, 1, 8) == Kernel::decode);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kLossless, 256, 8) == Kernel::route);
}

TEST_CASE("only Hopper has a decode kernel for weights for e4m3", "[four-bit-e4m3]") {
  const BankShape expanded = bank_of(Mainloop::expand, layouts::kMxfp4ForE4m3, 256);
  LayerShape beside{2048, 256, 0, {bank_of(Mainloop::e4m3, layouts::kE4m3, 256)}};
  beside.banks[kSharedBank] = bank_of(Mainloop::expand, layouts::kInt4ForE4m3, 1);
  for (const LayerShape &shape : {LayerShape{2048, 256, 0, {expanded}}, beside}) {
    for (const bool hopper : {false, true}) {
      for (const int tokens : {1, 2, 8, 16, 64}) {
        CAPTURE(hopper, tokens);
        CHECK(std::ranges::count(kernels_of(shape, {tokens, 4}, hopper),
                                 hopper ? Kernel::decode : Kernel::sort) == 1);
      }
    }
  }
}

TEST_CASE("blocks have a decode kernel only beside plain weights, and a launch for each pass",
          "[blocks]") {
  LayerShape shape{2048, 256, 0, {bank_of(Mainloop::blocks, layouts::kQ4K, 256)}};
  for (const bool hopper : {false, true}) {
    CAPTURE(hopper);
    const auto count = [&](int tokens, Kernel kernel) {
      return std::ranges::count(kernels_of(shape, {tokens, 8}, hopper), kernel);
    };
    shape.banks[kSharedBank] = bank_of(Mainloop::plain, layouts::kPlain, 1);
    CHECK(count(1, Kernel::decode) == 1);
    CHECK(count(128, Kernel::decode) == 1);
    CHECK(count(4096, Kernel::gemm) == (hopper ? 3 : 4));
    shape.banks[kSharedBank] = bank_of(Mainloop::e4m3, layouts::kE4m3, 1);
    CHECK(count(1, Kernel::gemm) == (hopper ? 3 : 4));
  }
}

TEST_CASE("a shared expert with a mainloop of its own is launched first") {
  const auto first_gemm = [](Mainloop routed_down, const Batch &batch) {
    LayerShape shape{2048, 256, 0, {bank_of(Mainloop::dequantize, layouts::kInt4, 256)}};
    shape.banks[0].mainloops[kDown] = routed_down;
    shape.banks[kSharedBank] = bank_of(Mainloop::plain, layouts::kPlain, 1);
    LayerPlan plan;
    sm90::plan_experts(shape, batch, 132, plan);
    return std::pair{std::ranges::find(plan, Kernel::gemm, &Launch::kernel)->passes[kGateUp],
                     sm90::launches_shared_alone(shape, batch)};
  };
  CHECK(first_gemm(Mainloop::dequantize, {2048, 8}) == std::pair{only(kSharedBank), true});
  CHECK(first_gemm(Mainloop::plain, {2048, 8}) == std::pair{only(0), false});
  // An exchange may bring no routes, or have no tokens of its own.
  CHECK(first_gemm(Mainloop::dequantize, {.top_k = 8, .shared_tokens = 9, .from_exchange = true}) ==
        std::pair{only(kSharedBank), false});
  CHECK(first_gemm(Mainloop::dequantize,
                   {.tokens = 9, .top_k = 8, .shared_tokens = 0, .from_exchange = true}) ==
        std::pair{only(0), false});
}

TEST_CASE("a large router runs inside the launch, even where a special kernel would suit") {
  const auto kernels_at = [](int hidden, int tokens) {
    LayerShape shape{hidden, 256, 256, {bank_of(Mainloop::e4m3, layouts::kE4m3, 256)}};
    shape.routes_to_banks = true;
    shape.router_inputs = hidden;
    shape.router_value_bytes = 2;
    return kernels_of(shape, {.tokens = tokens, .top_k = 8, .has_router_input = true});
  };
  CHECK(kernels_at(2048, 1) == std::vector{Kernel::decode});
  CHECK(kernels_at(2048, 2) == std::vector{Kernel::decode});
  CHECK(kernels_at(2048, 3) == std::vector{Kernel::router, Kernel::decode_fused});
  CHECK(kernels_at(1024, 1) == std::vector{Kernel::router, Kernel::decode_fused});
}

TEST_CASE("the grouped GEMM takes many routes only if it has tiles for the SMs") {
  const auto first_kernel = [](int experts, bool hopper) {
    const LayerShape shape{4096, experts, 0, {bank_of(Mainloop::plain, layouts::kPlain, experts)}};
    return kernels_of(shape, {.tokens = 64, .top_k = 4, .has_ids = true}, hopper)[0];
  };
  for (const bool hopper : {true, false}) {
    CHECK(first_kernel(16, hopper) == Kernel::decode);
    CHECK(first_kernel(17, hopper) == Kernel::sort);
  }
}

TEST_CASE("experts that only other token types use make a layer no less crowded") {
  LayerShape shape{4096, 64, 0, {bank_of(Mainloop::plain, layouts::kPlain, 32)}};
  shape.banks[1] = bank_of(Mainloop::plain, layouts::kPlain, 32);
  CHECK(routes_per_expert(shape, {.tokens = 64, .top_k = 4}) == 8.0F);
  CHECK(routes_per_expert(shape, {.tokens = 64, .top_k = 4, .has_types = true}) == 4.0F);
}

TEST_CASE("mixed formats, odd widths and ranks take one launch, with their router") {
  LayerShape mixed{7168, 384, 384, {bank_of(Mainloop::dequantize, layouts::kInt4, 384)}};
  mixed.banks[kSharedBank] = bank_of(Mainloop::plain, layouts::kPlain, 1);
  LayerShape odd{2880, 1024, 1024, {bank_of(Mainloop::e4m3, layouts::kE4m3, 1024)}};
  odd.banks[0].width = 352;
  odd.routes_in_registers = false;
  LayerShape rank{7168, 32, 256, {bank_of(Mainloop::e4m3, layouts::kE4m3, 32)}};
  rank.logits = 256;
  for (LayerShape shape : {mixed, odd, rank}) {
    shape.router_inputs = shape.hidden;
    shape.router_value_bytes = 2;
    for (const Batch batch : {Batch{.tokens = 1, .top_k = 16, .has_router_input = true},
                              Batch{.tokens = 8, .top_k = 8, .has_router_input = true}}) {
      CAPTURE(shape.experts, batch.tokens);
      CHECK(kernels_of(shape, batch) == std::vector{Kernel::decode});
      CHECK(kernels_of(shape, batch, false) == std::vector{Kernel::decode});
    }
  }
}

} // namespace
} // namespace moekern::cuda
