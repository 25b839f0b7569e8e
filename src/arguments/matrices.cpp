#include "src/arguments/matrices.h"

#include "src/arguments/packed.h"
#include "src/core/structs.h"

#include <algorithm>

namespace moekern {
namespace {

constexpr Range kFirstInBlock{0, kScaleBlock - MOEKERN_WIDTH_MULTIPLE,
                              "channels into a block of scales", MOEKERN_WIDTH_MULTIPLE};

// The blocks of scales along one side of a matrix.
struct Blocks {
  int count = 1;
  int first = 0;
};

Blocks read_blocks(size_t block, const Name &block_name, size_t first, const Name &first_name,
                   int length) {
  if (block == 0 || block == kScaleBlock) {
    const int start = check_count(first, first_name, kFirstInBlock);
    return {ceil_div(start + length, kScaleBlock), start};
  }
  if (std::cmp_less(block, length)) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {block_name, " is ", block, ", but this release runs only scale blocks of ", kScaleBlock,
          ", or of at least the whole side of ", length, ", or one for each output"});
  }
  check_zero(first, first_name, "on a side whose blocks are not 128");
  return {};
}

void check_per_channel(const moekern_matrix &given, const Name &name, const Blocks &cols) {
  const char *reason = "with a scale per channel";
  check_zero(given.first_row, name / "first_row", reason);
  check_zero(given.first_col, name / "first_col", reason);
  if (cols.count != 1) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "block_rows", " is 1 and ", name / "block_cols", " is ", given.block_cols,
          ", but this release runs a scale per channel only with a block_cols of at least K"});
  }
}

void read_scales(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                 const MatrixRule &rule, DTypes dtypes, Matrix &matrix) {
  const bool per_channel = given.block_rows == 1 && matrix.rows != 1;
  const Blocks rows = per_channel ? Blocks{matrix.rows}
                                  : read_blocks(given.block_rows, name / "block_rows",
                                                given.first_row, name / "first_row", matrix.rows);
  const Blocks cols = read_blocks(given.block_cols, name / "block_cols", given.first_col,
                                  name / "first_col", matrix.cols);
  if (per_channel) {
    check_per_channel(given, name, cols);
  }
  const Table scales =
      table_of(checker.stack(given.scales, name / "scales", dtypes, stacking_of(given, rule),
                             {exactly(matrix.experts, "the values' expert count"),
                              exactly(rows.count, "the count of blocks of block_rows,"),
                              exactly(cols.count, "the count of blocks of block_cols,")},
                             kRead));
  if (rule.linear && rows.count * cols.count != 1) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "scales", " has ", rows.count, " x ", cols.count,
          " values, but this release runs a dense GEMM with one scale only"});
  }
  if (per_channel) {
    matrix.factors = scales;
    return;
  }
  matrix.scales = scales;
  matrix.scales.row_stride = rows.count == 1 ? 0 : scales.row_stride;
  matrix.scale_col_stride = cols.count == 1 ? 0 : 1;
  matrix.first_row = rows.first;
  matrix.first_col = cols.first;
}

void read_row_scales(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                     const MatrixRule &rule, const EncodingRow &row, Matrix &matrix) {
  const char *reason = "with int8 or MXFP8 weights";
  check_zero(given.block_rows, name / "block_rows", reason);
  check_zero(given.first_row, name / "first_row", reason);
  check_zero(given.first_col, name / "first_col", reason);
  matrix.group = read_groups(given, name, row, matrix.cols).group;
  matrix.scales = table_of(checker.stack(
      given.scales, name / "scales", row.scales, stacking_of(given, rule),
      {exactly(matrix.experts, "the values' expert count"),
       exactly(matrix.rows, "the values' output count"),
       exactly(ceil_div(matrix.cols, matrix.group), "the count of groups of block_cols,")},
      kRead));
}

