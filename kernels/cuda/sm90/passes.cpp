#include "kernels/cuda/sm90/passes.h"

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

WeightBox make_box(const Device &device, const Matrix &matrix) {
  return {device.map(bytes_of(matrix), kBoxRows), matrix.scales, matrix.scale_expert_stride,
          matrix.scale_row_stride};
}

} // namespace

ByteTensor bytes_of(const Matrix &matrix) {
  const int size = size_of(matrix.dtype);
  return {matrix.data,    matrix.cols * size,       matrix.rows,
          matrix.experts, matrix.row_stride * size, matrix.expert_stride * size};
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
  activations.row_of_route = TokenOfRoute(routes_per_row);
  return activations;
}

Activations by_position(const Rows &rows, const Rows &scales) {
  Activations activations = view(rows, scales);
  activations.scale_row_stride = 1;
  activations.scale_block_stride = narrow_stride(scales, 1);
  return activations;
}

} // namespace moekern::cuda::sm90
