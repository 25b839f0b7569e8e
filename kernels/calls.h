// What src/ hands to a back end: checked arguments, as plain data that device code can take too.
#pragma once

#include "kernels/activations.h"
#include "kernels/formats/format.h"

#include <algorithm>
#include <array>

namespace moekern {

// One [rows, cols] matrix per expert. The dtype of packed ones is u8, and `row_stride`
// is the distance of their panels.
struct Matrix {
  const void *data = nullptr;
  DType dtype = DType::none;
  int experts = 0;
  int rows = 0;
  int cols = 0;
  int64_t expert_stride = 0; // in elements, and never zero
  int64_t row_stride = 0;
  Format format{};
  // Float or e8m0. Scaled weights have a row of them for each kScaleBlock rows, unless their scales
  // are per channel: those are `factors`. int8 and MXFP8 have one for each row and `group` columns.
  Table scales{};
  int scale_col_stride = 0; // 1, or 0 if one scale serves all columns
  int first_row = 0;        // within the first block of `scales`; multiples of 16
  int first_col = 0;
  int overflow_entries = 0; // that each expert of lossless weights has room for
  // A row's result is (sum * factor) * route weight + bias.
  Table factors{};               // float or e8m0
  Table bias{};                  // float
  bool settled = false;          // as MOEKERN_CONTENTS_SETTLED
  bool eight_bit_inputs = false; // of integer blocks
  int group = 0;

  constexpr bool present() const { return dtype != DType::none; }
};

enum class Score : int {
  softmax = MOEKERN_SCORE_SOFTMAX,
  sigmoid = MOEKERN_SCORE_SIGMOID,
  sqrt_softplus = MOEKERN_SCORE_SQRT_SOFTPLUS,
  sparsemixer = MOEKERN_SCORE_SPARSEMIXER,
  given = MOEKERN_SCORE_GIVEN,
};
enum class GroupRank : int { top2_sum = MOEKERN_GROUP_RANK_TOP2_SUM, max = MOEKERN_GROUP_RANK_MAX };
enum class Renormalize : int {
  sum = MOEKERN_RENORMALIZE_SUM,
  off = MOEKERN_RENORMALIZE_OFF,
  floored = MOEKERN_RENORMALIZE_FLOORED,
};

constexpr float kRenormalizeEpsilon = 1e-20F;
constexpr float kRenormalizeFloor = 1e-12F;

struct ExpertRange {
  int first = 0;
  int count = 0;
};

// Defaults are filled in. The rules are those of moekern_routing.
struct Routing {
  const float *bias = nullptr;
  int top_k = 0; // 0 in a layer that has no routing
  Score score = Score::softmax;
  int groups = 1;
  int top_groups = 1;
  GroupRank group_rank = GroupRank::top2_sum;
  Renormalize renormalize = Renormalize::sum;
  float scale = 1.0F;
  bool higher_wins_ties = false;
  bool ranks_by_logit = false;
  float sparsemixer_epsilon = 0.0F;
  float renormalize_epsilon = kRenormalizeEpsilon;
  float logit_scale = 1.0F;
  float logit_softcap = 0.0F;
  int types = 0;
  // In host memory, for as long as the call or the layer.
  const moekern_expert_range *type_ranges = nullptr;
  const float *expert_scales = nullptr;
  Rows token_table{}, replica_slots{}, replica_counts{}, load{};

  constexpr ExpertRange range_of(int type) const {
    return {static_cast<int>(type_ranges[type].first), static_cast<int>(type_ranges[type].count)};
  }
};

// As moekern_token_routing.
struct TokenRouting {
  Rows keys, types, token_ids, masked_scores;
  int first_row = 0; // in the caller's batch, which the choice of replicas goes by
  uint32_t replica_offset = 0;

  constexpr TokenRouting slice(int first, int count) const {
    return {
        keys.slice(first, count),          types.slice(first, count), token_ids.slice(first, count),
        masked_scores.slice(first, count), first_row + first,         replica_offset};
  }
};

constexpr int kNoExpert = -1;
constexpr int kIdentityExpert = -2;

constexpr bool is_expert(int64_t id, int experts) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(experts);
}

// What ids mean.
struct ExpertIds {
  int experts = 0;
  int identity_experts = 0;
  const int32_t *map = nullptr;
  int map_length = 0;

  // An expert below `experts`, kIdentityExpert or kNoExpert.
  constexpr int resolve(int64_t id) const {
    if (map != nullptr) {
      id = id >= 0 && id < map_length ? map[id] : kNoExpert;
    }
    if (is_expert(id, experts)) {
      return static_cast<int>(id);
    }
    return id >= 0 && id < experts + identity_experts ? kIdentityExpert : kNoExpert;
  }
};

