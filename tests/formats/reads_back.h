// Reads a matrix's weights out of moekern_gemm, one by one, and makes weights to read.
#pragma once

#include "support/oracle.h"
#include "support/stages.h"

#include <cmath>

namespace test {

// Output n has the byte n as one of its scales, or as the top of one, and all codes in each group.
inline void fill_with_every_scale(Weights &weights) {
  Table codes(kU8, weights.rows, weights.cols);
  const size_t size = size_of(weights.scales.dtype);
  for (size_t row = 0; row < weights.rows; ++row) {
    weights.scales.raw(row)[row % weights.scales.cols * size + size - 1] =
        static_cast<uint8_t>(row);
    for (size_t col = 0; col < weights.cols; ++col) {
      codes.raw(row)[col] = static_cast<uint8_t>((row / 3 + 5 * col) % 16);
    }
  }
  weights.assign(codes);
}

// There is a token for each column, with a 1 there. `matrix` has one expert, which should stand for
// `weights`.
inline Verdict reads_back(const Device &device, const moekern_matrix &matrix,
                          const Weights &weights, double slack, double share = 0) {
  const size_t tokens = weights.cols;
  Activations input(weights.operand, tokens, tokens);
  input.values = Table(weights.operand, tokens, tokens, Values(tokens * tokens));
  for (size_t token = 0; token < tokens; ++token) {
    input.values.set(token, token, 1);
  }
  if (input.scales.present()) {
    input.scales = Table(kF32, tokens, input.scales.cols, Values(tokens * input.scales.cols, 1));
  }
  Activations output(activation_dtype(weights.operand), tokens, weights.rows);
  gemm(device, matrix, nullptr, {}, Table(kI32, tokens, 1, Values(tokens)), input, output);
  WrongCells wrong;
  for (size_t token = 0; token < tokens; ++token) {
    const Values want = oracle::multiply(weights, 0, input.values.row(token));
    const Values got = output.values.row(token);
    for (size_t row = 0; row < weights.rows; ++row) {
      const double allowed = share > 0 ? slack + share * std::abs(want[row]) : slack;
      if (std::isnan(want[row])
              ? !std::isnan(got[row])
              : got[row] != want[row] && !(std::abs(got[row] - want[row]) <= allowed)) {
        wrong.add(token, row, got[row], want[row]);
      }
    }
  }
  return wrong.verdict("weights (rows are inputs, and columns outputs)");
}

// Of up.
inline Verdict reads_back(const Device &device, const Experts &experts, double slack,
                          double share = 0) {
  return reads_back(device, Bank(device, experts).up, experts.up, slack, share);
}

} // namespace test
