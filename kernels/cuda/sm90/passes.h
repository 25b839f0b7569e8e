// Turns matrices and views into the GEMM kernel's parameters.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/cuda/sm90/gemm.h"

namespace moekern::cuda::sm90 {

// The matrix for the decode kernel, which loads 8 rows by 4 steps at once. Rows must be whole
// steps.
WeightBox make_strips(const Device &device, const Matrix &matrix);

WeightGuess guess_weights(const Matrix &matrix);

// For stores of two 128-byte lines of up to kPieceRows rows. TMA clips only at a tensor's edge, so
// the rows appear on two axes, of which the first ends after one box: a store at (kPieceRows - n,
// r + n) writes just the n rows from r. The rows must fill whole lines.
CUtensorMap make_clipping_map(const Device &device, const Rows &rows);

// A pass with no activations yet. It is gated if `up` is present.
Pass make_pass(const Device &device, const Matrix &matrix, const Matrix &up);

// Rows and scales that belong to tokens, each serving `routes_per_row` routes.
Activations by_route(const Rows &rows, const Rows &scales, int routes_per_row);

// Rows in the order of the sorted routes. `scales` has a row per scale block.
Activations by_position(const Rows &rows, const Rows &scales);

} // namespace moekern::cuda::sm90
