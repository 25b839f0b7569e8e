// The inner loops, which are compiled once for each instruction set and run on one thread.
#pragma once

#include "kernels/calls.h"
#include "kernels/formats/packing.h"

#include <cstdint>

namespace moekern::cpu {

// A task is the product of up to kTaskRows routes of one expert with up to kTaskColumns rows of its
// matrix, or of both its matrices. Its columns share their scales, in the weights and the output.
constexpr int kTaskRows = 96;
constexpr int kTaskColumns = kScaleBlock;
// Weights are taken in micropanels of kMicropanelRows by up to kMicropanelDepth, which stay in the
// L1 cache.
constexpr int kMicropanelRows = 4;
constexpr int kMicropanelDepth = 512;
constexpr int kPanelMicropanels = packing::kPanelRows / kMicropanelRows;
// Inputs are widened to fp32 this many at a time, which stay in the L2 cache.
constexpr int kWidenedInputs = kTaskRows * kMicropanelDepth;
// A row of sums holds the gate's, the up matrix's, and a cache line that staggers the rows.
constexpr int kSumStride = 2 * kTaskColumns + 16;
constexpr size_t kOwnMicropanelBytes = sizeof(float) * kMicropanelRows * kMicropanelDepth;

// One thread's scratch memory.
struct TaskMemory {
  float *inputs = nullptr;             // rows * K, or input_limit if that is less
  float *micropanel = nullptr;         // kMicropanelRows * kMicropanelDepth
  std::byte *own_micropanel = nullptr; // kOwnMicropanelBytes, to pad or dequantise in
  float *sums = nullptr;               // rows * kSumStride
  int input_limit = kWidenedInputs;    // at least rows * kMicropanelDepth
};

struct Task {
  int expert = 0;
  const int32_t *routes = nullptr;
  int rows = 0;
  int first_column = 0;
  int columns = 0;
  const PositionScaling *scaling = nullptr; // by route
  bool packed = false;

  constexpr int micropanels() const { return ceil_div(columns, kMicropanelRows); }
  // The columns are one band, or if packed a band for each panel. Micropanel p of a band holds its
  // columns p, p + band_micropanels() and so on, and its sums lie side by side.
  constexpr int band_micropanels() const { return packed ? kPanelMicropanels : micropanels(); }

  // Calls visit(column, the place of its sum), also for the columns that pad the last micropanels.
  template <class Visit> void for_each_place(const Visit &visit) const {
    const int apart = band_micropanels();
    for (int band = 0; band < columns; band += apart * kMicropanelRows) {
      for (int index = 0; index < apart; ++index) {
        for (int n = 0; n < kMicropanelRows; ++n) {
          visit(band + n * apart + index, band + index * kMicropanelRows + n);
        }
      }
    }
  }
};

// Leaves a task's sums in its memory. Plain and e4m3 weights may have what only linear() brings:
// any N and K, and mixed float dtypes.
using Multiply = void (*)(const GemmCall &call, const Task &task, const TaskMemory &memory);

// By layout and type of activations. Null for a pair that has no kernel.
using MultiplyTable = std::array<std::array<Multiply, kActivationTypes>, kLayouts>;

// Those of one instruction set.
struct Kernels {
  constexpr Multiply multiply_for(Layout weights, ActivationType activations) const {
    return multiply[static_cast<size_t>(weights)][static_cast<size_t>(activations)];
  }
  void run(const GemmCall &call, const Task &task, const TaskMemory &memory) const {
    multiply_for(call.matrix.format.layout, type_of(call.input))(call, task, memory);
    finish(call, task, memory.sums);
  }

  const char *name;
  MultiplyTable multiply;
  void (*finish)(const GemmCall &call, const Task &task, float *sums);
  void (*quantize_row)(const QuantizeCall &call, int row);
  void (*combine_token)(const CombineCall &call, int token);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels; // on x86-64 only; needs AVX2, FMA and F16C

} // namespace moekern::cpu
