// Packs all but lossless weights, a thread for each line of a step. formats/pack.h does the work.
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/formats/dequantize.cuh"
#include "kernels/cuda/formats/formats.h"
#include "kernels/formats/pack.h"

namespace moekern::cuda {
namespace {

// A block takes a few panels of one expert along all of K, so that it uses whole sectors of the
// source whichever way that lies.
constexpr int kLinesOfBlock = 64;
constexpr int kStepsAtOnce = 4;
constexpr int kThreads = kLinesOfBlock * kStepsAtOnce;

__global__ void __launch_bounds__(kThreads) pack(const __grid_constant__ PackCall call) {
  const int lines = packing::lines_of(call.packed.rows);
  const int bands = ceil_div(lines, kLinesOfBlock);
  const int expert = blockIdx.x / bands;
  const int line = blockIdx.x % bands * kLinesOfBlock + threadIdx.x % kLinesOfBlock;
  // The next kernel is not let in early, as it may load weights before it waits.
  wait_for_previous_kernel();
  if (line >= lines) {
    return;
  }
  const int steps = ceil_div(call.packed.cols, packing::kStepCols);
  packing::visit_packer(
      call, [&]<class Packer>(Packer) __attribute__((always_inline)) {
        const Packer packer(call, expert, line);
        for (int step = threadIdx.x / kLinesOfBlock; step < steps; step += kStepsAtOnce) {
          packer.write(call, step, StoreWord());
        }
      });
}

} // namespace

bool has_dequantizer(Layout layout) { return is_among(layout, kDequantizedLayouts); }

void load_pack_kernel(Kernels &kernels) { kernels.load(pack); }

void launch_pack(const PackCall &call, const Stream &stream) {
  const int bands = ceil_div(packing::lines_of(call.packed.rows), kLinesOfBlock);
  launch(pack, {.blocks = call.packed.experts * bands, .threads = kThreads}, stream, call);
}

} // namespace moekern::cuda
