// The choice of experts, by the rules of moekern_routing.
#include "kernels/arithmetic.h"
#include "kernels/cpu/formats.h"
#include "kernels/cpu/stages.h"
#include "moekern.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

namespace moekern::cpu {
namespace {

using Index = uint16_t; // of an expert or a group
template <class T> using PerExpert = std::array<T, MOEKERN_MAX_EXPERTS>;

float nan_to_lowest(float key) { return std::isnan(key) ? -kInfinity : key; }

template <class T> void read_logits(const T *row, std::span<float> logits) {
  std::transform(row, row + logits.size(), logits.begin(),
                 [](T logit) { return finite_logit(widen(logit)); });
}

void compute_scores(Score score, std::span<const float> logits, std::span<float> scores) {
  if (score == Score::sigmoid) {
    std::transform(logits.begin(), logits.end(), scores.begin(),
                   [](float logit) { return 1.0F / (1.0F + std::exp(-logit)); });
    return;
  }
  const float largest = *std::max_element(logits.begin(), logits.end());
  std::transform(logits.begin(), logits.end(), scores.begin(),
                 [&](float logit) { return std::exp(logit - largest); });
  // A running fp32 sum of thousands of terms would drift by many units in the last place.
  const auto sum = static_cast<float>(std::accumulate(scores.begin(), scores.end(), 0.0));
  for (float &value : scores) {
    value /= sum;
  }
}

// Moves the `count` indices with the largest keys to the front, best first, ties to the lower.
void rank(std::span<Index> indices, int count, const float *keys) {
  std::partial_sort(indices.begin(), indices.begin() + count, indices.end(), [&](Index a, Index b) {
    return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
  });
}

float group_key(GroupRank rule, std::span<const float> keys) {
  float first = -kInfinity;
  float second = -kInfinity;
  for (const float key : keys) {
    second = std::max(second, std::min(first, key));
    first = std::max(first, key);
  }
  return rule == GroupRank::max || keys.size() == 1 ? first : nan_to_lowest(first + second);
}

// Lists the experts of the best groups in `storage`.
std::span<Index> competitors(const Routing &routing, std::span<const float> keys, Index *storage) {
  const size_t group_size = keys.size() / routing.groups;
  std::iota(storage, storage + routing.groups, Index{0});
  if (routing.top_groups < routing.groups) {
    PerExpert<float> group_keys;
    for (int group = 0; group < routing.groups; ++group) {
      group_keys[group] =
          group_key(routing.group_rank, keys.subspan(group * group_size, group_size));
    }
    rank({storage, storage + routing.groups}, routing.top_groups, group_keys.data());
  }
  // Backwards, so that a group's experts replace only groups that are already expanded.
  for (int place = routing.top_groups - 1; place >= 0; --place) {
    std::iota(storage + place * group_size, storage + (place + 1) * group_size,
              static_cast<Index>(storage[place] * group_size));
  }
  return {storage, routing.top_groups * group_size};
}

void write_choice(const RouteCall &call, int token, std::span<const Index> winners,
                  std::span<const float> scores) {
  float sum = 0.0F;
  for (const Index expert : winners) {
    sum += scores[expert];
  }
  const float divisor = call.routing.renormalize == Renormalize::sum ? sum + kRenormalizeEpsilon : 1.0F;
  std::transform(winners.begin(), winners.end(), call.weights.row<float>(token),
                 [&](Index expert) { return scores[expert] / divisor * call.routing.scale; });
  if (call.ids.dtype == DType::i64) {
    std::copy(winners.begin(), winners.end(), call.ids.row<int64_t>(token));
  } else {
    std::copy(winners.begin(), winners.end(), call.ids.row<int32_t>(token));
  }
}

void route_token(const RouteCall &call, int token) {
  const Routing &routing = call.routing;
  PerExpert<float> key_storage;
  PerExpert<float> score_storage;
  PerExpert<Index> index_storage;
  const std::span<float> keys(key_storage.data(), call.logits.cols);
  const std::span<float> scores(score_storage.data(), call.logits.cols);

  if (call.logits.dtype == DType::f32) {
    read_logits(call.logits.row<const float>(token), keys);
  } else if (call.logits.dtype == DType::bf16) {
    read_logits(call.logits.row<const Bf16>(token), keys);
  } else {
    read_logits(call.logits.row<const F16>(token), keys);
  }
  compute_scores(routing.score, keys, scores);
  if (routing.bias != nullptr) {
    std::transform(scores.begin(), scores.end(), routing.bias, keys.begin(),
                   [](float score, float bias) { return nan_to_lowest(score + bias); });
  } else if (routing.groups > 1) {
    std::copy(scores.begin(), scores.end(), keys.begin());
  }

  const std::span<Index> experts = competitors(routing, keys, index_storage.data());
  rank(experts, routing.top_k, keys.data());
  write_choice(call, token, experts.first(routing.top_k), scores);
}

} // namespace

void route(const Machine &machine, const RouteCall &call) {
  constexpr int64_t kCostPerLogit = 32; // an exponential and a share of the sort
  machine.pool.for_each_row(call.logits.rows, kCostPerLogit * call.logits.cols,
                            [&](int token) { route_token(call, token); });
}

} // namespace moekern::cpu
