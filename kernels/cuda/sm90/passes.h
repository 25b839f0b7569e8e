// Turns matrices and views into the GEMM kernel's parameters.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/cuda/sm90/gemm.h"

namespace moekern::cuda::sm90 {

ByteTensor bytes_of(const Matrix &matrix);

// A pass with no activations yet. It is gated if `up` is present.
Pass make_pass(const Device &device, const Matrix &matrix, const Matrix &up);

// Rows and scales that belong to tokens, each serving `routes_per_row` routes.
Activations by_route(const Rows &rows, const Rows &scales, int routes_per_row);

// Rows in the order of the sorted routes. `scales` has a row per scale block.
Activations by_position(const Rows &rows, const Rows &scales);

} // namespace moekern::cuda::sm90
