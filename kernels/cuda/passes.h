// Turns matrices and views into the GEMM kernels' parameters.
#pragma once

#include "kernels/cuda/gemm.h"

namespace moekern::cuda {

std::array<const Matrix *, kBankMatrices> matrices_of(const Bank &bank);

BankTerms terms_of(const Bank &bank);

// A pass for `up`, and one for `down`, where they are present. They have no activations yet. With
// `weighs`, the first of them applies the route weights.
GemmBank make_passes(const Bank &bank, bool weighs);

// Rows and scales that belong to tokens, each serving `routes_per_row` routes. Here and below, a
// static `scale` takes the place of `scales`.
Activations by_route(const Rows &rows, const Rows &scales, const float *scale, int routes_per_row);

// Rows in the order of the sorted routes. `scales` has a row per scale block.
Activations by_position(const Rows &rows, const Rows &scales, const float *scale);

} // namespace moekern::cuda
