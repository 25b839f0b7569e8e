#include "kernels/cuda/experts/passes.h"

#include "kernels/cuda/formats/blocks.h"
#include "kernels/formats/packing.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

Activations view(const ScaledRows &rows) {
  const Rows &values = rows.values;
  Activations activations;
  activations.first_byte = rows.first_channel * size_of(values.dtype);
  activations.data = static_cast<char *>(values.data) - activations.first_byte;
  activations.scales = rows.static_scale != nullptr ? const_cast<float *>(rows.static_scale)
                                                    : static_cast<float *>(rows.scales.data);
  activations.row_bytes = activations.first_byte + values.cols * size_of(values.dtype);
  activations.stride = static_cast<int>(values.stride * size_of(values.dtype));
  activations.quantization = rows.quantization;
  return activations;
}

Pass make_pass(const Matrix &matrix, const Matrix &gate, Mainloop mainloop) {
  const auto adjusts = [](const Matrix &given) {
    return given.bias.present() || given.factors.present();
  };
  const int channels = matrix.first_row + matrix.rows;
  return {.first_row = matrix.first_row,
          .first_col = matrix.first_col,
          .channels = channels,
          .columns = ceil_div(channels, tile_channels(gate.present())),
          .steps = ceil_div((matrix.first_col + matrix.cols) * operand_bytes(mainloop), kStepBytes),
          .format = matrix.format,
          .gated = gate.present(),
          .adjusts = adjusts(matrix) || adjusts(gate),
          .mainloop = mainloop};
}

Weights describe(const Matrix *matrix) {
  Weights weights{static_cast<const char *>(matrix->data),
                  matrix->expert_stride * size_of(matrix->dtype),
                  static_cast<int>(matrix->row_stride * size_of(matrix->dtype)),
                  {matrix->scale_col_stride},
                  matrix->scales,
                  matrix->factors,
                  matrix->bias};
  if (matrix->format.layout == layouts::kLossless) {
    weights.overflow_entries = matrix->overflow_entries;
  } else if (matrix->group > 0) {
    weights.groups = {static_cast<uint16_t>(ceil_div(matrix->group, 32)),
                      matrix->format.zero_points};
    weights.scales.dtype = matrix->scales.dtype == DType::u8 ? DType::e8m0 : matrix->scales.dtype;
  }
  return weights;
}

} // namespace

std::array<const Matrix *, kBankMatrices> matrices_of(const Bank &bank) {
  return {bank.gate.present() ? &bank.gate : &bank.up, &bank.up, &bank.down};
}

BankWeights weights_of(const Bank &bank) {
  BankWeights weights;
  std::ranges::transform(matrices_of(bank), weights.begin(), describe);
  return weights;
}

GemmBank make_passes(const Bank &bank) {
  const auto [gate_up, down] = bank.mainloops();
  return {.passes = {make_pass(bank.up, bank.gate, gate_up), make_pass(bank.down, {}, down)},
          .activator = Activator(bank.activation),
          .weights = weights_of(bank)};
}

Activations by_route(const ScaledRows &rows, int routes_per_row) {
  Activations activations = view(rows);
  if (rows.static_scale == nullptr) {
    activations.scale_row_stride = rows.scales.stride;
    activations.scale_block_stride = rows.scales.cols > 1 ? 1 : 0;
  }
  activations.row_of_route = Divider(routes_per_row);
  return activations;
}

Activations by_position(const ScaledRows &rows) {
  Activations activations = view(rows);
  if (rows.static_scale == nullptr) {
    activations.scale_row_stride = 1;
    activations.scale_block_stride = static_cast<int>(rows.scales.stride);
  }
  return activations;
}

int64_t prefetchable_bytes(const Matrix &matrix) {
  if (!is_blocks(matrix.format.layout)) {
    return packing::unbroken_bytes(matrix);
  }
  const int row_bytes = row_bytes_of(blocks_of(matrix.format.layout), matrix.cols);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(matrix.data) | matrix.expert_stride) % kBlockPieceBytes == 0;
  return aligned && matrix.row_stride == row_bytes ? int64_t{matrix.rows} * row_bytes : 0;
}

WeightGuess guess_weights(const Matrix &matrix, int most_bytes) {
  const int most_runs = most_bytes / WeightGuess::kRunBytes;
  const int64_t size = size_of(matrix.dtype);
  const int64_t bytes = prefetchable_bytes(matrix);
  // Spread over all experts, so that the share that is of use does not depend on luck.
  const auto runs_per_expert = static_cast<int>(
      std::min<int64_t>(bytes / WeightGuess::kRunBytes, most_runs / matrix.experts));
  return {static_cast<const char *>(matrix.data), matrix.expert_stride * size, runs_per_expert,
          runs_per_expert * matrix.experts};
}

bool is_simple(const Weights &weights) {
  return !weights.bias.present() && !weights.factors.present() &&
         (!weights.scales.present() || weights.scales.dtype == DType::f32);
}

bool has_recipe(const GemmJob &job, const GemmBank &first) {
  const Pass &gate_up = first.passes[kGateUp];
  const bool is_swiglu = gate_up.gated && first.activator.is_plain() &&
                         gate_up.output.static_scale() == nullptr &&
                         gate_up.output.quantization != Quantization::power_of_two;
  const auto is_special = [](const Pass &pass) {
    return pass.adjusts || pass.weighs_outputs() || pass.first_row > 0 || pass.first_col > 0;
  };
  return job.f16 || job.queue.has_banks() || (gate_up.columns > 0 && !is_swiglu) ||
         std::ranges::any_of(first.passes, is_special) ||
         !std::ranges::all_of(first.weights, is_simple) ||
         (job.combines && job.combine_weights == nullptr);
}

} // namespace moekern::cuda
