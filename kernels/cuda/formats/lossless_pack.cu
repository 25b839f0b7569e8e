// Measures and packs lossless weights: a thread for each step. kernels/formats/lossless_pack.h does
// the work. No kernel here lets the next in early, as that may load weights before it waits.
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/formats/formats.h"
#include "kernels/formats/lossless_pack.h"

namespace moekern::cuda {
namespace {

using packing::LosslessStep;

constexpr int kThreads = 128;
constexpr int kOrderingThreads = 512;

struct MeasureCall {
  PackCall source;
  int64_t *bytes;
  int64_t least;
};

int blocks_for(const Matrix &matrix) {
  return matrix.experts * ceil_div(LosslessStep::count(matrix), kThreads);
}

// Calls use(expert, step) for the thread's step, if it has one.
template <class Use> __device__ void with_own_step(const PackCall &call, Use use) {
  const int steps = LosslessStep::count(call.packed);
  const int blocks = ceil_div(steps, kThreads);
  const int expert = blockIdx.x / blocks;
  const int index = blockIdx.x % blocks * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < steps) {
    use(expert, LosslessStep(call, expert, index));
  }
}

__global__ void __launch_bounds__(kThreads)
    start_measure(const __grid_constant__ MeasureCall call) {
  const int expert = blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (expert < call.source.packed.experts) {
    call.bytes[expert] = call.least;
  }
}

__global__ void __launch_bounds__(kThreads)
    measure_steps(const __grid_constant__ MeasureCall call) {
  with_own_step(call.source, [&](int expert, const LosslessStep &step) {
    if (const int entries = step.measure(); entries > 0) {
      atomicAdd(reinterpret_cast<unsigned long long *>(call.bytes + expert),
                entries * packing::kEntryBytes);
    }
  });
}

__global__ void __launch_bounds__(kThreads) write_steps(const __grid_constant__ PackCall call) {
  with_own_step(call, [](int, const LosslessStep &step) { step.write(StoreWord()); });
}

// A block takes an expert's steps in rounds, and sums the entries before each.
__global__ void __launch_bounds__(kOrderingThreads)
    write_entries(const __grid_constant__ PackCall call) {
  constexpr int kWarps = kOrderingThreads / kWarpSize;
  __shared__ int of_warp[kWarps];
  const int steps = LosslessStep::count(call.packed);
  const int warp = warp_index();
  wait_for_previous_kernel();
  for (int first = 0, earlier = 0; first < steps; first += kOrderingThreads) {
    const int index = first + thread_index();
    const LosslessStep step(call, blockIdx.x, min(index, steps - 1));
    const int own = index < steps ? step.entries() : 0;
    const int through_own = sum_through_lane(own);
    if (lane_index() == kWarpSize - 1) {
      of_warp[warp] = through_own;
    }
    __syncthreads();
    int start = earlier + through_own - own;
    for (int other = 0; other < kWarps; ++other) {
      start += other < warp ? of_warp[other] : 0;
      earlier += of_warp[other];
    }
    if (own > 0) {
      step.write_entries(start, StoreWord());
    }
    __syncthreads();
  }
}

} // namespace

void load_lossless_pack_kernels(Kernels &kernels) {
  kernels.load(start_measure);
  kernels.load(measure_steps);
  kernels.load(write_steps);
  kernels.load(write_entries);
}

void launch_measure(const PackCall &call, int64_t *bytes, const Stream &stream) {
  const Matrix &matrix = call.packed;
  const MeasureCall measure{call, bytes,
                            packing::expert_bytes(matrix.format, matrix.rows, matrix.cols)};
  launch(start_measure, {.blocks = ceil_div(matrix.experts, kThreads), .threads = kThreads}, stream,
         measure);
  if (matrix.format.layout == layouts::kLossless) {
    launch(measure_steps, {.blocks = blocks_for(matrix), .threads = kThreads}, stream, measure);
  }
}

void launch_lossless_pack(const PackCall &call, const Stream &stream) {
  launch(write_steps, {.blocks = blocks_for(call.packed), .threads = kThreads}, stream, call);
  launch(write_entries, {.blocks = call.packed.experts, .threads = kOrderingThreads}, stream, call);
}

} // namespace moekern::cuda
