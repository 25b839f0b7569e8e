#include "kernels/cuda/experts/sm90/plan.h"

#include "kernels/cuda/experts/decode/plan.h"
#include "kernels/cuda/experts/sm80/plan.h"
#include "kernels/cuda/experts/sm90/decode_dequant/plan.h"
#include "kernels/cuda/experts/sm90/decode_fused/plan.h"

#include <cmath>

namespace moekern::cuda::sm90 {
namespace {

// A launch runs every pass of its mainloop whose input it or an earlier one makes. Blocks go
// to the portable GEMM, a pass at a time.
void plan_gemms(const LayerShape &shape, const Batch &batch, LayerPlan &plan) {
  // Those that come twice do so for a down that must wait for a gate/up of another kind.
  constexpr std::array kOrder{Mainloop::dequantize, Mainloop::expand, Mainloop::e4m3,
                              Mainloop::expand,     Mainloop::plain,  Mainloop::dequantize};
  const BankSet banks = banks_to_run(shape, batch);
  std::array<BankSet, kPasses> left{banks, banks};
  if (launches_shared_alone(shape, batch)) {
    constexpr BankSet kShared = only(kSharedBank);
    plan.push_back({Kernel::gemm, shape.banks[kSharedBank].mainloops[kGateUp], {kShared, kShared}});
    left.fill(banks ^ kShared);
  }
  const auto plan_blocks = [&](int pass) {
    for (int index = 0; index < kMostBanks; ++index) {
      if (holds(banks, index) && shape.banks[index].mainloops[pass] == Mainloop::blocks) {
        plan.push_back(sm80::pass_launch(shape, batch, index, pass));
        left[pass] ^= only(index);
      }
    }
  };
  plan_blocks(kGateUp);
  for (const Mainloop mainloop : kOrder) {
    Launch gemm{Kernel::gemm, mainloop};
    for (const int pass : {kGateUp, kDown}) {
      const BankSet ready = pass == kGateUp ? left[kGateUp] : left[kDown] & ~left[kGateUp];
      for (int index = 0; index < kMostBanks; ++index) {
        if (holds(ready, index) && shape.banks[index].mainloops[pass] == mainloop) {
          gemm.passes[pass] |= only(index);
        }
      }
      left[pass] ^= gemm.passes[pass];
    }
    gemm.combines = gemm.passes[kDown] != 0 && gemm_combines(shape, batch);
    if (gemm.passes[kGateUp] != 0 || gemm.passes[kDown] != 0) {
      plan.push_back(gemm);
    }
  }
  plan_blocks(kDown);
}

// It plans for all routes to stay here, and each of its blocks holds every token's row.
bool suits_fused(const LayerShape &shape, const Batch &batch, int sms) {
  constexpr int kMostValues = 16384;
  return stays_in_main_bank(shape, batch) && shape.normalized == 0 &&
         shape.logits < 2 * shape.experts &&
         (batch.tokens * shape.hidden <= kMostValues || !batch.has_router_input) &&
         plan_decode_fused(shape, shape.main_bank, batch.tokens, batch.top_k, sms);
}

// The special kernels need a launch for the router, which costs more than they gain if it is large.
bool suits_general(const LayerShape &shape, const decode::Plan &plan) {
  constexpr int64_t kManyWeights = 1 << 19;
  return plan.by_route && plan.tokens <= 2 && plan.router.count > 0 &&
         int64_t{shape.logits} * shape.router_inputs >= kManyWeights;
}

// With one mainloop the grouped GEMM is a single launch, and overtakes the decode kernel early.
bool fills_gemm(const LayerShape &shape, const Batch &batch, const decode::Plan &plan, int sms) {
  if (!shape.has_one_mainloop() || shape.has(Mainloop::blocks)) {
    return false;
  }
  const BankShape &bank = shape.banks[0];
  const Layout layout = bank.formats[kGateUp].layout;
  const float routes = routes_per_expert(shape, batch);
  if (is_packed(layout)) {
    const float fewest = is_expanded(layout) ? 2.0F : 4.0F;
    return layout != layouts::kLossless && routes >= fewest && bank.gate_up_tiles() >= sms;
  }
  const float waves = plan.router.count > 0 ? 2.0F : 1.5F; // the router's launch counts too
  return -std::expm1(-routes) * static_cast<float>(bank.gate_up_tiles()) >=
         waves * static_cast<float>(sms);
}

} // namespace

void plan_experts(const LayerShape &shape, const Batch &batch, int sms, LayerPlan &plan) {
  auto decoding = decode::plan_decode(shape, batch, {sms, kMostSharedBytes});
  if (decoding &&
      (decode::is_crowded(shape, batch, sms) || fills_gemm(shape, batch, *decoding, sms))) {
    decoding.reset();
  }
  const bool special = !batch.from_exchange && !(decoding && suits_general(shape, *decoding));
  if (special && suits_fused(shape, batch, sms)) {
    plan_routing(shape, batch, plan);
    plan.push_back({Kernel::decode_fused, shape.banks[shape.main_bank].mainloops[kGateUp]});
  } else if (special && plan_decode_dequant(shape, batch.tokens, batch.top_k, sms)) {
    plan_routing(shape, batch, plan);
    plan.push_back({Kernel::decode_dequant, Mainloop::dequantize});
    plan_norms(shape, batch, plan);
    plan.push_back({Kernel::combine});
  } else if (decoding) {
    decode::add_launches(*decoding, shape, batch, plan);
  } else {
    plan_routing(shape, batch, plan);
    plan_sorting(shape, batch, plan);
    plan_gemms(shape, batch, plan);
    plan_combining(shape, batch, plan);
  }
}

bool launches_shared_alone(const LayerShape &shape, const Batch &batch) {
  const BankSet banks = banks_to_run(shape, batch);
  const Mainloop mainloop = shape.banks[kSharedBank].mainloops[kGateUp];
  for (int index = 0; index < kSharedBank; ++index) {
    if (holds(banks, index) && std::ranges::count(shape.banks[index].mainloops, mainloop) > 0) {
      return false;
    }
  }
  return !shape.has(Mainloop::blocks) && holds(banks, 0) && holds(banks, kSharedBank) &&
         shape.banks[kSharedBank].runs_only(mainloop);
}

GemmPlan plan_gemm(Mainloop mainloop, int routes, int experts, int channels, int columns, int sms,
                   int most_routes, bool lossless) {
  const int routes_per_expert = routes / experts;
  GemmPlan plan;
  // From here on enough experts have two tiles. Four-bit and widened weights are too few bytes to
  // share.
  plan.paired = (mainloop == Mainloop::plain || mainloop == Mainloop::e4m3 || lossless) &&
                sms >= 2 && routes_per_expert >= kTileRoutes * 3 / 4;
  // In an L2 full of outputs, such weights would be evicted before their second half is read.
  plan.evict_first = int64_t{routes} * channels * size_of(DType::bf16) <= kUsableL2Bytes;
  const int64_t tiles = int64_t{most_tiles(std::max(routes, most_routes), experts)} * columns;
  plan.blocks = static_cast<int>(std::clamp<int64_t>(tiles, 1, sms));
  if (plan.paired) {
    plan.blocks = std::max(plan.blocks / 2, 1) * 2;
  }
  return plan;
}

// Enough experts must be active, and L2 must have room to spare.
bool guesses_weights(int routes, int experts) {
  constexpr int kMostRoutesToGuess = 1024;
  return routes >= experts / 8 && routes <= kMostRoutesToGuess;
}

} // namespace moekern::cuda::sm90
