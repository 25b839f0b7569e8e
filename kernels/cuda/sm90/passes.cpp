#include "kernels/cuda/sm90/passes.h"

#include "kernels/cuda/sm90/decode_plan.h"

#include <algorithm>

namespace moekern::cuda::sm90 {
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

std::array<const Matrix *, kBankMatrices> matrices_of(const Bank &bank) {
  return {bank.gate.present() ? &bank.gate : &bank.up, &bank.up, &bank.down};
}

template <class Map> BankMaps map_each(const Bank &bank, Map map) {
  BankMaps maps{};
  std::ranges::transform(matrices_of(bank), maps.of, [&](const Matrix *matrix) {
    return matrix->present() ? map(*matrix, int64_t{size_of(matrix->dtype)}) : CUtensorMap{};
  });
  return maps;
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

BankMaps make_boxes(const Device &device, const Bank &bank) {
  return map_each(bank, [&](const Matrix &matrix, int64_t size) {
    return device.map(matrix.data, {{matrix.cols * size, 1, kStepBytes},
                                    {matrix.rows, matrix.row_stride * size, kBoxRows},
                                    {matrix.experts, matrix.expert_stride * size, 1}});
  });
}

BankMaps make_strips(const Device &device, const Bank &bank) {
  return map_each(bank, [&](const Matrix &matrix, int64_t size) {
    const int64_t steps = ceil_div<int64_t>(matrix.cols * size, kStepBytes);
    return device.map(matrix.data, {{kStepBytes, 1, kStepBytes},
                                    {matrix.rows, matrix.row_stride * size, kStripRows},
                                    {steps, kStepBytes, kStageSteps},
                                    {matrix.experts, matrix.expert_stride * size, 1}});
  });
}

WeightGuess guess_weights(const Matrix &matrix) {
  if (matrix.row_stride != matrix.cols) {
    return {};
  }
  constexpr int kMostRuns = (10 << 20) / WeightGuess::kRunBytes; // what the idle time can fetch
  const int64_t size = size_of(matrix.dtype);
  // Spread over all experts, so that the share that is of use does not depend on luck.
  const auto runs_per_expert = static_cast<int>(std::min<int64_t>(
      matrix.rows * (matrix.cols * size) / WeightGuess::kRunBytes, kMostRuns / matrix.experts));
  return {static_cast<const char *>(matrix.data), matrix.expert_stride * size, runs_per_expert,
          runs_per_expert * matrix.experts};
}

CUtensorMap make_clipping_map(const Device &device, const Rows &rows) {
  constexpr int kLine = 128;
  const int64_t stride = rows.stride * size_of(rows.dtype);
  return device.map(static_cast<char *>(rows.data) - kPieceRows * stride,
                    {{kLine, 1, kLine},
                     {kPieceRows, stride, kPieceRows},
                     {rows.rows + 1, stride, 1},
                     {stride / kLine, kLine, 2}});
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

} // namespace moekern::cuda::sm90
