// Launchers of the kernels around the GEMMs.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/plan.h"

namespace moekern::cuda {

void load_route_kernels(Kernels &kernels);
// Either call may be empty; if neither is, they have the same rows. They share a launch because
// neither depends on the other.
void launch_route_and_quantize(const RouteCall &route, const QuantizeCall &quantize,
                               const Stream &stream);

// The sort as the layer uses it: no padding, and tiles in place of blocks.
struct SortedRoutes {
  int *routes = nullptr;
  int *positions = nullptr; // of each route in `routes`, or -1
  TileQueue queue;
};

struct SortMemory {
  int *span_counts; // from carve_span_counts
  Rendezvous *rendezvous;
};

void load_align_kernels(Kernels &kernels);
void launch_align(const AlignCall &call, const SortMemory &memory, const Stream &stream);
void launch_sort(const Rows &ids, int experts, const SortedRoutes &sorted, const SortMemory &memory,
                 const Stream &stream);

void load_list_tiles_kernel(Kernels &kernels);
// `queue` has room for most_tiles(alignment.sorted_length, experts).
void launch_list_tiles(const Alignment &alignment, int experts, int routes, const TileQueue &queue,
                       const Stream &stream);

void load_combine_kernels(Kernels &kernels);
// With `positions`, that is where each route's row is, and the rows are scratch that may be spoilt.
void launch_combine(const CombineCall &call, const int *positions, const Stream &stream);

} // namespace moekern::cuda
