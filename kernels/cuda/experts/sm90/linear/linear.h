// The host's view of the dense GEMM on wgmma.
#pragma once

#include "kernels/cuda/experts/sm90/linear/plan.h"
#include "kernels/cuda/runtime/device.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda::sm90 {

void load_linear_kernels(Kernels &kernels);
void launch_linear(const LinearCall &call, const LinearPlan &plan, const Device &device,
                   const Stream &stream);

} // namespace moekern::cuda::sm90
