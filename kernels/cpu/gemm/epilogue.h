// Turns the sums of a task into its outputs. Static, like the functions of rowwise.h.
#pragma once

#include "kernels/cpu/gemm/activation.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/rowwise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

namespace moekern::cpu {

using TaskRow = std::array<float, kTaskColumns>;

// The weights' scale for the task's columns, in one block along K.
static inline float scale_of(const Matrix &matrix, const Task &task, int64_t block) {
  const Table &scales = matrix.scales;
  const int row = (matrix.first_row + task.first_column) / kScaleBlock;
  return scales.present()
             ? value_at(scales, scales.index(task.expert, row) + block * matrix.scale_col_stride)
             : 1.0F;
}

// Scales that do not change along K multiply the finished sum, rather than each of its segments.
static inline bool scales_whole_sums(const GemmCall &call, const Matrix &matrix) {
  return call.input_scale != nullptr && matrix.scale_col_stride == 0;
}

// Sets each sum to operation(it, its column's value in the table), if there is a table.
template <class Operation>
static void apply_table(const Table &table, const Task &task, float *sums, Operation operation) {
  if (!table.present()) {
    return;
  }
  TaskRow values{};
  for (int column = 0; column < task.columns; ++column) {
    values[column] = value_at(table, table.index(task.expert, task.first_column + column));
  }
  for (int row = 0; row < task.rows; ++row, sums += kSumStride) {
    std::transform(sums, sums + task.columns, values.begin(), sums, operation);
  }
}

static inline void scale_all(float *values, int count, float factor) {
  for (int i = 0; i < count; ++i) {
    values[i] *= factor;
  }
}

static inline void weigh_routes(const GemmCall &call, const Task &task, float *sums) {
  const Rows &weights = call.route_weights;
  for (ptrdiff_t row = 0; weights.present() && row < task.rows; ++row) {
    const int route = task.routes[row];
    scale_all(sums + row * kSumStride, task.columns,
              weights.row<const float>(route / weights.cols)[route % weights.cols]);
  }
}

// The steps between one matrix's products and the activation.
static inline void scale_and_bias(const GemmCall &call, const Matrix &matrix, const Task &task,
                                  float *sums) {
  if (scales_whole_sums(call, matrix)) {
    const float scale = *call.input_scale * scale_of(matrix, task, 0);
    for (ptrdiff_t row = 0; row < task.rows; ++row) {
      scale_all(sums + row * kSumStride, task.columns, scale);
    }
  }
  apply_table(matrix.factors, task, sums, std::multiplies<>());
  if (!call.weighs_after_bias) {
    weigh_routes(call, task, sums);
  }
  apply_table(matrix.bias, task, sums, std::plus<>());
  if (call.weighs_after_bias) {
    weigh_routes(call, task, sums);
  }
}

static inline void store_row(const GemmCall &call, const Task &task, int route,
                             const float *values) {
  const int first = task.first_column;
  if (call.output.dtype != DType::e4m3) {
    visit_float(call.output.dtype, [&]<class T>(T) {
      narrow_all(values, task.columns, call.output.row<T>(route) + first);
    });
  } else if (call.output_scale != nullptr) {
    quantize_with(usable_scale(*call.output_scale), values, task.columns,
                  call.output.row<E4m3>(route) + first);
  } else {
    call.output_scales.row<float>(route)[(call.matrix.first_row + first) / kScaleBlock] =
        quantize_group(call.quantization, values, task.columns,
                       call.output.row<E4m3>(route) + first);
  }
}

[[gnu::flatten]] static inline void finish_task(const GemmCall &call, const Task &task,
                                                float *sums) {
  scale_and_bias(call, call.matrix, task, sums);
  if (call.up.present()) {
    scale_and_bias(call, call.up, task, sums + kTaskColumns);
  }
  for (ptrdiff_t row = 0; row < task.rows; ++row) {
    float *values = sums + row * kSumStride;
    activate(call.activation, values, call.up.present() ? values + kTaskColumns : nullptr,
             task.columns);
    if (const PositionScaling *scaling = task.scaling) {
      scale_all(values, std::min(task.columns, scaling->columns - task.first_column),
                1.0F + scaling->scale * std::log(periods_begun(*scaling, task.routes[row])));
    }
    store_row(call, task, task.routes[row], values);
  }
}

} // namespace moekern::cpu
