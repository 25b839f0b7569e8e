// The order of a layer's launches, for any banks and either kernel set.
#include "draw.h"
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
  }
  const BankSet banks = sorted ? banks_to_run(shape, batch) : 0;
  REQUIRE(done == std::array{banks, banks});
  REQUIRE(combined == !(sorted && gemm_combines(shape, batch)));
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
    }
    const Batch batch{draw.size(64), draw.size(4)};
    LayerPlan portable;
    sm80::plan_experts(shape, batch, portable);
    check_order(shape, batch, portable);
    LayerPlan hopper;
    sm90::plan_experts(shape, batch, 132, hopper);
    most_on_hopper = std::max(most_on_hopper, check_order(shape, batch, hopper));
  }
  CHECK(most_on_hopper == TileQueue::kMostLaunches);
}

TEST_CASE("Hopper's kernels change at the stated sizes") {
  const auto first_kernel = [](Mainloop mainloop, Layout layout, int tokens, int top_k) {
    const BankShape bank{.mainloops = {mainloop, mainloop},
                         .experts = 256,
                         .width = 512,
                         .formats = {Format{layout}, Format{layout}}};
    LayerPlan plan;
    sm90::plan_experts({2048, 256, 0, {bank}}, {tokens, top_k}, 132, plan);
    return plan.begin()->kernel;
  };
  CHECK(first_kernel(Mainloop::plain, layouts::kPlain, 8, 4) == Kernel::decode_fused);
  CHECK(first_kernel(Mainloop::plain, layouts::kPlain, 9, 1) == Kernel::sort);
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 4, 8) == Kernel::decode_fused);
  CHECK(first_kernel(Mainloop::e4m3, layouts::kE4m3, 3, 11) == Kernel::sort);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 16, 10) == Kernel::decode_dequant);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 16, 11) == Kernel::sort);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kInt4, 17, 1) == Kernel::sort);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kE4m3, 4, 8) == Kernel::decode_dequant);
  CHECK(first_kernel(Mainloop::dequantize, layouts::kE4m3, 5, 8) == Kernel::sort);
}

} // namespace
} // namespace moekern::cuda
