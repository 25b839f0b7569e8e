#include "kernels/cuda/passes.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

Activations view(const Rows &rows, const Rows &scales, const float *scale) {
  Activations activations;
  activations.data = static_cast<char *>(rows.data);
  activations.scales =
      scale != nullptr ? const_cast<float *>(scale) : static_cast<float *>(scales.data);
  activations.row_bytes = rows.cols * size_of(rows.dtype);
  activations.stride = static_cast<int>(rows.stride * size_of(rows.dtype));
  return activations;
}

Pass make_pass(const Matrix &matrix, const Matrix &gate, bool weighs) {
  return {.channels = matrix.rows,
          .columns = ceil_div(matrix.rows, tile_channels(gate.present())),
          .steps = ceil_div(matrix.cols * size_of(matrix.dtype), kStepBytes),
          .gated = gate.present(),
          .weighs = weighs,
          .adjusts = weighs || matrix.bias.present() || gate.bias.present()};
}

} // namespace

std::array<const Matrix *, kBankMatrices> matrices_of(const Bank &bank) {
  return {bank.gate.present() ? &bank.gate : &bank.up, &bank.up, &bank.down};
}

BankTerms terms_of(const Bank &bank) {
  BankTerms terms;
  std::ranges::transform(matrices_of(bank), terms.begin(), [](const Matrix *matrix) {
    return WeightTerms{matrix->scales, matrix->scale_expert_stride, matrix->scale_row_stride,
                       matrix->scale_col_stride, matrix->bias};
  });
  return terms;
}

GemmBank make_passes(const Bank &bank, bool weighs) {
  return {.passes = {make_pass(bank.up, bank.gate, weighs),
                     make_pass(bank.down, {}, weighs && !bank.up.present())},
          .activator = Activator(bank.activation),
          .terms = terms_of(bank)};
}

Activations by_route(const Rows &rows, const Rows &scales, const float *scale, int routes_per_row) {
  Activations activations = view(rows, scales, scale);
  if (scale == nullptr) {
    activations.scale_row_stride = scales.stride;
    activations.scale_block_stride = 1;
  }
  activations.row_of_route = Divider(routes_per_row);
  return activations;
}

Activations by_position(const Rows &rows, const Rows &scales, const float *scale) {
  Activations activations = view(rows, scales, scale);
  if (scale == nullptr) {
    activations.scale_row_stride = 1;
    activations.scale_block_stride = static_cast<int>(scales.stride);
  }
  return activations;
}

} // namespace moekern::cuda
