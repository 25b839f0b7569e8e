// Turns matrices and views into what only the Hopper kernels take.
#pragma once

#include "kernels/cuda/experts/passes.h"
#include "kernels/cuda/experts/sm90/gemm/gemm.h"
#include "kernels/cuda/runtime/device.h"

namespace moekern::cuda::sm90 {

// For the grouped GEMM. A matrix that is absent gets no map. A packed one's
// rows are its panels.
BankMaps make_gemm_tensor_maps(const Device &device, const Bank &bank);

// For the dequantising decode kernel, and for e4m3 alone.
BankMaps make_dequant_tensor_maps(const Device &device, const Bank &bank);

// For the fused decode kernel, which loads 8 rows by 4 steps at once. Rows must be whole steps.
BankMaps make_fused_tensor_maps(const Device &device, const Bank &bank);

// For stores of two 128-byte lines of up to kPieceRows rows. TMA clips only at a tensor's edge, so
// the rows appear on two axes, of which the first ends after one box: a store at (kPieceRows - n,
// r + n) writes just the n rows from r. The rows must fill whole lines.
CUtensorMap make_output_tensor_map(const Device &device, const Rows &rows);

} // namespace moekern::cuda::sm90
