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

inline Values column_of(const Weights &weights, size_t col) {
  Values unit(weights.cols);
  unit[col] = 1;
  return oracle::multiply(weights, 0, unit);
}

// `matrix` should stand for `weights`.
inline Verdict reads_back(const Device &device, const moekern_matrix &matrix,
                          const Weights &weights, double slack, double share = 0) {
  const Table read = read_back(device, matrix, weights);
  WrongCells wrong;
  for (size_t token = 0; token < weights.cols; ++token) {
    const Values want = column_of(weights, token);
    const Values got = read.row(token);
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
