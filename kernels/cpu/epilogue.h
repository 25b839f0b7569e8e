// Turns the sums of a task into its outputs. Static, like the functions of rowwise.h.
#pragma once

#include "kernels/cpu/activation.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/rowwise.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace moekern::cpu {

using TaskRow = std::array<float, kTaskColumns>;

// The weights' scales for the task's columns, along K.
static inline const float *scales_of(const Matrix &matrix, const Task &task) {
  return matrix.scales + task.expert * matrix.scale_expert_stride +
         task.first_column / kScaleBlock * matrix.scale_row_stride;
}

// Scales that do not change along K multiply the finished sum, rather than each of its segments.
static inline bool scales_whole_sums(const GemmCall &call, const Matrix &matrix) {
  return call.input_scale != nullptr && matrix.scale_col_stride == 0;
}

// In the order of the sums.
static inline TaskRow biases_of(const Bias &bias, const Task &task) {
  TaskRow values{};
  for (int column = 0; column < task.columns; ++column) {
    const int64_t at =
        task.expert * bias.expert_stride + (task.first_column + column) * bias.row_stride;
    values[column % task.panels() * kPanelRows + column / task.panels()] =
        bias.dtype == DType::f32 ? static_cast<const float *>(bias.data)[at]
                                 : widen(static_cast<const Bf16 *>(bias.data)[at]);
  }
  return values;
}

static inline void scale_all(float *values, int count, float factor) {
  for (int i = 0; i < count; ++i) {
    values[i] *= factor;
  }
}

// The steps between one matrix's products and the activation.
static inline void scale_and_bias(const GemmCall &call, const Matrix &matrix, const Task &task,
                                  float *sums) {
  const int count = task.panels() * kPanelRows;
  for (ptrdiff_t row = 0; row < task.rows; ++row) {
    if (scales_whole_sums(call, matrix)) {
      scale_all(sums + row * kSumStride, count, *call.input_scale * *scales_of(matrix, task));
    }
    if (call.route_weights.present()) {
      const int route = task.routes[row];
      const float *weights = call.route_weights.row<const float>(route / call.routes_per_row);
      scale_all(sums + row * kSumStride, count, weights[route % call.routes_per_row]);
    }
  }
  if (matrix.bias.present()) {
    const TaskRow biases = biases_of(matrix.bias, task);
    for (ptrdiff_t row = 0; row < task.rows; ++row) {
      for (int i = 0; i < count; ++i) {
        sums[row * kSumStride + i] += biases[i];
      }
    }
  }
}

static inline void store_row(const GemmCall &call, const Task &task, int route,
                             const float *values) {
  const int first = task.first_column;
  if (call.output.dtype == DType::f32) {
    narrow_all(values, task.columns, call.output.row<float>(route) + first);
  } else if (call.output.dtype == DType::bf16) {
    narrow_all(values, task.columns, call.output.row<Bf16>(route) + first);
  } else if (call.output_scale != nullptr) {
    quantize_with(*call.output_scale, values, task.columns, call.output.row<E4m3>(route) + first);
  } else {
    call.output_scales.row<float>(route)[first / kScaleBlock] =
        quantize_group(values, task.columns, call.output.row<E4m3>(route) + first);
  }
}

static inline void finish_task(const GemmCall &call, const Task &task, float *sums) {
  scale_and_bias(call, call.matrix, task, sums);
  if (call.up.present()) {
    scale_and_bias(call, call.up, task, sums + kTaskColumns);
  }
  const int panels = task.panels();
  for (ptrdiff_t row = 0; row < task.rows; ++row) {
    float *by_panel = sums + row * kSumStride;
    activate(call.activation, by_panel, call.up.present() ? by_panel + kTaskColumns : nullptr,
             panels * kPanelRows);
    TaskRow by_column;
    for (int index = 0; index < panels; ++index) {
      for (int n = 0; n < kPanelRows; ++n) {
        by_column[n * panels + index] = by_panel[index * kPanelRows + n];
      }
    }
    if (const PositionScaling *scaling = task.scaling) {
      scale_all(by_column.data(), std::min(task.columns, scaling->columns - task.first_column),
                1.0F + scaling->scale * std::log(periods_begun(*scaling, task.routes[row])));
    }
    store_row(call, task, task.routes[row], by_column.data());
  }
}

} // namespace moekern::cpu
