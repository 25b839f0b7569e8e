// The host's view of the Hopper grouped GEMM.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/plan.h"

#include <cuda.h>

namespace moekern::cuda::sm90 {

constexpr int kPieceRows = 64; // routes in one store

// Rows of activations, as bytes, with their scales if they are e4m3.
struct Activations {
  char *data = nullptr;
  float *scales = nullptr;
  int row_bytes = 0;
  int stride = 0; // bytes; the header keeps it below 2^31
  int64_t scale_row_stride = 0;
  int scale_block_stride = 0;
  Divider row_of_route; // if absent, rows are in the order of the sorted routes

  constexpr char *row(int index) const { return data + static_cast<int64_t>(index) * stride; }
  constexpr float *scale(int index, int block) const {
    return scales + index * scale_row_stride + static_cast<int64_t>(block) * scale_block_stride;
  }
};

// One of the two boxes of weight rows that a tile multiplies.
struct WeightBox {
  CUtensorMap map;
  const float *scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
};

// A GEMM over every tile of the list.
struct Pass {
  WeightBox boxes[2];
  Activations input, output;
  int channels = 0; // of the output
  int columns = 0;  // of tiles; 0 if the pass is absent
  int steps = 0;    // along K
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

constexpr int kGated = 0;
constexpr int kPlain = 1;

// With both passes, the plain one reads what the gated one writes, in the same launch.
struct GemmParams {
  Pass passes[2];
  CUtensorMap plain_output; // used if its rows are in sorted order
  // If set, each route is its token's only one, and the plain pass combines as it stores.
  const float *route_weights = nullptr;
  WeightGuess guess{};
  TileQueue queue;
  const int *sorted_routes = nullptr; // those outside [0, routes) are skipped
  int routes = 0;
  GemmPlan plan;
};

void load_gemm_kernels(Kernels &kernels);
void launch_gemm(const GemmParams &params, DType weights, const Stream &stream);

} // namespace moekern::cuda::sm90
