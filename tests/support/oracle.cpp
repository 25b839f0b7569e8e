#include "oracle.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>

namespace test::oracle {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

struct Candidate {
  double key;
  double doubt; // how far fp32 arithmetic may move the key
  size_t index;
};

// Keeps the best `count`, best first. Returns whether their choice or order is in doubt.
bool keep_best(std::vector<Candidate> &candidates, size_t count) {
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::key);
  bool close_call = false;
  for (size_t rank = 0; rank < count; ++rank) {
    const Candidate &winner = candidates[rank];
    const auto next = std::ranges::find_if(
        candidates, [&](const Candidate &other) { return other.key < winner.key; });
    close_call |= next != candidates.end() && winner.key - next->key < winner.doubt + next->doubt;
  }
  candidates.resize(count);
  return close_call;
}

Values score(int function, const Values &logits) {
  Values scores;
  const double largest = std::ranges::max(logits);
  for (const double logit : logits) {
    scores.push_back(function == MOEKERN_SCORE_SIGMOID ? 1 / (1 + std::exp(-logit))
                                                       : std::exp(logit - largest));
  }
  if (function == MOEKERN_SCORE_SOFTMAX) {
    const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (double &share : scores) {
      share /= sum;
    }
  }
  return scores;
}

bool drop_losing_groups(const Recipe &recipe, std::vector<Candidate> &experts) {
  const size_t size = experts.size() / static_cast<size_t>(recipe.groups);
  const size_t counted = recipe.group_rank == MOEKERN_GROUP_RANK_MAX || size == 1 ? 1 : 2;
  std::vector<Candidate> groups;
  for (size_t first = 0; first < experts.size(); first += size) {
    const auto run = std::span(experts).subspan(first, size);
    std::vector<Candidate> members(run.begin(), run.end());
    keep_best(members, counted);
    Candidate &group = groups.emplace_back(Candidate{0, 0, first / size});
    for (const Candidate &member : members) {
      group.key += member.key;
      group.doubt += member.doubt;
    }
  }
  const bool close_call = keep_best(groups, static_cast<size_t>(recipe.top_groups));
  std::erase_if(experts, [&](const Candidate &expert) {
    return std::ranges::count(groups, expert.index / size, &Candidate::index) == 0;
  });
  return close_call;
}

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

Choice route(const Router &router, Values logits) {
  const Recipe &recipe = router.recipe;
  for (double &logit : logits) {
    logit = std::isnan(logit) ? -FLT_MAX : std::clamp<double>(logit, -FLT_MAX, FLT_MAX);
  }
  Choice choice{.scores = score(recipe.score, logits), .ids = {}};
  std::vector<Candidate> experts;
  for (size_t expert = 0; expert < logits.size(); ++expert) {
    const double bias = router.bias.present() ? router.bias.at(0, expert) : 0;
    const double key = choice.scores[expert] + bias;
    if (!router.bias.present() && recipe.groups <= 1) {
      experts.push_back({logits[expert], 0, expert});
    } else if (std::isfinite(key)) {
      experts.push_back({key, 2e-6 * (choice.scores[expert] + std::abs(bias)) + FLT_MIN, expert});
    } else {
      experts.push_back({std::isnan(key) ? kMinusInfinity : key, 0, expert});
    }
  }
  if (recipe.groups > 1 && recipe.top_groups > 0) {
    choice.close_call = drop_losing_groups(recipe, experts);
  }
  choice.close_call |= keep_best(experts, router.top_k);
  for (const Candidate &winner : experts) {
    choice.ids.push_back(winner.index);
  }
  return choice;
}

Values route_weights(const Recipe &recipe, const Values &scores, const Indices &ids) {
  double sum = 1e-20;
  for (const size_t id : ids) {
    sum += scores.at(id);
  }
  const double divisor = recipe.renormalize == MOEKERN_RENORMALIZE_SUM ? sum : 1;
  Values weights;
  for (const size_t id : ids) {
    weights.push_back(scores[id] / divisor * (recipe.scale == 0 ? 1 : recipe.scale));
  }
  return weights;
}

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
