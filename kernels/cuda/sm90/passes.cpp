#include "kernels/cuda/sm90/passes.h"

#include "kernels/cuda/sm90/decode_plan.h"

#include <algorithm>

namespace moekern::cuda::sm90 {
namespace {

Activations view(const Rows &rows, const Rows &scales) {
  Activations activations;
  activations.data = static_cast<char *>(rows.data);
  activations.scales = static_cast<float *>(scales.data);
  activations.row_bytes = rows.cols * size_of(rows.dtype);
  activations.stride = static_cast<int>(rows.stride * size_of(rows.dtype));
  return activations;
}

WeightBox with_scales(const CUtensorMap &map, const Matrix &matrix) {
  return {map, matrix.scales, matrix.scale_expert_stride, matrix.scale_row_stride};
}

WeightBox make_box(const Device &device, const Matrix &matrix) {
  const int64_t size = size_of(matrix.dtype);
  return with_scales(device.map(matrix.data, {{matrix.cols * size, 1, kStepBytes},
                                              {matrix.rows, matrix.row_stride * size, kBoxRows},
                                              {matrix.experts, matrix.expert_stride * size, 1}}),
                     matrix);
}

} // namespace

WeightBox make_strips(const Device &device, const Matrix &matrix) {
  const int64_t size = size_of(matrix.dtype);
  const int64_t steps = ceil_div<int64_t>(matrix.cols * size, kStepBytes);
  return with_scales(device.map(matrix.data, {{kStepBytes, 1, kStepBytes},
                                              {matrix.rows, matrix.row_stride * size, kStripRows},
                                              {steps, kStepBytes, kStageSteps},
                                              {matrix.experts, matrix.expert_stride * size, 1}}),
                     matrix);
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

Pass make_pass(const Device &device, const Matrix &matrix, const Matrix &up) {
  Pass pass{};
  pass.boxes[0] = make_box(device, matrix);
  pass.boxes[1] = up.present() ? make_box(device, up) : pass.boxes[0];
  pass.channels = matrix.rows;
  pass.columns = ceil_div(matrix.rows, tile_channels(up.present()));
  pass.steps = ceil_div(matrix.cols * size_of(matrix.dtype), kStepBytes);
  return pass;
}

Activations by_route(const Rows &rows, const Rows &scales, int routes_per_row) {
  Activations activations = view(rows, scales);
  activations.scale_row_stride = scales.stride;
  activations.scale_block_stride = 1;
  activations.row_of_route = Divider(routes_per_row);
  return activations;
}

Activations by_position(const Rows &rows, const Rows &scales) {
  Activations activations = view(rows, scales);
  activations.scale_row_stride = 1;
  activations.scale_block_stride = static_cast<int>(scales.stride);
  return activations;
}

} // namespace moekern::cuda::sm90
