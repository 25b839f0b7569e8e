// The dense GEMM, as tasks of the expert GEMM's kernel: one expert, and a route for each row.
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace moekern::cpu {
namespace {

constexpr int kRows = LinearMemory::kRows;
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

} // namespace

void linear(const Machine &machine, const LinearCall &call, LinearMemory &own) {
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
  const int tasks = row_groups * ceil_div(outputs, columns);
  machine.pool.for_each_row(tasks, cost, own, [&](int index, LinearMemory &memory) {
    const int first_row = index % row_groups * kRows;
    const int first_column = index / row_groups * columns;
    std::array<int32_t, kRows> routes;
    std::iota(routes.begin(), routes.end(), first_row);
    machine.kernels.run(gemm,
                        {.routes = routes.data(),
                         .rows = std::min(kRows, tokens - first_row),
                         .first_column = first_column,
                         .columns = std::min(columns, outputs - first_column),
                         .scaling = call.scaling.positions.present() ? &call.scaling : nullptr},
                        {memory.inputs.data(), memory.micropanel.data(),
                         memory.own_micropanel.data(), memory.sums.data(),
                         kRows * kMicropanelDepth});
  });
}

} // namespace moekern::cpu
