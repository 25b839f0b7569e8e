// Rounds rows of f32 to 16 bits, or widens them again. A block takes a row, in passes, and reads
// all of a pass before it writes. Rounding goes forward and widening backward, so both work in
// place.
#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/formats/formats.h"

namespace moekern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kValues = 8; // of a thread, in a pass

template <bool kWidens>
__global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ ConvertCall call) {
  using Source = std::conditional_t<kWidens, uint16_t, float>;
  using Result = std::conditional_t<kWidens, float, uint16_t>;
  allow_next_kernel();
  const Source *source = call.input.row<Source>(blockIdx.x);
  Result *result = call.output.row<Result>(blockIdx.x);
  const Half half = half_of(kWidens ? call.input.dtype : call.output.dtype);
  const int cols = call.input.cols;
  const int passes = ceil_div(cols, kValues * kThreads);
  wait_for_previous_kernel();
  for (int pass = 0; pass < passes; ++pass) {
    const int first = (kWidens ? passes - 1 - pass : pass) * kValues * kThreads + thread_index();
    Source values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = source[min(first + i * kThreads, cols - 1)];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kValues && first + i * kThreads < cols; ++i) {
      if constexpr (kWidens) {
        result[first + i * kThreads] = half.low(values[i]);
      } else {
        result[first + i * kThreads] = static_cast<uint16_t>(half.pack(values[i], 0.0F));
      }
    }
  }
}

} // namespace

void load_convert_kernels(Kernels &kernels) {
  kernels.load(convert<false>);
  kernels.load(convert<true>);
}

void launch_convert(const ConvertCall &call, const Stream &stream) {
  launch(call.output.dtype == DType::f32 ? convert<true> : convert<false>,
         {.blocks = call.input.rows, .threads = kThreads}, stream, call);
}

} // namespace moekern::cuda
