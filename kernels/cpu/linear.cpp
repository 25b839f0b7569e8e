// The dense GEMM, as tasks of the expert GEMM's kernel: one expert, and a route for each row.
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace moekern::cpu {
namespace {

// The call brings no scratch memory, so tasks are small enough for the stack: 54 KiB.
constexpr int kRows = 15;
constexpr float kOne = 1.0F;

GemmCall as_gemm(const LinearCall &call) {
  const auto scale_of = [](const Rows &rows, const float *scale) {
    return rows.dtype == DType::e4m3 && scale == nullptr ? &kOne : scale;
  };
  GemmCall gemm;
  gemm.matrix = call.matrix;
  gemm.up = call.up;
  gemm.activation = call.activation;
  gemm.input = call.input;
  gemm.input_scale = scale_of(call.input, call.input_scale);
  gemm.output = call.output;
  gemm.output_scale = scale_of(call.output, call.output_scale);
  return gemm;
}

void multiply_on_stack(const Machine &machine, const GemmCall &call, const Task &task) {
  alignas(Scratch::kAlignment) std::array<float, size_t{kRows} * kPanelDepth> inputs;
  alignas(Scratch::kAlignment) std::array<float, size_t{kPanelRows} * kPanelDepth> panel;
  alignas(Scratch::kAlignment) std::array<float, size_t{kRows} * kSumStride> sums;
  machine.kernels.multiply(call, task,
                           {inputs.data(), panel.data(), sums.data(), kRows * kPanelDepth});
}

} // namespace

void linear(const Machine &machine, const LinearCall &call) {
  const GemmCall gemm = as_gemm(call);
  const int tokens = call.input.rows;
  const int outputs = call.matrix.rows;
  const int row_groups = ceil_div(tokens, kRows);
  // A router with a few tokens would be a task or two, and leave threads idle.
  const bool few_tasks = row_groups * ceil_div(outputs, kTaskColumns) < machine.pool.threads();
  const int columns = few_tasks ? kTaskColumns / 4 : kTaskColumns;
  const int64_t cost =
      int64_t{std::min(tokens, kRows)} * std::min(outputs, columns) * call.matrix.cols;

  // Neighbouring tasks share their weights, which then come from the cache.
  machine.pool.for_each_row(row_groups * ceil_div(outputs, columns), cost, [&](int index) {
    const int first_row = index % row_groups * kRows;
    const int first_column = index / row_groups * columns;
    std::array<int32_t, kRows> routes;
    std::iota(routes.begin(), routes.end(), first_row);
    multiply_on_stack(machine, gemm,
                      {.routes = routes.data(),
                       .rows = std::min(kRows, tokens - first_row),
                       .first_column = first_column,
                       .columns = std::min(columns, outputs - first_column),
                       .scaling = call.scaling.positions.present() ? &call.scaling : nullptr});
  });
}

} // namespace moekern::cpu
