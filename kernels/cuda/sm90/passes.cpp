#include "kernels/cuda/sm90/passes.h"

#include "kernels/cuda/sm90/decode_plan.h"
#include "kernels/failure.h"

#include <limits>

namespace moekern::cuda::sm90 {
namespace {

// The kernel spends one multiplication on a row's address.
int narrow_stride(const Rows &rows, int unit) {
  const int64_t stride = rows.stride * unit;
  if (stride > std::numeric_limits<int>::max()) {
    throw Failure(MOEKERN_STATUS_UNSUPPORTED,
                  "an input or output has a row stride of " + std::to_string(rows.stride) +
                      " elements, but on CUDA its rows must be less than 2 GiB apart");
  }
  return static_cast<int>(stride);
}

Activations view(const Rows &rows, const Rows &scales) {
  Activations activations;
  activations.data = static_cast<char *>(rows.data);
  activations.scales = static_cast<float *>(scales.data);
  activations.row_bytes = rows.cols * size_of(rows.dtype);
  activations.stride = narrow_stride(rows, size_of(rows.dtype));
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
  activations.scale_row_stride = narrow_stride(scales, 1);
  activations.scale_block_stride = 1;
  activations.row_of_route = Divider(routes_per_row);
  return activations;
}

Activations by_position(const Rows &rows, const Rows &scales) {
  Activations activations = view(rows, scales);
  activations.scale_row_stride = 1;
  activations.scale_block_stride = narrow_stride(scales, 1);
  return activations;
}

} // namespace moekern::cuda::sm90
