// The host's view of the Hopper grouped GEMM.
#pragma once

#include "kernels/cuda/experts/job.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/formats/packing.h"

#include <cuda.h>

namespace moekern::cuda::sm90 {

constexpr int kPieceRows = 64; // routes in one store

// What 16 rows of dequantised or expanded weights take in shared memory for one step of the GEMM.
// Packed ones that are dequantised have room for a record even where there is none.
constexpr int panel_step_bytes(const Format &format) {
  if (is_expanded(format.layout)) {
    return packing::four_bit_offset(format, kStepBytes / packing::kStepCols);
  }
  return is_packed(format.layout) ? packing::record_bytes(format) + packing::value_bytes(format)
                                  : packing::kPanelRows * packing::kStepCols;
}

// Of a box that is so many bytes wide. It takes no division, since a loader asks for every tile.
constexpr int box_elements(int bytes) { return bytes >> (box_element_bytes(bytes) == 4 ? 2 : 3); }

struct BankMaps {
  CUtensorMap of[kBankMatrices];
};

template <int kBanks> struct BasicGemmParams : GemmJob {
  GemmBank banks[kBanks];
  CUtensorMap down_output; // used if its rows are in sorted order
  BankMaps maps[kBanks];
};

// One bank of SwiGLU experts in bf16 or block e4m3, with nothing else that a recipe may add.
using SimpleGemmParams = BasicGemmParams<1>;
using GemmParams = BasicGemmParams<kMostBanks>;

void load_gemm_kernels(Kernels &kernels);
// Of the passes that have columns, all have that mainloop.
void launch_gemm(Mainloop mainloop, const GemmParams &params, const Stream &stream);

} // namespace moekern::cuda::sm90
