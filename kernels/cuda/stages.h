// Launchers of the kernels around the GEMMs.
#pragma once

#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/route/plan.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda {

// Any one kernel. All but Hopper's own are built for the same architectures.
const void *sample_kernel();

void load_route_kernels(Kernels &kernels);
void launch_route(const RouteJob &job, const Stream &stream);

void load_quantize_kernel(Kernels &kernels);
void launch_quantize(const QuantizeCall &call, const Stream &stream);

// weights[t] = sigmoid(input[t] . gate), both of the input's dtype.
struct SharedGateCall {
  Rows input;
  const void *gate = nullptr;
  float *weights = nullptr;
};

// Work that the layer's sort does first. Any call may be empty; the router fits in registers.
struct Prelude {
  static constexpr int kMostCopies = 2;

  RouteJob route{};
  QuantizeCall quantize[kMostCopies]{}; // of one input; the second only with the first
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

void load_combine_kernels(Kernels &kernels);
// With `positions`, that is where each route's row is, and the rows are scratch that may be spoilt.
// The kernel before must then not allow this one until they and the weights are final.
void launch_combine(const CombineCall &call, const int *positions, const Stream &stream);

void load_repack_kernels(Kernels &kernels);
void launch_repack(const RepackCall &call, const Stream &stream);

void load_pack_kernel(Kernels &kernels);
void launch_pack(const PackCall &call, const Stream &stream);

} // namespace moekern::cuda
