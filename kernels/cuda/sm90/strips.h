// The host's view of the strip kernel, which routes a few tokens and runs both their GEMMs.
#pragma once

#include "kernels/cuda/sm90/decode.h"
#include "kernels/cuda/sm90/strips_plan.h"

namespace moekern::cuda::sm90 {

struct StripJob {
  StripPlan plan;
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

struct StripParams : StripJob {
  BankMaps maps[kDecodeParts]; // of make_chunks
};

void load_strip_kernel(Kernels &kernels);
void launch_strips(const StripParams &params, const Stream &stream);

} // namespace moekern::cuda::sm90
