// Checks of weight matrices, and of the activation that follows them.
#pragma once

#include "kernels/formats/table.h"
#include "src/core/tensors.h"

#include <optional>

namespace moekern {

// What a matrix must be: by default, anything that experts can have.
struct MatrixRule {
  DTypes floats = kFloatTypes; // if it is plain
  Range experts = kExperts;
  Range rows = kWidth;
  Range cols = kWidth;
  bool linear = false; // for the dense GEMM: not wide, f32 on every back end, one scale at most
  const char *plain_because = nullptr; // why it must be plain, if it must
  std::optional<Encoding> encoding{};  // the gate's, if it is an up
};

constexpr Range kAnyLength{1, INT32_MAX, "elements"};
constexpr Range kOneMatrix = exactly(1, "the number of matrices");
constexpr MatrixRule kLinearRule{
    .experts = kOneMatrix, .rows = kAnyWidth, .cols = kAnyWidth, .linear = true};

constexpr Stacking stacking_of(const moekern_matrix &given, const MatrixRule &rule) {
  return given.values.rank == 2 && rule.experts.holds(1) ? Stacking::single : Stacking::stacked;
}

// A matrix, with what its fellows must agree in and packing leaves no trace of.
struct Weights {
  Matrix matrix;
  Encoding encoding{};
  int group = 0; // if its rows have scales of their own
  int first_col = 0;
};

// The channels along `dim` of a tensor of values.
int count_channels(const moekern_tensor &values, const Name &name, int dim, Density density,
                   const Range &rule);

// Column c of a row has the scale (first_col + c) / group.
struct Groups {
  int group = 0;
  int first_col = 0;
};

Groups read_groups(const moekern_matrix &given, const Name &name, const EncodingRow &row, int cols);

// Refuses scales, and the fields that describe them.
void check_unscaled(const moekern_matrix &given, const Name &name);

Encoding read_encoding(const moekern_matrix &given, const Name &name);

Weights read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                    const MatrixRule &rule);

// The up projection that goes with `gate`, which was read by `rule`.
Weights read_up(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                const Weights &gate, const MatrixRule &rule);

// What a GEMM with these weights takes and writes, unquantised.
constexpr DTypes activation_dtypes(const Matrix &weights) {
  return weights.dtype == DType::f32 ? DTypes{DType::f32} : kHalfTypes;
}

// As moekern_matrix has it.
constexpr int input_dtype_of(const Matrix &weights) {
  if (weights.eight_bit_inputs) {
    return MOEKERN_DTYPE_I8;
  }
  return is_expanded(weights.format.layout) ? MOEKERN_DTYPE_F8_E4M3 : MOEKERN_DTYPE_NONE;
}

// `floats`, and what its activations are if they are quantised.
constexpr DTypes input_dtypes(const Matrix &weights, DTypes floats) {
  const DType quantized = dtype_of(row_of(weights.format.layout).quantized, DType::none);
  return quantized == DType::none ? floats : floats.with(quantized);
}

// A null `source` means all zeros.
Activation read_activation(const moekern_activation *source, const Name &name, bool gated);

// Reads `matrix`, `up` and `activation`, which gemm and linear have in common.
template <class Args, class Call>
void read_projection(TensorChecker &checker, const Args &args, const MatrixRule &rule, Call &call) {
  const Weights first = read_matrix(checker, args.matrix, kArgs / "matrix", rule);
  call.matrix = first.matrix;
  const bool gated = args.up != nullptr;
  if (gated) {
    call.up = read_up(checker, args.up, kArgs / "up", first, rule).matrix;
  }
  if (gated || args.activation != nullptr) {
    call.activation = read_activation(args.activation, kArgs / "activation", gated);
  }
}

} // namespace moekern