bool takes_eight_bits(const moekern_matrix &given, const Name &name, Layout layout) {
  const Name field = name / "input_dtype";
  if (!row_of(layout).blocks.present()) {
    check_zero(given.input_dtype, field, "unless the weights are four-bit, int8 or GGUF's");
  }
  if (given.input_dtype != MOEKERN_DTYPE_NONE && given.input_dtype != MOEKERN_DTYPE_I8) {
    refuse({field, " is ", given.input_dtype, ", but with int8 or GGUF weights must be 0 or ",
            MOEKERN_DTYPE_I8, " (i8)"});
  }
  return given.input_dtype == MOEKERN_DTYPE_I8;
}

// Weights that are used where they lie.
Weights read_in_place(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                      const MatrixRule &rule, Encoding encoding) {
  const EncodingRow &row = row_of(encoding);
  if (!rule.linear) {
    checker.check_supported(given.values, name / "values");
  }
  if (present(given.values) && !row.values.holds(given.values.dtype)) {
    refuse({name / "encoding", " is ", given.encoding, " and ", name / "values" / "dtype", " is ",
            given.values.dtype, " (", static_cast<DType>(given.values.dtype),
            "), but the values of MOEKERN_ENCODING_", row.name, " must be ", text_of(row.values)});
  }
  Use wide = kReadWide;
  wide.most_alignment = row_of(row.layout).blocks.alignment();
  const Tensor values = checker.stack(
      given.values, name / "values", row.layout == layouts::kPlain ? rule.floats : row.values,
      stacking_of(given, rule),
      {rule.experts, rule.rows, row.inputs == Density{} ? rule.cols : kAnyLength},
      rule.linear ? kReadHalf : wide);
  Matrix matrix{.data = values.data,
                .dtype = values.dtype,
                .experts = values.shape[0],
                .rows = values.shape[1],
                .cols = count_channels(given.values, name / "values", given.values.rank - 1,
                                       row.inputs, rule.cols),
                .expert_stride = values.strides[0],
                .row_stride = values.strides[1],
                .format = {row.layout}};
  check_absent(given.zero_points, name / "zero_points", "unless the weights are four-bit");
  check_absent(given.packed, name / "packed", "with an encoding that cannot be packed");
  matrix.eight_bit_inputs = takes_eight_bits(given, name, row.layout);
  matrix.format.zero_points =
      row.layout == layouts::kInt8 && given.values.dtype == MOEKERN_DTYPE_U8;
  if (row.group != 0) {
    read_row_scales(checker, given, name, rule, row, matrix);
  } else if (!row.scales.empty()) {
    read_scales(checker, given, name, rule, row.scales, matrix);
  } else {
    check_unscaled(given, name);
  }
  return {
      .matrix = matrix, .encoding = encoding, .group = matrix.group, .first_col = matrix.first_col};
}

void check_allowed(const moekern_matrix &given, const Name &name, const MatrixRule &rule,
                   Layout layout) {
  if (layout == layouts::kPlain) {
    return;
  }
  if (rule.linear && layout != layouts::kE4m3) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "encoding", " is ", given.encoding, ", but this release runs no dense GEMM with ",
          row_of(layout).name, " weights"});
  }
  if (rule.plain_because != nullptr) {
    refuse({name / "encoding", " is ", given.encoding, ", but must be MOEKERN_ENCODING_PLAIN, as ",
            rule.plain_because});
  }
}

Weights read_packed_weights(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                            const MatrixRule &rule) {
  PackCall source = read_source(checker, given, name, rule, kDescribe);
  if (present(given.packed) || checker.reading() == Reading::everything) {
    read_packed(checker, given, name, Access::read, source.packed);
  }
  return {source.packed, source.encoding, source.group, source.first_col};
}

Table read_bias(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                Stacking stacking, const Matrix &matrix) {
  const Range experts = exactly(matrix.experts, "the values' expert count");
  const Range outputs = exactly(matrix.rows, "the values' output count");
  const auto read = [&](Shape shape) {
    return table_of(checker.stack(given.bias, name / "bias", kFloatTypes, stacking, shape, kRead));
  };
  return given.bias.rank == given.values.rank
             ? read({experts, outputs, exactly(1, "the biases of one output,")})
             : read({experts, outputs});
}

