#include "kernels/cuda/experts/sm80/gemm.h"
#include "kernels/cuda/experts/sm80/pass.cuh"

namespace moekern::cuda::sm80 {
namespace {

Kernel kernel_for(WeightKind kind, int variant) {
  switch (kind) {
  case WeightKind::bf16:
    return kernel_of<WeightKind::bf16>(variant);
  case WeightKind::f16:
    return kernel_of<WeightKind::f16>(variant);
  case WeightKind::e4m3:
    return kernel_of<WeightKind::e4m3>(variant);
  case WeightKind::expanded:
    return kernel_of<WeightKind::expanded>(variant);
  case WeightKind::blocks:
    return blocks_kernel(variant);
  case WeightKind::widened:
  case WeightKind::packed:
  case WeightKind::wide:
    break;
  }
  return dequant_kernel(kind, variant);
}

} // namespace

void load_gemm_kernels(Kernels &kernels, WeightKind kind) {
  for (int variant = 0; variant < kVariants; ++variant) {
    if (has_variant(kind, variant)) {
      const Shape shape = shape_of(kind, variant, kernels.architecture());
      kernels.load(kernel_for(kind, variant), shape.shared_bytes(shape.stages * shape.span));
    }
  }
}

void launch_pass(const Params &params, const Stream &stream) {
  const Plan &plan = params.plan;
  const Shape shape = shape_of(plan.kind, plan.variant, stream.kernels.architecture());
  launch(kernel_for(plan.kind, plan.variant),
         {.blocks = plan.blocks,
          .threads = shape.threads(),
          .shared_bytes = static_cast<size_t>(shape.shared_bytes(params.pass.steps))},
         stream, params);
}

} // namespace moekern::cuda::sm80
