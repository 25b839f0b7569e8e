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

template <Operands kOperands, int kIndex> Kernel describe() {
  if constexpr (!kVariants[kIndex].takes(kOperands)) {
    return {};
  } else if constexpr (kVariants[kIndex].algorithm == Algorithm::tiled) {
    return {tiled<kOperands, kIndex>, kTiledThreads, Tiled<kOperands, kIndex, false>::kSharedBytes,
            Tiled<kOperands, kIndex, true>::kSharedBytes};
  } else if constexpr (kVariants[kIndex].algorithm == Algorithm::staged) {
    return {staged<kOperands, kIndex>, kSplitThreads, Split<kOperands, kIndex>::kSharedBytes,
            Split<kOperands, kIndex>::kSharedBytes, kMostStagedBytes};
  } else {
    return {split<kOperands, kIndex>, kSplitThreads, Split<kOperands, kIndex>::kSharedBytes};
  }
}

template <Operands kOperands, size_t... kIndex> auto describe_all(std::index_sequence<kIndex...>) {
  return std::array{describe<kOperands, kIndex>()...};
}

// One for each of kVariants, with no function if that does not take the operands.
auto kernels_for(Operands operands) {
  constexpr std::make_index_sequence<kVariants.size()> kAll;
  switch (operands) {
  case Operands::bf16:
    return describe_all<Operands::bf16>(kAll);
  case Operands::f16:
    return describe_all<Operands::f16>(kAll);
  case Operands::e4m3:
    return describe_all<Operands::e4m3>(kAll);
  case Operands::f32_by_bf16:
    return describe_all<Operands::f32_by_bf16>(kAll);
  case Operands::f32_by_f16:
    break;
  }
  return describe_all<Operands::f32_by_f16>(kAll);
}

} // namespace
} // namespace linear

void load_linear_kernels(Kernels &kernels) {
  using enum linear::Operands;
  for (const linear::Operands operands : {bf16, f16, e4m3, f32_by_bf16, f32_by_f16}) {
    for (const linear::Kernel &kernel : linear::kernels_for(operands)) {
      const size_t staged = is_roomy(kernels.architecture()) ? kernel.most_staged_bytes : 0;
      if (kernel.function != nullptr) {
        kernels.load(kernel.function, kernel.shared_bytes_in(kernels) + staged);
      }
    }
  }
}

void launch_linear(const LinearCall &call, const linear::Plan &plan, const Stream &stream) {
  const linear::Kernel kernel = linear::kernels_for(linear::operands_of(call)).at(plan.variant);
  linear::Params params{call, Activator(call.activation), plan};
  for (Matrix *matrix : {&params.matrix, &params.up}) {
    if (matrix->scales.present() && matrix->scales.dtype != DType::f32) {
      matrix->factors = std::exchange(matrix->scales, {});
    }
  }
  launch(kernel.function,
         {.blocks = plan.blocks,
          .threads = kernel.threads,
          .shared_bytes = kernel.shared_bytes_in(stream.kernels) + plan.staged_bytes},
         stream, params);
}

} // namespace moekern::cuda
