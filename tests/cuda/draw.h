// Seeded sizes within the header's limits.
#pragma once

#include "kernels/cuda/plan.h"
#include "moekern.h"

#include <algorithm>
#include <bit>
#include <random>

namespace moekern::cuda {

constexpr int kMostRoutes = MOEKERN_MAX_TOKENS * MOEKERN_MAX_TOP_K;

class Draw {
public:
  int below(int limit) { return static_cast<int>(engine_() % limit); }

  // From 1 to `most`. Every order of magnitude is as likely, and so is `most` itself.
  int size(int most) {
    const int magnitude = 1 << below(std::bit_width(static_cast<unsigned>(most)));
    return std::min(magnitude + below(magnitude), most);
  }

  LayerShape shape(int width_multiple = MOEKERN_WIDTH_MULTIPLE) {
    const auto side = [&] { return width_multiple * size(MOEKERN_MAX_WIDTH / width_multiple); };
    return {below(2) == 0 ? DType::bf16 : DType::e4m3, size(MOEKERN_MAX_EXPERTS), side(), side()};
  }

private:
  std::mt19937 engine_{1}; // the standard fixes its output, unlike that of the distributions
};

} // namespace moekern::cuda
