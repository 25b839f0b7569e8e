#include "contract.h"

#include "oracle.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace test {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
constexpr double kNarrowScatter = 4; // how much further a few rows of narrow experts may stray
constexpr Bounds kF32Bounds{.row = 1e-5, .batch = 1e-5};
constexpr Bounds kGemmBounds{.row = 0.005, .batch = 0.005};
constexpr Bounds kCombineBounds{.row = 0.004, .batch = 0.004}; // one rounding to bf16
// These show a rounding to bf16 where one to f16 is due.
constexpr Bounds kF16GemmBounds{.row = 0.005, .batch = 0.001};
constexpr Bounds kF16CombineBounds{.row = 0.0005, .batch = 0.0005};
constexpr Bounds kHalfLayerBounds{.row = 0.008, .batch = 0.0045};
constexpr Bounds kFp8LayerBounds{.row = 0.07, .batch = 0.047};
constexpr Bounds kFp8HiddenBounds{.row = 0.04, .batch = 0.032}; // only down's input is rounded
constexpr Bounds kEightBitBounds{.row = 0.025, .batch = 0.02};
constexpr size_t kWidthForRowBound = 512; // narrower experts scatter more
constexpr size_t kTokensForBatchBound = 16;
constexpr double kSmallestMagnitude = 1e-10;

double largest_in_group(const Values &values, const Group &group) {
  double largest = 0;
  for (size_t col = group.first; col < group.last; ++col) {
    largest = std::max(largest, std::abs(values[col]));
  }
  return largest;
}

// How far a dequantised value may be from the exact one.
struct QuantizeSlack {
  double steps, share_of_largest;
};

constexpr QuantizeSlack kRoundedToNearest{0.5, 1e-6};
constexpr QuantizeSlack kAfterGemm{1, 0.002};

// A group's largest must become 448, or with powers of two at least half of that. This pins a scale
// that is not static; one that is off shows in place of its group's first value.
Verdict quantized_from(const std::string &what, const Activations &got, const Indices &rows,
                       size_t multiplies_per_row, const ExactRow &exact, QuantizeSlack slack) {
  const bool is_static = got.scale.present();
  const bool rounds_up = got.quantization == MOEKERN_QUANTIZATION_POWER_OF_TWO;
  const auto inspect = [&](size_t row, WrongCells &wrong) {
    const Values codes = got.values.row(row);
    const Values want = oracle::saturate(exact(row), got.scale);
    for (const Group &group : oracle::scale_groups(want.size(), got.quantization, got.first_col)) {
      const double largest = largest_in_group(want, group);
      const double scale = is_static ? got.scale.at(0, 0) : got.scales.at(row, group.index);
      const double want_scale = is_static ? scale : oracle::scale_for(largest, got.quantization);
      for (size_t col = group.first; col < group.last; ++col) {
        const double allowed = slack.steps * e4m3_step(want[col] / want_scale) * want_scale +
                               slack.share_of_largest * largest;
        if (!(std::abs(codes[col] * scale - want[col]) <= allowed)) {
          wrong.add(row, col, codes[col] * scale, want[col]);
        }
      }
      const double largest_code = largest_in_group(codes, group);
      const bool pinned = rounds_up
                              ? largest_code >= kE4m3Max / 2 && scale == std::exp2(std::logb(scale))
                              : largest_code == kE4m3Max;
      if (!is_static && largest > kSmallestMagnitude && !pinned) {
        wrong.add(row, group.first, scale, want_scale);
      }
    }
  };
  const size_t cost = multiplies_per_row + 50 * got.values.cols;
  return inspect_rows(affordable(rows, cost), cost, inspect)
      .verdict(text(what, " [", got.values.rows, ", ", got.values.cols, "], dequantised"));
}

// Where the wrong routes lie, in the terms that a kernel's tiles are chosen by.
std::string blame_experts(const std::vector<Indices> &routes,
                          const std::function<Verdict(const Indices &)> &judge) {
  std::string blamed = "\nfirst wrong experts, as id:rows(wrong from row)";
  size_t shown = 0;
  for (size_t expert = 0; expert < routes.size() && shown < 12; ++expert) {
    const Indices &own = routes[expert];
    const Indices looked_at = range(0, std::min<size_t>(own.size(), 1024));
    const auto first =
        std::ranges::find_if(looked_at, [&](size_t place) { return !judge({own[place]}); });
    if (first != looked_at.end()) {
      blamed += text(" ", expert, ":", own.size(), "(", *first, ")");
      ++shown;
    }
  }
  return blamed;
}

} // namespace

Activations::Activations(int dtype, size_t rows, size_t cols, Table static_scale, int chosen,
                         size_t first)
    : values(dtype, rows, cols), scale(std::move(static_scale)), first_col(first) {
  if (dtype == kE4m3 && !scale.present()) {
    quantization = chosen;
    scales = Table(kF32, rows, oracle::scale_groups(cols, quantization, first_col).size());
  }
}

Values Activations::dequantized(size_t row) const {
  return oracle::dequantize(values, scale.present() ? scale : scales, row, first_col);
}

Activations draw_activations(Random &random, const Weights &matrix, size_t rows,
                             const Table &static_scale, int quantization) {
  const int dtype = matrix.operand;
  const size_t first_col = matrix.is_four_bit() ? 0 : matrix.first_col;
  Activations drawn(dtype, rows, matrix.cols, static_scale, quantization, first_col);
  drawn.values = normal_table(random, dtype, rows, matrix.cols, dtype == kE4m3 ? 100 : kLoud);
  if (drawn.scales.present()) {
    drawn.scales = scale_table(random, rows, drawn.scales.cols, kLoud / 100);
  }
  return drawn;
}

