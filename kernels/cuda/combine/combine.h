// The host's view of the weighted sum.
#pragma once

#include "kernels/cuda/combine/plan.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda {

void load_combine_kernels(Kernels &kernels);
// With `positions`, that is where each route's row is, and the rows are scratch that may be spoilt.
// The kernel before must then not allow this one until they and the weights are final.
void launch_combine(const CombineCall &call, const int *positions, const Stream &stream);

} // namespace moekern::cuda
