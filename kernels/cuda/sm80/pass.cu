#include "kernels/cuda/sm80/pass.cuh"

namespace moekern::cuda::sm80 {
namespace {

Kernel kernel_for(Feed feed, int variant) {
  switch (feed) {
  case Feed::bf16:
    return kernel_of<Feed::bf16>(variant);
  case Feed::f16:
    return kernel_of<Feed::f16>(variant);
  case Feed::e4m3:
    return kernel_of<Feed::e4m3>(variant);
  default:
    return expanding_kernel(feed, variant);
  }
}

} // namespace

void load_gemm_kernels(Kernels &kernels) {
  for (const Feed feed : kFeeds) {
    for (int variant = 0; variant < kVariants; ++variant) {
      if (has_variant(feed, variant)) {
        const Shape shape = shape_of(feed, variant);
        kernels.load(kernel_for(feed, variant), shape.shared_bytes(shape.stages * shape.span));
      }
    }
  }
}

void launch_pass(const Params &params, const Stream &stream) {
  const Plan &plan = params.plan;
  const Shape shape = shape_of(plan.feed, plan.variant);
  launch(kernel_for(plan.feed, plan.variant),
         {.blocks = plan.blocks,
          .threads = shape.threads(),
          .shared_bytes = static_cast<size_t>(shape.shared_bytes(params.pass.steps))},
         stream, params);
}

} // namespace moekern::cuda::sm80
