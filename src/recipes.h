// Checks of the structs that several calls share: matrices, routing recipes and alignments.
#pragma once

#include "src/tensors.h"

namespace moekern {

// What a matrix must be: by default, anything valid.
struct MatrixRule {
  DTypes dtypes{DType::f32, DType::bf16, DType::e4m3};
  Range experts = kExperts;
  Range rows = kWidth;
  Range cols = kWidth;
};

// The rule for the up projection that goes with `gate`.
MatrixRule like_gate(const Matrix &gate);

Matrix read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                   const MatrixRule &rule);

// The dtype of what a GEMM with these weights writes, unless it quantises.
constexpr DType activation_dtype(const Matrix &weights) {
  return weights.dtype == DType::f32 ? DType::f32 : DType::bf16;
}

void check_activation(int activation, const Name &name);

Routing read_routing(TensorChecker &checker, const moekern_routing *source, const Name &name,
                     int experts);

int check_block_size(const moekern_alignment &alignment, const Name &name);

// `sorted_ids` must have at least `shortest` cells.
Alignment check_alignment(TensorChecker &checker, const moekern_alignment &alignment,
                          const Name &name, int shortest, Use use);

} // namespace moekern
