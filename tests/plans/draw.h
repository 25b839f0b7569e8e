// Seeded sizes within the header's limits.
#pragma once

#include "kernels/cuda/layer/plan.h"
#include "moekern.h"

#include <algorithm>
#include <bit>
#include <random>

namespace moekern::cuda {

constexpr int kMostRoutes = MOEKERN_MAX_TOKENS * MOEKERN_MAX_TOP_K;

class Draw {
public:
  bool expands = true; // whether banks may have that mainloop

  int below(int limit) { return static_cast<int>(engine_() % limit); }

  // From 1 to `most`. Every order of magnitude is as likely, and so is `most` itself.
  int size(int most) {
    const int magnitude = 1 << below(std::bit_width(static_cast<unsigned>(most)));
    return std::min(magnitude + below(magnitude), most);
  }

  // One gated bank.
  LayerShape shape() {
    const BankShape only = bank(MOEKERN_MAX_EXPERTS, MOEKERN_WIDTH_MULTIPLE);
    return {.hidden = side(MOEKERN_WIDTH_MULTIPLE), .experts = only.experts, .banks = {only}};
  }

  // Any banks, with or without a router and a shared expert.
  LayerShape shape_with_recipes(int width_multiple = MOEKERN_WIDTH_MULTIPLE) {
    LayerShape drawn{.hidden = side(width_multiple)};
    for (int index = 0, routed = size(kMostRoutedBanks); index < kMostBanks; ++index) {
      const bool shared = index == kSharedBank;
      if (shared ? below(3) == 0 : index >= routed) {
        continue;
      }
      BankShape &own = drawn.banks.at(index);
      own = bank(shared ? 1 : MOEKERN_MAX_EXPERTS / routed, width_multiple);
      own.gated = below(3) > 0;
      own.first_channel = below(8) > 0 ? 0 : MOEKERN_WIDTH_MULTIPLE * below(8);
      own.input_of =
          own.mainloops[kGateUp] == drawn.banks[0].mainloops[kGateUp] && below(2) == 0 ? 0 : index;
      drawn.experts += shared ? 0 : own.experts;
    }
    drawn.logits = drawn.experts;
    drawn.router_outputs = below(2) * drawn.experts;
    return drawn;
  }

private:
  int side(int multiple) { return multiple * size(MOEKERN_MAX_WIDTH / multiple); }
  BankShape bank(int most_experts, int width_multiple) {
    constexpr std::array kMainloops{Mainloop::plain, Mainloop::dequantize, Mainloop::e4m3,
                                    Mainloop::expand};
    const Mainloop gate_up = kMainloops.at(below(expands ? 4 : 3));
    const int kinds = expands && activations_of(gate_up) == ActivationType::e4m3 ? 4 : 2;
    const Mainloop down = below(expands ? 4 : 8) > 0 ? gate_up : kMainloops.at(below(kinds));
    return {{gate_up, down}, size(most_experts), side(width_multiple)};
  }

  std::mt19937 engine_{1}; // the standard fixes its output, unlike that of the distributions
};

} // namespace moekern::cuda
