// The inner loops, which are compiled once for each instruction set and run on one thread.
#pragma once

#include "kernels/calls.h"
#include "kernels/formats/packing.h"

#include <algorithm>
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

// Integer blocks are multiplied in chunks of columns, with groups of at least 16.
constexpr int kChunkCols = 256;
constexpr int kChunkGroups = kChunkCols / 16;

// A chunk of one input row, as integers.
struct alignas(32) InputChunk {
  std::array<int8_t, kChunkCols> codes;
  // Each group's sum times minus the weights' zero, or if they have minimums its bits as a float.
  std::array<int32_t, kChunkGroups> sums;
  std::array<float, kChunkCols / kScaleBlock> scales;
};

// The rows of integers that stand for one of inputs.
constexpr int integer_terms(const Matrix &matrix) { return matrix.eight_bit_inputs ? 1 : 2; }

// The kernels for integer blocks, and those of AMX, keep all of a task's inputs in a form of their
// own, with room for a multiple of kKeptRows. Tasks have fewer rows if that keeps them in L2.
constexpr int kKeptRows = 16;
constexpr size_t kKeptInputBytes = 1 << 20;

// One thread's scratch memory.
struct TaskMemory {
  float *inputs = nullptr;             // rows * K, or input_limit if that is less
  float *micropanel = nullptr;         // kMicropanelRows * kMicropanelDepth
  std::byte *own_micropanel = nullptr; // kOwnMicropanelBytes, to pad or dequantise in
  float *sums = nullptr;               // rows * kSumStride
  int input_limit = kWidenedInputs;    // at least rows * kMicropanelDepth
  std::byte *kept_inputs = nullptr;    // as Kernels::kept_row_bytes() says
  std::byte *dequantized = nullptr;    // as Kernels::dequantized_bytes() says
};

struct Task {
  int expert = 0;
  const int32_t *routes = nullptr;
  int rows = 0;
  int first_column = 0;
  int columns = 0;
  const PositionScaling *scaling = nullptr; // by route
  bool repeats_routes = false; // those of the thread's last task, whose inputs it has kept
};

static inline void clear_sums(const GemmCall &call, const Task &task, float *sums) {
  for (ptrdiff_t row = 0; row < task.rows; ++row) {
    std::fill_n(sums + row * kSumStride, call.up.present() ? 2 * kTaskColumns : kTaskColumns, 0.0F);
  }
}

// Leaves a task's sums in its memory. Plain and e4m3 weights may have what only linear() brings:
// any N and K, and mixed float dtypes.
using Multiply = void (*)(const GemmCall &call, const Task &task, const TaskMemory &memory);

// By layout and type of activations. Null for a pair that has no kernel.
using MultiplyTable = std::array<std::array<Multiply, kActivationTypes>, kLayouts>;

// Those of one instruction set.
struct Kernels {
  constexpr Multiply &entry(Layout weights, ActivationType activations) {
    return multiply[static_cast<size_t>(weights)][static_cast<size_t>(activations)];
  }
  constexpr Multiply multiply_for(Layout weights, ActivationType activations) const {
    return multiply[static_cast<size_t>(weights)][static_cast<size_t>(activations)];
  }
  void run(const GemmCall &call, const Task &task, const TaskMemory &memory) const {
    multiply_for(call.matrix.format.layout, type_of(call.input))(call, task, memory);
    finish(call, task, memory.sums);
  }

  // 0 if it keeps none. This and the next suffice for either half dtype.
  constexpr size_t kept_row_bytes(const Matrix &matrix) const {
    if (row_of(matrix.format.layout).blocks.present()) {
      return sizeof(InputChunk) * integer_terms(matrix) * ceil_div(matrix.cols, kChunkCols);
    }
    return takes_tiles(matrix) ? sizeof(uint16_t) * round_up(matrix.cols, 32) : 0;
  }
  constexpr size_t dequantized_bytes(const Matrix &matrix) const {
    return takes_tiles(matrix) && matrix.format.layout != layouts::kPlain
               ? sizeof(uint16_t) * 2 * kKeptRows * round_up(matrix.cols, kMicropanelDepth)
               : 0;
  }
  constexpr bool takes_tiles(const Matrix &matrix) const {
    const Layout layout = matrix.format.layout;
    return has_tiles && !row_of(layout).blocks.present() && !is_expanded(layout) &&
           (layout != layouts::kPlain || matrix.dtype == DType::bf16);
  }

  const char *name;
  bool has_tiles; // AMX's, which multiply bf16
  MultiplyTable multiply;
  void (*finish)(const GemmCall &call, const Task &task, float *sums);
  void (*quantize_row)(const QuantizeCall &call, int row);
  void (*combine_token)(const CombineCall &call, int token);
};

extern const Kernels kPortableKernels;
// These exist on x86-64 alone.
extern const Kernels kAvx2Kernels;       // AVX2, FMA and F16C
extern const Kernels kAvx512Kernels;     // AVX-512 F, BW, DQ, VL and VNNI
extern const Kernels kAvx512Bf16Kernels; // those and BF16
extern const Kernels kAmxKernels;        // those and AMX for bf16 and int8, with Linux's leave
// On aarch64 alone.
extern const Kernels kNeonKernels; // dot products

// The best that this processor runs, within a MOEKERN_KERNELS_*.
const Kernels &choose_kernels(int wanted);

} // namespace moekern::cpu
