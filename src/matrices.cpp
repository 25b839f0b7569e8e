#include "src/matrices.h"

#include "src/structs.h"

namespace moekern {
namespace {

// How many scales a side of `length` has with blocks of `block`.
int count_scales(size_t block, const Name &name, int length) {
  if (block == 0 || block == kScaleBlock) {
    return ceil_div(length, kScaleBlock);
  }
  if (std::cmp_less(block, length)) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name, " is ", block, ", but this release runs only scale blocks of ", kScaleBlock,
          ", or of at least the whole side of ", length});
  }
  return 1;
}

void read_scales(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                 Stacking stacking, bool one_only, Matrix &matrix) {
  const int rows = count_scales(given.block_rows, name / "block_rows", matrix.rows);
  const int cols = count_scales(given.block_cols, name / "block_cols", matrix.cols);
  const Tensor scales = checker.stack(given.scales, name / "scales", {DType::f32}, stacking,
                                      {exactly(matrix.experts, "the values' expert count"),
                                       exactly(rows, "the count of blocks of block_rows,"),
                                       exactly(cols, "the count of blocks of block_cols,")},
                                      kRead);
  if (one_only && rows * cols != 1) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name / "scales", " has ", rows, " x ", cols,
          " values, but this release runs a dense GEMM with one scale only"});
  }
  matrix.scales = static_cast<const float *>(scales.data);
  matrix.scale_expert_stride = scales.strides[0];
  matrix.scale_row_stride = rows == 1 ? 0 : scales.strides[1];
  matrix.scale_col_stride = cols == 1 ? 0 : 1;
}

Bias read_bias(TensorChecker &checker, const moekern_matrix &given, const Name &name,
               Stacking stacking, const Matrix &matrix) {
  const Range experts = exactly(matrix.experts, "the values' expert count");
  const Range outputs = exactly(matrix.rows, "the values' output count");
  const auto read = [&](Shape shape) {
    return checker.stack(given.bias, name / "bias", kFloatTypes, stacking, shape, kRead);
  };
  const Tensor bias = given.bias.rank == given.values.rank
                          ? read({experts, outputs, exactly(1, "the biases of one output,")})
                          : read({experts, outputs});
  return {bias.data, bias.dtype, bias.strides[0], bias.strides[1]};
}

} // namespace

MatrixRule like_gate(const Matrix &gate, const MatrixRule &rule) {
  return {{gate.dtype},
          exactly(gate.experts, "the gate's expert count"),
          exactly(gate.rows, "the gate's output count"),
          exactly(gate.cols, "the gate's input count"),
          rule.linear};
}

Matrix read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                   const MatrixRule &rule) {
  const moekern_matrix given = read_struct(source, name);
  const bool scaled = check_enum(given.encoding, name / "encoding", MOEKERN_ENCODING_SCALED,
                                 "MOEKERN_ENCODING_*") == MOEKERN_ENCODING_SCALED;
  if (!rule.linear) {
    checker.check_supported(given.values, name / "values");
  }
  const Stacking stacking =
      given.values.rank == 2 && rule.experts.holds(1) ? Stacking::single : Stacking::stacked;
  const Tensor values =
      checker.stack(given.values, name / "values", rule.dtypes, stacking,
                    {rule.experts, rule.rows, rule.cols}, rule.linear ? kRead : kReadWide);
  if (scaled != (values.dtype == DType::e4m3)) {
    refuse({name / "encoding", " is ", given.encoding, " and ", name / "values" / "dtype", " is ",
            values.dtype, ", but e4m3 values, and no others, go with MOEKERN_ENCODING_SCALED"});
  }
  Matrix matrix{.data = values.data,
                .dtype = values.dtype,
                .experts = values.shape[0],
                .rows = values.shape[1],
                .cols = values.shape[2],
                .expert_stride = values.strides[0],
                .row_stride = values.strides[1]};
  matrix.settled = check_enum(given.contents, name / "contents", MOEKERN_CONTENTS_SETTLED,
                              "MOEKERN_CONTENTS_*") == MOEKERN_CONTENTS_SETTLED;
  if (scaled) {
    read_scales(checker, given, name, stacking, rule.linear, matrix);
  } else {
    const char *reason = "with MOEKERN_ENCODING_PLAIN";
    check_absent(given.scales, name / "scales", reason);
    check_zero(given.block_rows, name / "block_rows", reason);
    check_zero(given.block_cols, name / "block_cols", reason);
  }
  if (present(given.bias)) {
    matrix.bias = read_bias(checker, given, name, stacking, matrix);
  }
  return matrix;
}

Activation read_activation(const moekern_activation *source, const Name &name, bool gated) {
  Activation activation{.function = Function::silu};
  if (source == nullptr) {
    return activation;
  }
  const moekern_activation given = read_struct(source, name);
  activation.function = static_cast<Function>(check_enum(
      given.function, name / "function", MOEKERN_ACTIVATION_RELU2, "MOEKERN_ACTIVATION_*"));
  if (check_not_negative(given.limit, name / "limit") != 0) {
    activation.limit = given.limit;
  }
  if (activation.function != Function::silu) {
    check_zero(given.alpha, name / "alpha", "for all functions but MOEKERN_ACTIVATION_SILU");
  }
  if (check_not_negative(check_finite(given.alpha, name / "alpha"), name / "alpha") != 0) {
    activation.alpha = given.alpha;
  }
  if (!gated) {
    check_zero(given.up_offset, name / "up_offset", "without a gate");
  }
  activation.up_offset = check_finite(given.up_offset, name / "up_offset");
  return activation;
}

} // namespace moekern
