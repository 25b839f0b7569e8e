#include "linear_call.h"

#include "model.h"

namespace test {
namespace {

moekern_matrix place(Frame &frame, const DenseMatrix &source, Padding padding) {
  auto matrix = sized<moekern_matrix>();
  matrix.values = frame.in(source.values, padding);
  matrix.bias = flat(frame.in(source.bias));
  if (source.scale.present()) {
    matrix.scales = frame.in(source.scale);
    matrix.block_rows = matrix.block_cols = MOEKERN_MAX_WIDTH;
    matrix.encoding = MOEKERN_ENCODING_SCALED;
  }
  return matrix;
}

// The rows of both in turn, with each taken as `rows` rows.
Table alternate(Table first, const Table &second, size_t rows) {
  if (!first.present()) {
    return {};
  }
  first.cols = first.rows * first.cols / rows;
  first.rows = 2 * rows;
  first.bytes.insert(first.bytes.end(), second.bytes.begin(), second.bytes.end());
  Indices order;
  for (size_t row = 0; row < rows; ++row) {
    order.insert(order.end(), {row, rows + row});
  }
  return first.select(order);
}

// Rows `first`, `first` + 2 and so on of a dense table, as one expert's.
moekern_tensor every_other_row(const moekern_tensor &table, size_t first) {
  if (table.dtype == MOEKERN_DTYPE_NONE) {
    return {};
  }
  const size_t rows = table.shape[0];
  const size_t cols = table.shape[1];
  return {static_cast<uint8_t *>(table.data) + first * cols * size_of(table.dtype),
          table.dtype,
          3,
          {1, rows / 2, cols},
          {rows * cols, 2 * cols, 1}};
}

} // namespace

PlacedDense::PlacedDense(const Device &device, const Dense &dense, const Arrangement &arrangement)
    : device_(device), dense_(dense), arrangement_(arrangement), frame_(device, true),
      activation_(describe(dense.style.activation.value_or(Activation{}))),
      input_scale_(flat(frame_.in(dense.input_scale))),
      output_scale_(flat(frame_.in(dense.output_scale))) {
  matrix = place(frame_, dense.matrix, arrangement.matrix);
  up = place(frame_, dense.up, arrangement.up);
  matrix.contents = up.contents = arrangement.contents;
  if (arrangement.interleaved && dense.style.gated) {
    interleave();
  }
}

void PlacedDense::interleave() {
  const size_t outputs = dense_.matrix.values.rows;
  fused_.values = alternate(dense_.matrix.values, dense_.up.values, outputs);
  fused_.bias = alternate(dense_.matrix.bias, dense_.up.bias, outputs);
  const moekern_tensor values = frame_.in(fused_.values, Padding::none);
  const moekern_tensor bias = frame_.in(fused_.bias, Padding::none);
  for (const size_t half : {0, 1}) {
    moekern_matrix &view = half == 0 ? matrix : up;
    view.values = every_other_row(values, half);
    view.bias = every_other_row(bias, half);
    if (view.encoding == MOEKERN_ENCODING_SCALED) {
      view.scales = {view.scales.data, view.scales.dtype, 3, {1, 1, 1}, {}};
    }
  }
}

moekern_linear_args PlacedDense::args() const {
  auto args = sized<moekern_linear_args>();
  args.matrix = &matrix;
  args.up = dense_.style.gated ? &up : nullptr;
  args.activation = dense_.style.activation ? &activation_ : nullptr;
  args.input_scale = input_scale_;
  args.output_scale = output_scale_;
  return args;
}

Table PlacedDense::run(const DenseBatch &batch) const { return run(batch, device_); }

Table PlacedDense::run(const DenseBatch &batch, const Device &twin) const {
  const PositionScaling &scaling = dense_.style.positions;
  const Table positions(scaling.dtype, 1, batch.positions.size(), batch.positions);
  Table output(dense_.style.output, batch.input.rows, dense_.matrix.values.rows);
  Frame frame(twin, true);
  moekern_linear_args call_args = args();
  call_args.input = frame.in(batch.input, arrangement_.input);
  call_args.output = frame.out(output, arrangement_.output);
  if (scaling.columns > 0) {
    call_args.positions = flat(frame.in(positions));
    call_args.scaled_columns = scaling.columns;
    call_args.position_period = scaling.period;
    call_args.position_scale = scaling.scale;
  }
  call(moekern_linear, twin.handle, &call_args, nullptr);
  frame.finish();
  return output;
}

} // namespace test
