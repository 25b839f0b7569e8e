// The host's view of the sorts.
#pragma once

#include "kernels/cuda/common/divider.h"
#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/route/route.h"
#include "kernels/cuda/sort/plan.h"

namespace moekern::cuda {

// Work that the layer's sort does first. Any call may be empty; the router fits in registers.
struct Prelude {
  RouteJob route{};
  QuantizeCall quantize[kMostSortCopies]{}; // of one input; the second only with the first
  SharedGateCall shared_gate{};
};

// The sort as the layer uses it: no padding, and tiles in place of blocks.
struct SortedRoutes {
  int *routes = nullptr;
  int *positions = nullptr; // of each route in `routes`, or kNoExpert or kIdentityExpert
  TileQueue queue;
};

struct SortMemory {
  int *span_counts; // from carve_span_counts
  Counters *counters;
  // An exchange's word that tells its failure. If that is not zero, no route counts: late peers may
  // still be writing the ids. The next kernel starts only once the wait for those has ended.
  const int *cancelled = nullptr;
};

void load_align_kernels(Kernels &kernels);
void launch_align(const AlignCall &call, const SortMemory &memory, const Stream &stream);
void launch_sort(const Prelude &prelude, const Rows &ids, const ExpertIds &meaning,
                 const SortedRoutes &sorted, const SortMemory &memory, const Stream &stream);

void load_batched_align_kernel(Kernels &kernels);
void launch_batched_align(const AlignCall &call, const Stream &stream);

void load_list_tiles_kernel(Kernels &kernels);
// `queue` has room for most_tiles(alignment.sorted_length, experts).
void launch_list_tiles(const Alignment &alignment, int experts, int routes, const TileQueue &queue,
                       const Stream &stream);

} // namespace moekern::cuda
