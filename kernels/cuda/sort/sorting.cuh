// What both sorts share. A route's rank within its expert is the count in earlier warps, which
// shared memory holds as a byte per expert and warp, plus the count in lower lanes.
#pragma once

#include "kernels/cuda/common/grid_barrier.cuh"
#include "kernels/cuda/sort/prelude.cuh"

namespace moekern::cuda {

struct SortJob {
  Rows ids;
  Divider token_of;
  ExpertIds meaning;
  int routes;
  Alignment alignment; // only sorted_ids and block_size are set for the layer
  BlockLabels labels;
  SortedRoutes sorted; // empty for the stage
  SortMemory memory;

  constexpr bool lists_tiles() const { return sorted.positions != nullptr; }
  // Without kRecipes, the kernels take it that there is none.
  constexpr bool has_recipe() const {
    return meaning.map != nullptr || meaning.identity_experts > 0 || labels.map != nullptr ||
           sorted.queue.has_banks() || memory.cancelled != nullptr;
  }

  template <bool kRecipes> __device__ bool follows_peers() const {
    return kRecipes && memory.cancelled != nullptr;
  }

  template <bool kRecipes> __device__ void begin() const {
    if (!follows_peers<kRecipes>()) {
      allow_next_kernel();
    }
  }

  template <bool kRecipes> __device__ void await_ids() const {
    wait_for_previous_kernel();
    if (follows_peers<kRecipes>()) {
      allow_next_kernel();
    }
  }

  template <bool kRecipes> __device__ BlockLabels block_labels() const {
    return {kRecipes ? labels.map : nullptr, labels.tail};
  }

  // As ExpertIds::resolve, and kNoExpert from route `end` on.
  template <bool kRecipes> __device__ int expert_of(int route, int end) const {
    if (route >= end) {
      return kNoExpert;
    }
    const int token = token_of(route);
    const int cancelled = follows_peers<kRecipes>() ? *memory.cancelled : 0;
    const int expert = (kRecipes ? meaning : ExpertIds{meaning.experts})
                           .resolve(ids.index(token, route - token * ids.cols));
    return cancelled != 0 ? kNoExpert : expert;
  }
};

// The lanes that hold the same expert. A ballot per bit is faster than match.any on spread ids.
__device__ inline unsigned lanes_with(int expert, int experts) {
  unsigned same = __ballot_sync(kAllLanes, expert >= 0);
  for (int bit = 1; bit < experts; bit *= 2) {
    const unsigned set = __ballot_sync(kAllLanes, (expert & bit) != 0);
    same &= (expert & bit) != 0 ? set : ~set;
  }
  return same;
}

// The sum of the first `count` bytes.
__device__ inline int sum_bytes(const uint4 &bytes, int count) {
  const auto ones = [count](int word) {
    return __funnelshift_lc(0x01010101U, 0U, 8 * max(count - 4 * word, 0));
  };
  return static_cast<int>(
      __dp4a(bytes.x, ones(0),
             __dp4a(bytes.y, ones(1), __dp4a(bytes.z, ones(2), __dp4a(bytes.w, ones(3), 0U)))));
}

void load_small_sort_kernel(Kernels &kernels);
// Returns false, and launches nothing, if the job is too large for one block.
bool launch_small_sort(const Prelude &prelude, const SortJob &job, const Stream &stream);

} // namespace moekern::cuda