Verdict obeys_quantize(const Table &input, const Activations &got) {
  const Indices rows = range(0, input.rows);
  const auto inspect_scales = [&](size_t row, WrongCells &wrong) {
    const Values values = input.row(row);
    for (const Group &group : oracle::scale_groups(input.cols, got.quantization)) {
      const double want = oracle::scale_for(largest_in_group(values, group), got.quantization);
      if (!(std::abs(got.scales.at(row, group.index) - want) <= 3e-7 * want)) {
        wrong.add(row, group.index, got.scales.at(row, group.index), want);
      }
    }
  };
  const Verdict scales =
      got.scale.present()
          ? Verdict{}
          : inspect_rows(rows, 8 * input.cols, inspect_scales).verdict("quantize: scales");
  const auto exact = [&](size_t row) { return input.row(row); };
  return scales ? quantized_from("quantize", got, rows, 0, exact, kRoundedToNearest) : scales;
}

Verdict obeys_gemm(const Weights &matrix, const Weights *up, const Table &ids,
                   const Activations &input, const Activations &got, const Epilogue &epilogue) {
  const std::string what = up != nullptr         ? "gate/up gemm"
                           : epilogue.activation ? "ungated gemm"
                                                 : "plain gemm";
  Indices live;
  for (size_t route = 0; route < got.values.rows; ++route) {
    if (oracle::is_expert(ids.at(0, route), matrix.experts)) {
      live.push_back(route);
    } else if (!got.values.is_poison(route) ||
               (got.scales.present() && !got.scales.is_poison(route))) {
      return {text(what, " wrote the row of route ", route, ", which has no expert")};
    }
  }
  const auto exact = [&](size_t route) {
    const auto expert = static_cast<size_t>(ids.at(0, route));
    const size_t routes_per_row = got.values.rows / input.values.rows;
    const Values row = input.dequantized(route / routes_per_row);
    const double weight =
        epilogue.route_weights.present() ? epilogue.route_weights.at(0, route) : 1;
    if (up != nullptr) {
      return oracle::hidden(&matrix, *up, epilogue.activation.value_or(Activation{}), expert, row,
                            weight);
    }
    if (epilogue.weight_order == MOEKERN_WEIGHT_AFTER_BIAS) {
      Values weighed(matrix.rows);
      oracle::accumulate(weighed, weight, oracle::multiply(matrix, expert, row, 1));
      return weighed;
    }
    return epilogue.activation
               ? oracle::hidden(nullptr, matrix, *epilogue.activation, expert, row, weight)
               : oracle::multiply(matrix, expert, row, weight);
  };
  const size_t cost = matrix.rows * matrix.cols * (up != nullptr ? 2 : 1);
  const Bounds bounds = matrix.operand == kF32   ? kF32Bounds
                        : matrix.operand == kF16 ? kF16GemmBounds
                                                 : kGemmBounds;
  const auto judge = [&](const Indices &routes) {
    return got.values.dtype == kE4m3 ? quantized_from(what, got, routes, cost, exact, kAfterGemm)
                                     : close_to(what, got.values, routes, cost, exact, bounds);
  };
  Verdict verdict = judge(live);
  if (!verdict && affordable(live, cost).size() == live.size()) {
    verdict.problem += blame_experts(oracle::routes_by_expert(ids, matrix.experts), judge);
  }
  return verdict;
}

Verdict obeys_combine(const Terms &terms, const Table &got) {
  const size_t top_k = terms.weights.cols;
  const auto exact = [&](size_t token) {
    Values sum(got.cols);
    for (size_t route = token * top_k; route < (token + 1) * top_k; ++route) {
      const double weight = terms.weights.at(0, route);
      if (!terms.ids.present() || oracle::is_expert(terms.ids.at(0, route), terms.experts)) {
        oracle::accumulate(sum, weight, terms.input.row(route));
      } else if (oracle::is_expert(terms.ids.at(0, route),
                                   terms.experts + terms.identity_experts)) {
        oracle::accumulate(sum, weight, terms.identity_input.row(token));
      }
    }
    if (terms.shared.present()) {
      oracle::accumulate(sum,
                         terms.shared_weights.present() ? terms.shared_weights.at(0, token) : 1,
                         terms.shared.row(token));
    }
    return sum;
  };
  return close_to("combine", got, range(0, got.rows), 8 * top_k * got.cols, exact,
                  got.dtype == kF32   ? kF32Bounds
                  : got.dtype == kF16 ? kF16CombineBounds
                                      : kCombineBounds);
}

Bounds layer_bounds(int format, size_t width, size_t tokens, OracleInput input) {
  Bounds bounds = kF32Bounds;
  if (format != kF32) {
    bounds = format == kI8                 ? kEightBitBounds
             : format != kE4m3             ? kHalfLayerBounds
             : input == OracleInput::exact ? kFp8LayerBounds
                                           : kFp8HiddenBounds;
    const bool narrow = width < kWidthForRowBound;
    if (tokens < kTokensForBatchBound) {
      bounds.batch = bounds.row * (narrow ? kNarrowScatter : 1);
    }
    bounds.row = narrow ? kUnbounded : bounds.row;
  }
  return bounds;
}

Verdict obeys_layer(const Experts &experts, const Batch &batch, const Table &got) {
  const Weights &gate = experts.gate;
  return close_to(
      "layer", got, range(0, got.rows), 3 * batch.ids.cols * gate.rows * gate.cols,
      [&](size_t token) { return oracle::layer(experts, batch, token); },
      layer_bounds(gate.operand, gate.rows, got.rows, OracleInput::exact));
}

} // namespace test
