#include "oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace test::oracle {
namespace {

// Eight partial sums keep the processor busy; every length is a multiple of 16.
double dot(const float *left, const double *right, size_t length) {
  std::array<double, 8> sums{};
  for (size_t first = 0; first < length; first += sums.size()) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += left[first + lane] * right[first + lane];
    }
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// In fp32, since half values often lie on a tie between two steps.
Values in_eight_bits(Values values) {
  for (const Group &group : groups_of(values.size(), kGroup)) {
    const std::span span(&values[group.first], &values[group.last - 1] + 1);
    const auto magnitude = [](double value) { return std::abs(value); };
    const auto largest = static_cast<float>(magnitude(std::ranges::max(span, {}, magnitude)));
    for (double &value : span) {
      const double steps = std::nearbyint(static_cast<float>(value) * (127 / largest));
      value = largest > 0 ? steps * largest / 127 : 0;
    }
  }
  return values;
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

std::vector<Group> scale_groups(size_t cols, int quantization, size_t first_col) {
  return quantization == MOEKERN_QUANTIZATION_TOKENS ? groups_of(cols, cols)
                                                     : groups_of(cols, kGroup, first_col);
}

// In fp32, so that a quotient near a tie mostly goes the way it does in a back end.
float scale_for(double largest, int quantization) {
  const float scale =
      static_cast<float>(std::max(largest, 1e-10)) * static_cast<float>(1 / kE4m3Max);
  return quantization == MOEKERN_QUANTIZATION_POWER_OF_TWO
             ? static_cast<float>(std::exp2(std::ceil(std::log2(static_cast<double>(scale)))))
             : scale;
}

Values dequantize(const Table &values, const Table &scales, size_t row, size_t first_col) {
  Values result = values.row(row);
  if (scales.present()) {
    const Values factors = scales.row(scales.rows == 1 ? 0 : row);
    for (size_t col = 0; col < result.size(); ++col) {
      result[col] *= factors[scales.cols == 1 ? 0 : (first_col + col) / kGroup];
    }
  }
  return result;
}

Values saturate(Values values, const Table &scale) {
  if (scale.present()) {
    const double largest = kE4m3Max * scale.at(0, 0);
    for (double &value : values) {
      value = std::clamp(value, -largest, largest);
    }
  }
  return values;
}

Values quantize(Values values, const Table &scale, int quantization) {
  Table code(kE4m3, 1, 1);
  for (const Group &cols : scale_groups(values.size(), quantization)) {
    const std::span group = std::span(values).subspan(cols.first, cols.last - cols.first);
    const auto [least, most] = std::ranges::minmax(group);
    const float factor = scale.present() ? static_cast<float>(scale.at(0, 0))
                                         : scale_for(std::max(-least, most), quantization);
    for (double &value : group) {
      code.set(0, 0, static_cast<float>(value) / factor);
      value = code.at(0, 0) * factor;
    }
  }
  return values;
}

Values multiply(const Weights &matrix, size_t expert, const Values &given, double weight) {
  const Values input = matrix.eight_bit_inputs && matrix.rounded(expert, 0) == nullptr
                           ? in_eight_bits(given)
                           : given;
  Values output = matrix.bias.present() ? matrix.bias.row(expert) : Values(matrix.rows);
  const std::vector<Group> groups = matrix.groups();
  Values input_sums; // for zero points
  for (const Group &group : groups) {
    input_sums.push_back(std::reduce(input.data() + group.first, input.data() + group.last));
  }
  const auto exact_product = [&](size_t row) {
    const float *unscaled = matrix.unscaled(expert, row);
    double sum = 0;
    for (const auto &[index, first, last] : groups) {
      const double offset = matrix.is_int4() || matrix.encoding == MOEKERN_ENCODING_INT8
                                ? matrix.zero_point(expert, row, index) * input_sums[index]
                                : 0;
      sum += matrix.scale(expert, row, index) *
             (dot(unscaled + first, &input[first], last - first) - offset);
    }
    return sum;
  };
  for (size_t row = 0; row < matrix.rows; ++row) {
    const float *rounded = matrix.rounded(expert, row);
    output[row] +=
        weight * matrix.factor(expert, row) *
        (rounded != nullptr ? dot(rounded, input.data(), matrix.cols) : exact_product(row));
  }
  return output;
}

double softcapped(double value, double cap) {
  return cap > 0 ? cap * std::tanh(value / cap) : value;
}

double activate(const Activation &activation, double up) {
  const double x = activation.limit > 0 && up > activation.limit ? activation.limit : up;
  const double rectified = x < 0 ? 0 : x;
  switch (activation.function) {
  case MOEKERN_ACTIVATION_GELU_TANH:
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  case MOEKERN_ACTIVATION_GELU:
    return x / 2 * std::erfc(-x / std::numbers::sqrt2);
  case MOEKERN_ACTIVATION_RELU:
    return rectified;
  case MOEKERN_ACTIVATION_RELU2:
    return rectified * rectified;
  case MOEKERN_ACTIVATION_CAPPED_SILU: {
    const double silu = up / (1 + std::exp(-up));
    return activation.limit > 0 && silu > activation.limit ? activation.limit : silu;
  }
  default:
    return softcapped(x, activation.softcap) /
           (1 + std::exp(-(activation.alpha > 0 ? activation.alpha : 1) * x));
  }
}

double activate(const Activation &activation, double gate, double up) {
  const double limit = activation.limit;
  const double clamped = limit > 0 && std::abs(up) > limit ? std::copysign(limit, up) : up;
  return activate(activation, gate) *
         (softcapped(clamped, activation.up_softcap) + activation.up_offset);
}

Values hidden(const Weights *gate, const Weights &up, const Activation &activation, size_t expert,
              const Values &input, double weight) {
  const Values gates = gate != nullptr ? multiply(*gate, expert, input, weight) : Values{};
  Values output = multiply(up, expert, input, weight);
  for (size_t col = 0; col < output.size(); ++col) {
    output[col] = gate != nullptr ? activate(activation, gates[col], output[col])
                                  : activate(activation, output[col]);
  }
  return output;
}

Values expert(const Experts &experts, size_t index, const Values &input, double weight) {
  const Values activations = hidden(experts.style.gated ? &experts.gate : nullptr, experts.up,
                                    experts.style.activation, index, input, weight);
  return multiply(experts.down, index, saturate(activations, experts.down_input_scale));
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
      accumulate(output, batch.weights.at(token, slot),
                 expert(experts, static_cast<size_t>(id), input));
    }
  }
  return output;
}

} // namespace test::oracle
