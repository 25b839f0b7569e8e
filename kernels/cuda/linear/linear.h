// The dense GEMM: one launch, with no scratch.
#pragma once

#include "kernels/cuda/linear/plan.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda {

void load_linear_kernels(Kernels &kernels);
void launch_linear(const LinearCall &call, const linear::Plan &plan, const Stream &stream);

} // namespace moekern::cuda
