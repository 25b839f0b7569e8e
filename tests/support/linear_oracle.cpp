#include "linear_oracle.h"

#include "oracle.h"

#include <algorithm>
#include <cmath>

namespace test {
namespace {

constexpr double kCodeDeviation = 64;   // of e4m3 values
constexpr double kSumDoubt = 4e-6;      // as a share of the sum of the terms' magnitudes
constexpr double kFunctionDoubt = 2e-6; // for activations, as a share of their operands' product
constexpr double kLastPosition = 0x1p31 - 1;

Table scalar(double value) { return {kF32, 1, 1, {value}}; }
double or_one(const Table &scale) { return scale.present() ? scale.at(0, 0) : 1; }

DenseMatrix draw_matrix(Random &random, size_t outputs, size_t inputs, const DenseStyle &style,
                        double deviation) {
  DenseMatrix matrix;
  if (style.weights == kE4m3) {
    matrix.scale = Table(style.scale_dtype, 1, 1, {deviation / kCodeDeviation});
    deviation = kCodeDeviation;
  }
  matrix.values = normal_table(random, style.weights, outputs, inputs, deviation);
  if (style.bias != MOEKERN_DTYPE_NONE) {
    matrix.bias = normal_table(random, style.bias, 1, outputs);
  }
  return matrix;
}

struct Estimate {
  double value, doubt;
};

Estimate product(const DenseMatrix &matrix, size_t col, const Values &weights, const Values &input,
                 double input_scale) {
  double sum = 0;
  double magnitudes = 0;
  for (size_t index = 0; index < input.size(); ++index) {
    sum += weights[index] * input[index];
    magnitudes += std::abs(weights[index] * input[index]);
  }
  const double scale = input_scale * or_one(matrix.scale);
  const double bias = matrix.bias.present() ? matrix.bias.at(0, col) : 0;
  return {sum * scale + bias, kSumDoubt * (magnitudes * scale + std::abs(bias))};
}

Estimate activated(const DenseStyle &style, Estimate first, Estimate up) {
  if (!style.gated && !style.activation) {
    return first;
  }
  const Activation activation = style.activation.value_or(Activation{});
  const auto moved = [&](double first_doubts, double up_doubts) {
    const double value = first.value + first_doubts * first.doubt;
    return style.gated ? oracle::activate(activation, value, up.value + up_doubts * up.doubt)
                       : oracle::activate(activation, value);
  };
  const double value = moved(0, 0);
  double doubt = 0;
  for (const double first_doubts : {-1, 1}) {
    for (const double up_doubts : {-1, 1}) {
      doubt = std::max(doubt, std::abs(moved(first_doubts, up_doubts) - value));
    }
  }
  const double factor = style.gated ? std::abs(up.value) + std::abs(activation.up_offset) : 1;
  return {value, doubt + kFunctionDoubt * std::abs(first.value) * factor};
}

double position_factor(const PositionScaling &scaling, double position) {
  const double periods = std::floor((std::clamp(position, 0.0, kLastPosition) + 1) /
                                    static_cast<double>(scaling.period));
  return 1 + scaling.scale * std::log1p(periods);
}

bool rounds_from(double got, Estimate want, int dtype) {
  if (std::isnan(want.value)) {
    return std::isnan(got);
  }
  const Table ends(dtype, 1, 2, {want.value - want.doubt, want.value + want.doubt});
  return got >= ends.at(0, 0) && got <= ends.at(0, 1);
}

} // namespace

DenseBatch DenseBatch::select(const Indices &tokens) const {
  DenseBatch chosen{input.select(tokens), {}};
  if (!positions.empty()) {
    for (const size_t token : tokens) {
      chosen.positions.push_back(positions[token]);
    }
  }
  return chosen;
}

Dense::Dense(Random &random, size_t outputs, size_t inputs, const DenseStyle &chosen)
    : style(chosen) {
  double deviation = 1 / std::sqrt(static_cast<double>(inputs));
  if (style.weights == kE4m3 && style.unit_scales) {
    deviation *= kLoud / kCodeDeviation;
  } else if (style.weights == kE4m3) {
    input_scale = scalar(kLoud / kCodeDeviation);
  }
  matrix = draw_matrix(random, outputs, inputs, style, deviation);
  if (style.gated) {
    up = draw_matrix(random, outputs, inputs, style, 1.37 * deviation);
  }
  if (style.output == kE4m3 && !style.unit_scales) {
    output_scale = scalar(style.gated ? 0.057 : 0.017);
  }
}

DenseBatch Dense::batch(Random &random, size_t tokens) const {
  const bool scaled = style.weights == kE4m3;
  DenseBatch drawn{normal_table(random, scaled ? kE4m3 : style.input, tokens, matrix.values.cols,
                                scaled ? kCodeDeviation : kLoud),
                   {}};
  if (style.positions.columns == 0) {
    return drawn;
  }
  const auto period = static_cast<double>(style.positions.period);
  Values edges{period - 1,     period - 2,        period,        0,  2 * period - 1,
               2 * period - 2, 5000 * period - 2, kLastPosition, -1, -0x1p31};
  if (style.positions.dtype == kI64) {
    edges.insert(edges.end(), {0x1p31, 0x1p32, 0x1p62, period - 0x1p32});
  } else {
    std::ranges::replace_if(
        edges, [](double edge) { return edge > kLastPosition; }, kLastPosition - 1);
  }
  for (size_t token = 0; token < tokens; ++token) {
    drawn.positions.push_back(edges[token % edges.size()]);
  }
  return drawn;
}

Verdict obeys_linear(const Dense &dense, const DenseBatch &batch, const Table &got) {
  const DenseStyle &style = dense.style;
  std::vector<Values> inputs;
  inputs.reserve(got.rows);
  for (size_t token = 0; token < got.rows; ++token) {
    inputs.push_back(batch.input.row(token));
  }
  const double input_scale = or_one(dense.input_scale);
  const auto inspect = [&](size_t col, WrongCells &wrong) {
    const Values weights = dense.matrix.values.row(col);
    const Values up_weights = style.gated ? dense.up.values.row(col) : Values{};
    for (size_t token = 0; token < got.rows; ++token) {
      const Values &input = inputs[token];
      Estimate want = activated(style, product(dense.matrix, col, weights, input, input_scale),
                                style.gated ? product(dense.up, col, up_weights, input, input_scale)
                                            : Estimate{});
      double factor = 1 / or_one(dense.output_scale);
      if (col < style.positions.columns) {
        factor *= position_factor(style.positions, batch.positions[token]);
      }
      want = {want.value * factor, want.doubt * std::abs(factor)};
      if (!rounds_from(got.at(token, col), want, got.dtype)) {
        wrong.add(col, token, got.at(token, col), want.value);
      }
    }
  };
  return inspect_rows(range(0, got.cols), got.rows * batch.input.cols, inspect)
      .verdict(text("linear of ", got.rows, " tokens (rows are outputs, columns are tokens)"));
}

} // namespace test
