// Turns matrices and views into the GEMM kernels' parameters.
#pragma once

#include "kernels/cuda/experts/job.h"

namespace moekern::cuda {

std::array<const Matrix *, kBankMatrices> matrices_of(const Bank &bank);

BankWeights weights_of(const Bank &bank);

// A pass for `up`, and one for `down`, where they are present. They have no activations yet.
GemmBank make_passes(const Bank &bank);

struct ScaledRows {
  Rows values;
  Rows scales{};
  const float *static_scale = nullptr;              // takes the place of `scales`
  int first_channel = 0;                            // within the first scale block
  Quantization quantization = Quantization::groups; // if the scales are written
};

// Rows that belong to tokens, each serving `routes_per_row` routes.
Activations by_route(const ScaledRows &rows, int routes_per_row);

// Rows in the order of the sorted routes. `scales` has a row per scale block.
Activations by_position(const ScaledRows &rows);

// Of one expert, if they are aligned and have no gaps; else 0.
int64_t prefetchable_bytes(const Matrix &matrix);

WeightGuess guess_weights(const Matrix &matrix, int most_bytes);

// Hopper's builds without recipes take only such weights, and only jobs that have none.
bool is_simple(const Weights &weights);
bool has_recipe(const GemmJob &job, const GemmBank &first);

} // namespace moekern::cuda
