#include "src/api/plan_text.h"

namespace moekern {
namespace {

std::string name_of(Mainloop mainloop) {
  switch (mainloop) {
  case Mainloop::plain:
    break;
  case Mainloop::e4m3:
    return "e4m3";
  case Mainloop::dequantize:
    return "dequantize";
  case Mainloop::expand:
    return "expand";
  case Mainloop::blocks:
    return "blocks";
  }
  return "plain";
}

std::string work_of(const Launch &gemm) {
  constexpr std::array<const char *, kMostBanks> kBanks{" ", " bank1.", " bank2.", " shared."};
  std::string text;
  for (const int pass : {kGateUp, kDown}) {
    for (int bank = 0; bank < kMostBanks; ++bank) {
      if (holds(gemm.passes[pass], bank)) {
        text.append(kBanks[bank]).append(pass == kGateUp ? "gate_up" : "down");
      }
    }
  }
  return gemm.combines ? text + " combine" : text;
}

std::string text_of(const Launch &launch) {
  switch (launch.kernel) {
  case Kernel::router:
    return "router";
  case Kernel::route:
    return "route";
  case Kernel::quantize:
    return "quantize";
  case Kernel::sort:
    return "sort";
  case Kernel::gemm:
    return "gemm(" + name_of(launch.mainloop) + ":" + work_of(launch) + ")";
  case Kernel::decode:
    return "decode";
  case Kernel::decode_fused:
    return "decode_fused(" + name_of(launch.mainloop) + ")";
  case Kernel::decode_dequant:
    return "decode_dequant";
  case Kernel::norm:
    return "norm";
  case Kernel::combine:
    break;
  }
  return "combine";
}

} // namespace

std::string text_of(const LayerPlan &plan) {
  std::string text;
  for (const Launch &launch : plan) {
    text.append(text.empty() ? "" : ", ").append(text_of(launch));
  }
  return text;
}

} // namespace moekern