struct Alignment {
  int32_t *sorted_ids = nullptr;
  int32_t *block_experts = nullptr;
  int32_t *padded_count = nullptr;
  int sorted_length = 0;
  int block_count = 0; // at least ceil(sorted_length / block_size)
  int block_size = 0;
};

// What an alignment's block_experts holds.
struct BlockLabels {
  const int32_t *map = nullptr; // an entry for each expert
  int tail = -1;                // or 0

  constexpr int of(int expert) const { return map != nullptr ? map[expert] : expert; }
  constexpr int of_tail(int experts) const {
    return map != nullptr ? map[tail < 0 ? experts - 1 : 0] : tail;
  }
};

struct RouteCall {
  Routing routing;
  Rows logits, ids, weights;
  TokenRouting tokens{};
};

// Either `ids` is present, or `counts` with `capacity`.
struct AlignCall {
  Rows ids;
  ExpertIds meaning; // routes are sorted by what their ids resolve to, if that is an expert
  Alignment alignment;
  BlockLabels labels{};
  Rows counts{};
  int capacity = 0;
};

// Here and below, a static `*scale` is one value, given in place of the `*scales`. Those have a
// column for each group, or just one.
struct QuantizeCall {
  Rows input, output, scales;
  const float *scale = nullptr;
  Quantization quantization = Quantization::groups; // never none, and ignored with `scale`
};

// Between f32 and 16 bits. A row of the output may start where that of the input does.
struct ConvertCall {
  Rows input, output;
};

// Groups of the input start `first_col` columns early, and those of the output `first_row`.
struct GemmCall {
  Matrix matrix, up;   // of one format, first_row and first_col
  Alignment alignment; // its device values are not checked: they may be anything
  Rows input, input_scales, output, output_scales;
  int routes_per_row = 1;
  Activation activation{}; // present if `up` is
  const float *input_scale = nullptr;
  const float *output_scale = nullptr;
  Rows route_weights{};
  bool weighs_after_bias = false;                   // only without an activation
  Quantization quantization = Quantization::groups; // of `output_scales`; or power_of_two
};

// In a layer on the CPU, `output` and `identity_input` may be f32 although the rest is half.
struct CombineCall {
  Rows input, weights, ids, output;
  ExpertIds meaning{}; // used with `ids`
  Rows identity_input{}, shared{}, shared_weights{};
  bool weighs = true; // if not, the experts have applied their routes' weights

  // `source` is kIdentityExpert, or an expert or a row.
  constexpr bool weighs_term(int source) const { return weighs || source == kIdentityExpert; }
};

struct Norm {
  const float *weights = nullptr; // null means 1
  int64_t expert_stride = 0;      // 0 if one row serves all
  float epsilon = 0.0F;           // 0 if there is no norm
  bool weighs_first = false;

  constexpr bool present() const { return epsilon != 0.0F; }
};

// In place. With `ids` there is a row for each route, and only those of one bank's experts change.
struct NormCall {
  Norm norm;
  Rows rows;
  Rows ids{};
  ExpertIds meaning{};
  int first_expert = 0;
  int experts = 1;

  constexpr int count() const { return ids.present() ? ids.rows * ids.cols : rows.rows; }
  // Within the bank, or negative.
  constexpr int expert_of(int route) const {
    if (!ids.present()) {
      return 0;
    }
    const int expert = meaning.resolve(ids.index(route / ids.cols, route % ids.cols));
    return is_expert(expert - first_expert, experts) ? expert - first_expert : kNoExpert;
  }
  constexpr float weight(int expert, int channel) const {
    return norm.weights != nullptr ? norm.weights[expert * norm.expert_stride + channel] : 1.0F;
  }
};

struct PositionScaling {
  Rows positions; // absent if there is no scaling
  int columns = 0;
  int period = 1;
  float scale = 0.0F;
};

// The matrices have one expert and at most one scale. Nothing is aligned beyond its elements.
struct LinearCall {
  Matrix matrix, up;
  Activation activation; // present if `up` is
  Rows input, output;
  const float *input_scale = nullptr; // null means 1, for both
  const float *output_scale = nullptr;
  PositionScaling scaling{};
};

// destination[e][c][r] = source[e][r][c]. The views are those of expert 0.
struct RepackCall {
  Rows source, destination;
  int experts = 0;
  int64_t source_expert_stride = 0;
  int64_t destination_expert_stride = 0;
};

