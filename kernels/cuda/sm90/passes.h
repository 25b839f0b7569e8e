// Turns matrices and views into what only the Hopper kernels take.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/sm90/gemm.h"

namespace moekern::cuda::sm90 {

// For the grouped GEMM. A matrix that is absent gets no map. A packed one's
// rows are its strips.
BankMaps make_boxes(const Device &device, const Bank &bank);

// For the strip kernel, and for e4m3 alone.
BankMaps make_chunks(const Device &device, const Bank &bank);

// For the decode kernel, which loads 8 rows by 4 steps at once. Rows must be whole steps.
BankMaps make_slats(const Device &device, const Bank &bank);

WeightGuess guess_weights(const Matrix &matrix);

// For stores of two 128-byte lines of up to kPieceRows rows. TMA clips only at a tensor's edge, so
// the rows appear on two axes, of which the first ends after one box: a store at (kPieceRows - n,
// r + n) writes just the n rows from r. The rows must fill whole lines.
CUtensorMap make_clipping_map(const Device &device, const Rows &rows);

} // namespace moekern::cuda::sm90
