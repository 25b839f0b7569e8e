// How the weighted sum uses memory.
#pragma once

#include "kernels/calls.h"
#include "kernels/cuda/runtime/architecture.h"

namespace moekern::cuda {

struct CombinePlan {
  bool loads_many; // rows at once, for latency; few leave room for more warps, for bandwidth
  bool discards;   // rows from L2 once they are read
};

constexpr CombinePlan plan_combine(int tokens, int top_k, int channels) {
  constexpr int64_t kNotWorthDiscarding = 1 << 20;
  const int64_t bytes = int64_t{tokens} * top_k * channels * size_of(DType::bf16);
  return {.loads_many = top_k > 2 && bytes <= kUsableL2Bytes,
          .discards = bytes > kNotWorthDiscarding && bytes <= 2 * kUsableL2Bytes};
}

} // namespace moekern::cuda