// The tensors are the checkpoint's, as `encoding` describes them. e8m0 scales may arrive as u8.
struct PackCall {
  Encoding encoding{};
  Table values, scales, zero_points;
  int group = 0;     // column c is in group (first_col + c) / group
  int first_col = 0; // a multiple of 32, as `group` is for int4 unless it holds all columns
  Matrix packed;     // its data is written
};

// A bank's two GEMMs. Gate/up ends with the activation.
constexpr int kGateUp = 0;
constexpr int kDown = 1;
constexpr int kPasses = 2;

// Gate and up are as in a GemmCall. Up's first_row is down's first_col, and their others are 0.
struct Bank {
  Matrix gate, up, down; // `gate` is absent if the experts are ungated
  Activation activation;
  ActivationFormat input{};      // of gate and up
  ActivationFormat down_input{}; // quantised only if `input` is
  Norm norm{};                   // of down's output

  constexpr bool present() const { return up.present(); }
  constexpr bool quantizes() const { return input.quantized(); }
  constexpr std::array<Mainloop, kPasses> mainloops() const {
    return {mainloop_of(up.format.layout, input.type),
            mainloop_of(down.format.layout, down_input.type)};
  }
};

constexpr int kMostRoutedBanks = MOEKERN_MAX_BANKS;
constexpr int kSharedBank = kMostRoutedBanks; // the index of the shared expert among banks
constexpr int kMostBanks = kMostRoutedBanks + 1;

struct LayerSpec {
  std::array<Bank, kMostRoutedBanks> banks{};
  int bank_count = 0;
  Bank shared{};
  const void *shared_gate = nullptr; // [hidden], of `dtype`
  Matrix router{};
  Routing routing{};
  int logit_count = 0; // the routing's E
  ExpertIds meaning{}; // its `experts` are those of all banks
  bool weighs_input = false;
  DType dtype = DType::none; // that the experts work in; none if that may be bf16 or f16
  int ranks = 1;
  int outer_hidden = 0; // the callers' H, if the banks work in a latent space

  // What ids mean to an exchange.
  constexpr ExpertIds meaning_on_all_ranks() const {
    return {meaning.experts * ranks, meaning.identity_experts, meaning.map, meaning.map_length};
  }
  // What the experts work in when a call has this output. Only an f32 one can differ from it.
  constexpr DType working_dtype(DType output) const {
    return dtype != DType::none ? dtype : output == DType::f32 ? DType::bf16 : output;
  }
  constexpr bool normalizes() const {
    return std::ranges::any_of(banks, &Norm::present, &Bank::norm) || shared.norm.present();
  }
  // An expert's output may lie past f16's range although its weighted share does not. So in f16,
  // down applies the weight before it rounds, for a gated shared expert too. A norm would undo
  // that.
  constexpr bool down_weighs(DType output) const { return output == DType::f16 && !normalizes(); }
  constexpr bool combine_weighs(DType output) const {
    return !weighs_input && !down_weighs(output);
  }
  constexpr int hidden() const { return banks[0].up.cols; }
  constexpr const Bank &bank(int index) const {
    return index == kSharedBank ? shared : banks[index];
  }
};

// One of `logits`, `ids` with `weights`, and `router_input` is present. `output` may be `input` or
// `router_input`. An e4m3 `input` has `input_scales` or every bank has an input_scale, never both.
struct LayerCall {
  Rows input, output, logits, ids, weights;
  Rows router_input{}, input_scales{};
  TokenRouting tokens{};
  Rows chosen_ids{}, chosen_weights{}; // written; either may be absent, and both are with `ids`

  constexpr int top_k(const Routing &routing) const {
    return ids.present() ? ids.cols : routing.top_k;
  }
  // Where the routing writes: into the caller's rows, or else into `scratch`.
  constexpr Rows ids_or(const Rows &scratch) const {
    return chosen_ids.present() ? chosen_ids : scratch;
  }
  constexpr Rows weights_or(const Rows &scratch) const {
    return chosen_weights.present() ? chosen_weights : scratch;
  }
  constexpr LayerCall slice(int first, int count) const {
    return {input.slice(first, count),        output.slice(first, count),
            logits.slice(first, count),       ids.slice(first, count),
            weights.slice(first, count),      router_input.slice(first, count),
            input_scales.slice(first, count), tokens.slice(first, count),
            chosen_ids.slice(first, count),   chosen_weights.slice(first, count)};
  }
};

} // namespace moekern