void check_like_gate(int value, const Name &name, int gate_value) {
  check_count(value, name, exactly(gate_value, "the gate's,"));
}

} // namespace

int count_channels(const moekern_tensor &values, const Name &name, int dim, Density density,
                   const Range &rule) {
  const size_t length = values.shape[dim];
  if (length % density.elements != 0) {
    refuse({name, ".shape[", dim, "] is ", length, ", but must be a multiple of ", density.elements,
            " in this encoding"});
  }
  const size_t channels = length / density.elements * density.channels;
  if (!rule.holds(channels)) {
    refuse({name, ".shape[", dim, "] is ", length, ", which gives ", channels,
            " channels in this encoding, but their count must ", rule.rule()});
  }
  return static_cast<int>(channels);
}

Groups read_groups(const moekern_matrix &given, const Name &name, const EncodingRow &row,
                   int cols) {
  if (!row.any_group) {
    check_zero(given.first_col, name / "first_col", "with an encoding whose groups are fixed");
    if (given.block_cols != 0 && std::cmp_not_equal(given.block_cols, row.group)) {
      fail(MOEKERN_STATUS_UNSUPPORTED,
           {name / "block_cols", " is ", given.block_cols,
            ", but this release runs this encoding only with groups of ", row.group});
    }
    return {row.group};
  }
  constexpr int kMultiple = 32; // of a group, and of where a shard starts in one
  constexpr size_t kWidest = MOEKERN_MAX_WIDTH;
  // No column lies as far as this from the start of its first group.
  const int group =
      given.block_cols == 0 ? row.group : static_cast<int>(std::min(2 * kWidest, given.block_cols));
  const size_t bound = std::min<size_t>(group, kWidest);
  if (given.first_col % kMultiple != 0 || given.first_col >= bound) {
    refuse({name / "first_col", " is ", given.first_col, ", but must be a multiple of ", kMultiple,
            " below ", bound, ", within the first group"});
  }
  const auto first_col = static_cast<int>(given.first_col);
  if (group % kMultiple != 0 && group < first_col + cols) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "block_cols", " is ", given.block_cols, ", but this release runs only ",
          row_of(row.layout).name, " groups of a multiple of ", kMultiple,
          " columns, or of at least first_col + K, ", first_col + cols});
  }
  return {group, first_col};
}

void check_unscaled(const moekern_matrix &given, const Name &name) {
  const char *reason = "with an encoding that has no scales, such as MOEKERN_ENCODING_PLAIN";
  check_absent(given.scales, name / "scales", reason);
  check_zero(given.block_rows, name / "block_rows", reason);
  check_zero(given.block_cols, name / "block_cols", reason);
  check_zero(given.first_row, name / "first_row", reason);
  check_zero(given.first_col, name / "first_col", reason);
}

Encoding read_encoding(const moekern_matrix &given, const Name &name) {
  return static_cast<Encoding>(
      check_enum(given.encoding, name / "encoding", kEncodings - 1, "MOEKERN_ENCODING_*"));
}

Weights read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                    const MatrixRule &rule) {
  const moekern_matrix given = read_struct(source, name);
  const Encoding encoding = read_encoding(given, name);
  if (rule.encoding) {
    check_count(given.encoding, name / "encoding",
                exactly(static_cast<int>(*rule.encoding), "the gate's,"));
  }
  const EncodingRow &row = row_of(encoding);
  check_allowed(given, name, rule, row.layout);
  const bool packed = is_packed(present(given.packed) ? row.packed_layout() : row.layout);
  Weights weights = packed ? read_packed_weights(checker, given, name, rule)
                           : read_in_place(checker, given, name, rule, encoding);
  Matrix &matrix = weights.matrix;
  matrix.settled = check_enum(given.contents, name / "contents", MOEKERN_CONTENTS_SETTLED,
                              "MOEKERN_CONTENTS_*") == MOEKERN_CONTENTS_SETTLED;
  if (!row.global_scales) {
    check_absent(given.global_scales, name / "global_scales", "unless the encoding is NVFP4");
  } else if (present(given.global_scales)) {
    const Range experts = exactly(matrix.experts, "the values' expert count");
    matrix.factors = {checker.optional_floats(given.global_scales, name / "global_scales", experts),
                      DType::f32, 1, 0};
  }
  if (present(given.bias)) {
    matrix.bias = read_bias(checker, given, name, stacking_of(given, rule), matrix);
  }
  return weights;
}

