#include "src/arguments/packed.h"

#include "kernels/formats/packing.h"

namespace moekern {
namespace {

constexpr int kPerWord = 8;

// Whether every group that ends inside the matrix does so at a multiple of 128 columns.
bool is_coarse(const PackCall &call, int groups) {
  return groups == 1 || ((call.group - call.first_col) % kScaleBlock == 0 &&
                         (groups == 2 || call.group % kScaleBlock == 0));
}

Layout read_layout(const moekern_matrix &given, const Name &name, const EncodingRow &row) {
  const Name field = name / "input_dtype";
  if (!is_four_bit(row.layout)) {
    check_zero(given.input_dtype, field,
               is_blocks(row.layout) ? "with int8 or GGUF weights that are packed"
                                     : "unless the weights are four-bit");
  }
  if (given.input_dtype == MOEKERN_DTYPE_NONE) {
    return row.packed_layout();
  }
  if (given.input_dtype != MOEKERN_DTYPE_F8_E4M3) {
    refuse({field, " is ", given.input_dtype, ", but must be 0, for half activations, or ",
            MOEKERN_DTYPE_F8_E4M3, " (e4m3)"});
  }
  if (!is_expanded(row.layout_for_e4m3)) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {field, " is ", given.input_dtype, " (e4m3), but this release runs MOEKERN_ENCODING_",
          row.name, " only with half activations"});
  }
  return row.layout_for_e4m3;
}

void check_packed_shape(const moekern_tensor &packed, const Name &name, int rank,
                        const Matrix &matrix) {
  check_present(
      packed, name,
      "for four-bit and lossless weights: call moekern_pack to fill it, with the size that "
      "moekern_pack_size gives");
  check_dtype(packed, name, {DType::u8});
  check_rank(packed, name, rank);
  if (rank == 2) {
    check_side(packed, name, 0, exactly(matrix.experts, "the values' expert count"));
  }
  const size_t bytes = packed.shape[rank - 1];
  const size_t least = packed_bytes(matrix);
  if (matrix.format.layout != layouts::kLossless && bytes != least) {
    refuse({name, ".shape[", rank - 1, "] is ", bytes, ", but must equal ", least,
            ", which moekern_pack_size gives for this matrix"});
  }
  constexpr size_t kMostBytes = size_t{INT32_MAX} * packing::kEntryBytes;
  if (bytes < least || bytes > kMostBytes || bytes % packing::kEntryBytes != 0) {
    refuse({name, ".shape[", rank - 1, "] is ", bytes, ", but must be a multiple of ",
            packing::kEntryBytes, " from ", least,
            ", which moekern_pack_size gives for this matrix, to ", kMostBytes});
  }
}

} // namespace

PackCall read_source(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                     const MatrixRule &rule, Use use) {
  PackCall call;
  call.encoding = static_cast<Encoding>(given.encoding);
  const EncodingRow &row = row_of(call.encoding);
  const Layout layout = read_layout(given, name, row);
  const bool outputs_first = !row.inputs_first;
  const Stacking stacking = stacking_of(given, rule);
  use.half = row.layout == layouts::kLossless;
  const auto read = [&](const moekern_tensor &view, const char *field, DTypes dtypes,
                        const Range &experts, const Range &outputs, const Range &inputs) {
    return checker.stack(
        view, name / field, dtypes, stacking,
        {experts, outputs_first ? outputs : inputs, outputs_first ? inputs : outputs}, use);
  };

  const Tensor values = read(given.values, "values", row.values, rule.experts, kAnyWidth,
                             is_blocks(row.layout) ? kAnyLength : kAnyWidth);
  call.values = table_of(values);
  call.values.dtype = static_cast<DType>(given.values.dtype); // with its sign
  Matrix &matrix = call.packed;
  matrix.dtype = DType::u8;
  matrix.experts = values.shape[0];
  const int rank = given.values.rank;
  matrix.rows = count_channels(given.values, name / "values", rank - (outputs_first ? 2 : 1),
                               row.outputs, rule.rows);
  matrix.cols = count_channels(given.values, name / "values", rank - (outputs_first ? 1 : 2),
                               row.inputs, rule.cols);

  if (!row.zero_points) {
    check_absent(given.zero_points, name / "zero_points", "with an encoding that has none");
  }
  if (row.scales.empty()) {
    check_unscaled(given, name);
    matrix.format = {.layout = layout, .f16_scales = layout == layouts::kInt4}; // as Q4_0 has
    return call;
  }

  const char *reason = is_blocks(row.layout) ? "with int8 weights" : "with four-bit weights";
  check_zero(given.block_rows, name / "block_rows", reason);
  check_zero(given.first_row, name / "first_row", reason);
  if (is_blocks(row.layout)) {
    check_zero(given.first_col, name / "first_col", reason);
  }
  const auto [group, first_col] = read_groups(given, name, row, matrix.cols);
  call.group = group;
  call.first_col = first_col;
  const int group_count = ceil_div(call.first_col + matrix.cols, call.group);

  const Range experts = exactly(matrix.experts, "the values' expert count");
  const Range groups = exactly(group_count, "the count of groups of block_cols,");
  call.scales = table_of(read(given.scales, "scales", row.scales, experts,
                              exactly(matrix.rows, "the values' output count"), groups));
  if (present(given.zero_points)) {
    call.zero_points =
        table_of(read(given.zero_points, "zero_points", row.values, experts,
                      exactly(matrix.rows / kPerWord, "an eighth of the outputs,"), groups));
  }
  matrix.format = is_block_panels(layout)
                      ? Format{layout}
                      : Format{.layout = layout,
                               .coarse = row.any_group && is_coarse(call, group_count),
                               .zero_points = call.zero_points.present(),
                               .f16_scales = call.scales.dtype == DType::f16};
  return call;
}

void read_packed(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                 Access access, Matrix &matrix) {
  check_packed_shape(given.packed, name / "packed", given.values.rank - 1, matrix);
  const int panel_bytes = packing::panel_bytes(matrix.format, matrix.cols);
  const bool lossless = matrix.format.layout == layouts::kLossless;
  const Tensor pieces = checker.pieces(given.packed, name / "packed",
                                       lossless ? packing::kEntryBytes : panel_bytes, access);
  matrix.data = pieces.data;
  matrix.expert_stride = pieces.strides[0];
  matrix.row_stride = panel_bytes;
  if (lossless) {
    matrix.overflow_entries =
        pieces.shape[1] - static_cast<int>(packed_bytes(matrix) / packing::kEntryBytes);
  }
}

size_t packed_bytes(const Matrix &matrix) {
  return packing::expert_bytes(matrix.format, matrix.rows, matrix.cols);
}

} // namespace moekern
