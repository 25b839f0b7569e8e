// The host's view of routing.
#pragma once

#include "kernels/cuda/route/plan.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda {

void load_route_kernels(Kernels &kernels);
void launch_route(const RouteJob &job, const Stream &stream);

// weights[t] = sigmoid(input[t] . gate), both of the input's dtype.
struct SharedGateCall {
  Rows input;
  const void *gate = nullptr;
  float *weights = nullptr;
};

} // namespace moekern::cuda