Weights read_up(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                const Weights &gate, const MatrixRule &rule) {
  const Weights up =
      read_matrix(checker, source, name,
                  {.floats = {gate.matrix.dtype},
                   .experts = exactly(gate.matrix.experts, "the gate's expert count"),
                   .rows = exactly(gate.matrix.rows, "the gate's output count"),
                   .cols = exactly(gate.matrix.cols, "the gate's input count"),
                   .linear = rule.linear,
                   .encoding = gate.encoding});
  check_like_gate(up.matrix.first_row, name / "first_row", gate.matrix.first_row);
  check_like_gate(up.first_col, name / "first_col", gate.first_col);
  if (up.group != gate.group) {
    refuse({name / "block_cols", " gives groups of ", up.group, ", but must give the gate's, of ",
            gate.group});
  }
  const Format &format = up.matrix.format;
  if (is_packed(format.layout) != is_packed(gate.matrix.format.layout)) {
    refuse({name / "packed", is_packed(format.layout) ? " is given" : " is absent",
            ", but gate and up must both be packed, or neither"});
  }
  if (input_dtype_of(up.matrix) != input_dtype_of(gate.matrix)) {
    refuse({name / "input_dtype", " is ", input_dtype_of(up.matrix), ", but must be the gate's, ",
            input_dtype_of(gate.matrix)});
  }
  if (format.f16_scales != gate.matrix.format.f16_scales) {
    refuse({name / "scales" / "dtype", " is ", format.f16_scales ? DType::f16 : DType::bf16,
            ", but must be that of the gate's scales"});
  }
  if (is_packed(format.layout) && format.zero_points != gate.matrix.format.zero_points) {
    refuse({name / "zero_points", format.zero_points ? " is given" : " is absent",
            ", but gate and up must both have zero points, or neither"});
  }
  return up;
}

Activation read_activation(const moekern_activation *source, const Name &name, bool gated) {
  Activation activation{.function = Function::silu};
  if (source == nullptr) {
    return activation;
  }
  const moekern_activation given = read_struct(source, name);
  activation.function = static_cast<Function>(
      check_enum(given.function, name / "function", kFunctions - 1, "MOEKERN_ACTIVATION_*"));
  if (check_not_negative(given.limit, name / "limit") != 0) {
    activation.limit = given.limit;
  }
  if (!row_of(activation.function).takes_alpha) {
    check_zero(given.alpha, name / "alpha", "for all functions but MOEKERN_ACTIVATION_SILU");
  }
  if (!gated) {
    check_zero(given.up_offset, name / "up_offset", "without a gate");
  }
  if (!gated || activation.function != Function::silu || given.limit != 0 || given.alpha != 0 ||
      given.up_offset != 0) {
    const char *reason = "unless the activation is gated SILU with no limit, alpha or up_offset";
    check_zero(given.softcap, name / "softcap", reason);
    check_zero(given.up_softcap, name / "up_softcap", reason);
  }
  activation.alpha = check_positive_or(1.0F, given.alpha, name / "alpha");
  activation.softcap = check_softcap(given.softcap, name / "softcap");
  activation.up_softcap = check_softcap(given.up_softcap, name / "up_softcap");
  activation.up_offset = check_finite(given.up_offset, name / "up_offset");
  return activation;
}

} // namespace moekern
