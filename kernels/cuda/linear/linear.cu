#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/linear/staged.cuh"
#include "kernels/cuda/linear/tiled.cuh"

#include <utility>

namespace moekern::cuda {
namespace linear {
namespace {

struct Kernel {
  void (*function)(Params);
  int threads;
  size_t shared_bytes;
  size_t roomy_shared_bytes = shared_bytes;
  size_t most_staged_bytes = 0; // which come on top, where there is room

  size_t shared_bytes_in(const Kernels &kernels) const {
    return is_roomy(kernels.architecture()) ? roomy_shared_bytes : shared_bytes;
  }
};

template <DType kWeights, int kIndex> Kernel describe() {
  if constexpr (kVariants[kIndex].method == Method::tiled) {
    return {tiled<kWeights, kIndex>, kTiledThreads, Tiled<kWeights, kIndex, false>::kSharedBytes,
            Tiled<kWeights, kIndex, true>::kSharedBytes};
  } else if constexpr (kVariants[kIndex].method == Method::staged) {
    return {staged<kWeights, kIndex>, kSplitThreads, Split<kWeights, kIndex>::kSharedBytes,
            Split<kWeights, kIndex>::kSharedBytes, kMostStagedBytes};
  } else {
    return {split<kWeights, kIndex>, kSplitThreads, Split<kWeights, kIndex>::kSharedBytes};
  }
}

template <DType kWeights, size_t... kIndex> auto describe_all(std::index_sequence<kIndex...>) {
  return std::array{describe<kWeights, kIndex>()...};
}

// One for each of kVariants.
auto kernels_for(DType weights) {
  constexpr std::make_index_sequence<kVariants.size()> kAll;
  return weights == DType::bf16   ? describe_all<DType::bf16>(kAll)
         : weights == DType::e4m3 ? describe_all<DType::e4m3>(kAll)
                                  : describe_all<DType::f32>(kAll);
}

} // namespace
} // namespace linear

void load_linear_kernels(Kernels &kernels) {
  for (const DType weights : {DType::bf16, DType::e4m3, DType::f32}) {
    for (const linear::Kernel &kernel : linear::kernels_for(weights)) {
      const size_t staged = is_roomy(kernels.architecture()) ? kernel.most_staged_bytes : 0;
      kernels.load(kernel.function, kernel.shared_bytes_in(kernels) + staged);
    }
  }
}

void launch_linear(const LinearCall &call, int sms, const Stream &stream) {
  if (call.output.rows > 0) {
    LinearCall planned = call;
    planned.matrix.settled &= is_roomy(stream.kernels.architecture()); // or it cannot be staged
    launch_linear(call, linear::plan_call(planned, sms), stream);
  }
}

void launch_linear(const LinearCall &call, const linear::Plan &plan, const Stream &stream) {
  const linear::Kernel kernel = linear::kernels_for(call.matrix.dtype).at(plan.variant);
  launch(kernel.function,
         {.blocks = plan.blocks,
          .threads = kernel.threads,
          .shared_bytes = kernel.shared_bytes_in(stream.kernels) + plan.staged_bytes},
         stream, {call, Activator(call.activation), plan});
}

} // namespace moekern::cuda
