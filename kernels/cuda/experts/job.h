// The work of a grouped GEMM, as every kernel set takes it.
//
// Rows and columns count from the start of the weights' first scale block. So a shard that cuts a
// block starts late: what lies before it reads as zero, and is never written.
#pragma once

#include "kernels/cuda/common/divider.h"
#include "kernels/cuda/experts/activator.h"
#include "kernels/cuda/experts/tiles.h"
#include "kernels/cuda/runtime/architecture.h"
#include "kernels/cuda/runtime/workspace.h"
#include "kernels/formats/lossless.h"

namespace moekern::cuda {

// Rows of activations, as bytes, with their scales if they are e4m3.
struct Activations {
  char *data = nullptr; // where byte 0 would be
  float *scales = nullptr;
  int first_byte = 0;                               // a multiple of 16
  int row_bytes = 0;                                // where a row ends
  int stride = 0;                                   // bytes; the header keeps it below 2^31
  int scale_block_stride = 0;                       // 0 if one scale serves a row
  int64_t scale_row_stride = 0;                     // 0 for a static scale, which is never written
  Quantization quantization = Quantization::groups; // of scales that are written
  Divider row_of_route; // if absent, rows are in the order of the sorted routes

  constexpr bool holds(int byte) const { return byte >= first_byte && byte < row_bytes; }
  constexpr char *row(int index) const { return data + static_cast<int64_t>(index) * stride; }
  constexpr float *scale(int index, int block) const {
    return scales + index * scale_row_stride + static_cast<int64_t>(block) * scale_block_stride;
  }
  constexpr const float *static_scale() const { return scale_row_stride == 0 ? scales : nullptr; }
};

struct ScaleGroups {
  uint16_t blocks; // of 32 columns, that share a scale
  bool is_unsigned;
};

// A matrix, as Matrix describes it. Only `scales` counts rows as passes do; the others start at the
// pass's first_row.
struct Weights {
  const char *data = nullptr;
  int64_t expert_stride = 0; // bytes
  int row_stride = 0;        // bytes, between panels if packed; the header keeps it below 2^31
  union {
    int scale_col_stride = 0;
    int overflow_entries; // of lossless weights, which have no scales
    ScaleGroups groups;   // of int8 and MXFP8
  };
  Table scales; // absent means 1
  Table factors;
  Table bias;

  constexpr int64_t first_scale(int expert, int row) const {
    return scales.index(expert, row / kScaleBlock);
  }
  // Of lossless weights with so many rows.
  constexpr packing::Overflow overflow(int expert, int rows) const {
    return packing::overflow_of(data + expert * expert_stride, rows, row_stride, overflow_entries);
  }
};

// A bank's matrices are gate, up and down. With no gate, up stands in both of the first places.
constexpr int kBankMatrices = 3;
constexpr int kDownMatrix = 2;
using BankWeights = std::array<Weights, kBankMatrices>;

// Where a pass applies the routes' weights. The last is after the bias too.
enum class Weighing : uint8_t { none, before_bias, after_bias, by_shared_gate };

// A GEMM over a bank's tiles.
struct Pass {
  Activations input, output;
  int first_row = 0;  // of the weights
  int first_col = 0;  // likewise
  int channels = 0;   // where the weights' rows end
  int columns = 0;    // of tiles; 0 if the pass is absent
  int steps = 0;      // along K, of kStepBytes of the input
  Format format;      // of the weights
  bool gated = false; // a tile's boxes are gate and up; else they follow each other
  Weighing weighing = Weighing::none;
  bool adjusts = false; // it weighs before the bias, or has factors or a bias
  Mainloop mainloop = Mainloop::plain;

  constexpr void weigh(Weighing where) {
    weighing = where;
    adjusts = adjusts || where == Weighing::before_bias;
  }
  constexpr bool weighs_outputs() const {
    return weighing == Weighing::after_bias || weighing == Weighing::by_shared_gate;
  }
  constexpr bool holds(int row) const { return row >= first_row && row < channels; }
};

// With both passes, down reads what gate/up writes.
struct GemmBank {
  Pass passes[kPasses];
  int list = TileQueue::list_of(0);
  int first_expert = 0;
  int raster_group = 1;
  int first_output_row = 0; // in the rows that down writes in sorted order
  Activator activator;
  BankWeights weights;
};

// Weights to bring into L2 while routing and sorting leave memory idle, in the hope that their
// experts will have routes.
struct WeightGuess {
  static constexpr int kRunBytes = 4096;

  const char *data = nullptr;
  int64_t expert_stride = 0; // bytes
  int runs_per_expert = 0;
  int runs = 0;
};

// Of two launches that need nothing of each other, and so may run side by side.
enum class Overlap : uint8_t { none, first, second };

struct GemmPlan {
  int blocks = 0;
  bool paired = false;      // CTAs run in clusters of two that share weights
  bool evict_first = false; // weights that are read once make way in L2 for the outputs
  Overlap overlap = Overlap::none;
};

// What a launch has for all its banks. `bank_count`, `plan` and `guess` are Hopper's alone.
struct GemmJob {
  TileQueue queue;
  const int *sorted_routes = nullptr; // those outside [0, routes) are skipped
  int routes = 0;
  int bank_count = 1;
  GemmPlan plan;
  bool f16 = false; // else what has 16 bits is bf16
  // If so, each route is its token's only one, and down combines as it stores.
  bool combines = false;
  const float *combine_weights = nullptr; // null means 1
  Rows route_weights;
  Divider row_of_weight;
  const float *shared_weights = nullptr; // by position
  WeightGuess guess;
};

} // namespace moekern::cuda
