// Where a layer keeps what its kernels hand on.
#pragma once

#include "kernels/cuda/layer/plan.h"
#include "kernels/cuda/runtime/workspace.h"

namespace moekern::cuda {

// The queue is that of one bank, with a shared expert if that has routes.
TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts, int shared_routes = 0);

// What comes before the experts, in any plan.
struct RoutingScratch {
  Rows logits; // absent with no router
  Rows ids, weights;
  float *shared_weights;
};

RoutingScratch carve_routing(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k);

// Routed banks share their activations, since each has routes of its own.
struct BankScratch {
  Rows input, input_scales; // if the bank quantises
  Rows activations;         // a row per sorted route
  Rows activation_scales;   // a row per scale block, if it quantises
};

struct LayerScratch {
  std::array<BankScratch, kMostBanks> banks;
  Rows outputs; // of the sorted routes, then of the shared expert; rows fill whole cache lines
  int *sorted_routes, *positions, *span_counts;
  TileQueue queue;
};

LayerScratch carve_layer(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k,
                         DType half = DType::bf16);

// For the decode kernel. Each route has a row of unquantised activations, and one of outputs. Those
// lie in one piece, in that order.
LayerScratch carve_decode(ScratchCarver &carver, const LayerShape &shape, int tokens, int routes,
                          DType half = DType::bf16);

} // namespace moekern::cuda
