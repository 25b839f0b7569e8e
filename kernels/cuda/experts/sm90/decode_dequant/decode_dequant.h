// The host's view of the dequantising decode kernel, which routes a few tokens and runs both their
// GEMMs.
#pragma once

#include "kernels/cuda/experts/sm90/decode_dequant/plan.h"
#include "kernels/cuda/experts/sm90/decode_fused/decode_fused.h"

namespace moekern::cuda::sm90 {

struct DequantJob {
  DequantPlan plan;
  bool f16 = false;
  ExpertIds meaning;
  Counters *counters = nullptr; // the jobs of `first` are the shares of gate/up
  int *positions = nullptr;     // written, as SortedRoutes has them; a route's is its own number
  SharedGateCall shared_gate;
  WeightGuess guess;
  HeadStart head_start;
  RouteJob route; // with logits its ids and weights are written, and else read
  // By part. Activations and outputs have a row for each route, or if shared for each token.
  GemmBank banks[kDecodeParts];
};

struct DequantParams : DequantJob {
  BankMaps maps[kDecodeParts]; // of make_dequant_tensor_maps
};

void load_decode_dequant_kernel(Kernels &kernels);
void launch_decode_dequant(const DequantParams &params, const Stream &stream);

} // namespace moekern::cuda::sm90
