#include "oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace test::oracle {
namespace {

// Eight partial sums keep the processor busy; every length is a multiple of 16.
double dot(const double *left, const double *right, size_t length) {
  std::array<double, 8> sums{};
  for (size_t first = 0; first < length; first += sums.size()) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += left[first + lane] * right[first + lane];
    }
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

} // namespace

std::vector<Indices> routes_by_expert(const Table &ids, size_t experts) {
  std::vector<Indices> routes(experts);
  for (size_t route = 0; route < ids.rows * ids.cols; ++route) {
    if (const double id = ids.at(0, route); is_expert(id, experts)) {
      routes[static_cast<size_t>(id)].push_back(route);
    }
  }
  return routes;
}

Alignment align(const Table &ids, size_t experts, size_t block_size) {
  Alignment result;
  const std::vector<Indices> routes = routes_by_expert(ids, experts);
  for (size_t expert = 0; expert < experts; ++expert) {
    result.sorted_ids.insert(result.sorted_ids.end(), routes[expert].begin(), routes[expert].end());
    const size_t blocks = blocks_of(result.sorted_ids.size(), block_size);
    result.sorted_ids.resize(blocks * block_size, static_cast<double>(ids.rows * ids.cols));
    result.block_experts.resize(blocks, static_cast<double>(expert));
  }
  return result;
}

Values dequantize(const Table &values, const Table &scales, size_t row) {
  Values result = values.row(row);
  if (scales.present()) {
    const Values factors = scales.row(row);
    for (size_t col = 0; col < result.size(); ++col) {
      result[col] *= factors[col / kGroup];
    }
  }
  return result;
}

Values multiply(const Weights &matrix, size_t expert, const Values &input) {
  Values output(matrix.rows);
  for (size_t row = 0; row < matrix.rows; ++row) {
    const std::span<const double> weights = matrix.unscaled(expert, row);
    const size_t scale_row = expert * blocks_of(matrix.rows, kGroup) + row / kGroup;
    for (size_t col = 0; col < matrix.cols; col += kGroup) {
      const double scale = matrix.scales.present() ? matrix.scales.at(scale_row, col / kGroup) : 1;
      output[row] += scale * dot(&weights[col], &input[col], std::min(kGroup, matrix.cols - col));
    }
  }
  return output;
}

Values swiglu(const Weights &gate, const Weights &up, size_t expert, const Values &input) {
  const Values gates = multiply(gate, expert, input);
  Values output = multiply(up, expert, input);
  for (size_t col = 0; col < output.size(); ++col) {
    output[col] *= gates[col] / (1 + std::exp(-gates[col]));
  }
  return output;
}

void accumulate(Values &sum, double weight, const Values &term) {
  for (size_t col = 0; col < sum.size(); ++col) {
    sum[col] += weight * term[col];
  }
}

Values layer(const Experts &experts, const Batch &batch, size_t token) {
  const Values input = batch.input.row(token);
  Values output(input.size());
  for (size_t slot = 0; slot < batch.ids.cols; ++slot) {
    if (const double id = batch.ids.at(token, slot); is_expert(id, experts.gate.experts)) {
      const auto expert = static_cast<size_t>(id);
      accumulate(output, batch.weights.at(token, slot),
                 multiply(experts.down, expert, swiglu(experts.gate, experts.up, expert, input)));
    }
  }
  return output;
}

} // namespace test::oracle
