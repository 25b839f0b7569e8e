// Checks of weight matrices, and of the activation that follows them.
#pragma once

#include "src/tensors.h"

namespace moekern {

// What a matrix must be: by default, anything that experts can have.
struct MatrixRule {
  DTypes dtypes{DType::f32, DType::bf16, DType::e4m3};
  Range experts = kExperts;
  Range rows = kWidth;
  Range cols = kWidth;
  bool linear = false; // for the dense GEMM: not wide, f32 on every back end, one scale at most
};

constexpr Range kOneMatrix = exactly(1, "the number of matrices");
constexpr MatrixRule kLinearRule{
    .experts = kOneMatrix, .rows = kAnyWidth, .cols = kAnyWidth, .linear = true};

// The rule for the up projection that goes with `gate`, which was read by `rule`.
MatrixRule like_gate(const Matrix &gate, const MatrixRule &rule);

Matrix read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                   const MatrixRule &rule);

// The dtype of what a GEMM with these weights writes, unless it quantises.
constexpr DType activation_dtype(const Matrix &weights) {
  return weights.dtype == DType::f32 ? DType::f32 : DType::bf16;
}

// A null `source` means all zeros.
Activation read_activation(const moekern_activation *source, const Name &name, bool gated);

// Reads `matrix`, `up` and `activation`, which gemm and linear have in common.
template <class Args, class Call>
void read_projection(TensorChecker &checker, const Args &args, const MatrixRule &rule, Call &call) {
  call.matrix = read_matrix(checker, args.matrix, kArgs / "matrix", rule);
  const bool gated = args.up != nullptr;
  if (gated) {
    call.up = read_matrix(checker, args.up, kArgs / "up", like_gate(call.matrix, rule));
  }
  if (gated || args.activation != nullptr) {
    call.activation = read_activation(args.activation, kArgs / "activation", gated);
  }
}

} // namespace moekern
