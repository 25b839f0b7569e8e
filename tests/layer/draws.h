// Layers drawn at random from all that the header allows, at sizes that the oracle can afford.
#pragma once

#include "formats/codings.h"
#include "support/mixture.h"

#include <algorithm>
#include <cmath>

namespace test {

class Dice : public Random {
public:
  using Random::Random;

  bool one_in(size_t odds) { return below(odds) == 0; }
  template <class Value> Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }
  // Each doubling is as likely as the next.
  size_t spread(size_t least, size_t most) {
    const double ratio = static_cast<double>(most + 1) / static_cast<double>(least);
    return static_cast<size_t>(static_cast<double>(least) * std::pow(ratio, uniform()));
  }
};

inline Activation draw_activation(Dice &dice, bool gated) {
  const int function = dice.pick({kSilu, kSilu, kGeluTanh, kGelu, kRelu, kRelu2, kCappedSilu});
  return {function, dice.pick({0.0F, 4.0F, 7.0F}),
          function == kSilu ? dice.pick({0.0F, 0.5F, 1.702F}) : 0,
          gated ? dice.pick({0.0F, 0.0F, 1.0F}) : 0};
}

class DrawnLayer {
public:
  DrawnLayer(Dice &dice, bool runs_f32) : dice_(dice) {
    format = runs_f32 && dice.one_in(12) ? kF32 : dice.pick({kBf16, kBf16, kF16});
    // Kernels are built with and without recipes, and the plain builds take little else.
    const bool is_plain = dice.one_in(3);
    draw_banks(is_plain);
    draw_features(is_plain);
    draw_sizes();
    draw_routing(is_plain);
  }

  std::string description;
  LayerRecipe recipe{"drawn"};
  Geometry geometry{};
  int format;

private:
  static constexpr size_t kMostWeights = 3'000'000;
  static constexpr size_t kMostWork = 40'000'000; // in the oracle's multiplications

  static bool quantizes(const BankRecipe &bank) {
    const Coding &coding = bank.style.coding;
    return coding.encoding == kScaled && coding.quantization != kUnquantized;
  }

  NamedStyle draw_coding(bool is_plain) {
    if (format == kF32 || dice_.one_in(4)) {
      return {"plain", {}};
    }
    if (dice_.one_in(is_plain ? 2 : 6)) {
      return {"fp8", fp8(kByGroups)};
    }
    const Styles &styles =
        *dice_.pick({&kFp4Styles, &kFp4Styles, &kInt4Styles, &kCutInt4Styles, &kWidenedFp8Styles,
                     &kQuantizedFp8Styles, &kIntegerBlockStyles, &kPackedBlockStyles});
    const NamedStyle &named = styles[dice_.below(styles.size())];
    const int encoding = named.style.coding.encoding;
    const GgufType *type = gguf_type(encoding);
    unit_ = std::max<size_t>(unit_, type != nullptr                     ? type->cols
                                    : encoding == MOEKERN_ENCODING_INT8 ? 32
                                                                        : 0);
    return named;
  }

  BankRecipe draw_bank(const NamedStyle &coding, bool is_plain) {
    BankRecipe bank{coding.style, layout_in_turn(dice_.bits()), dice_.pick<size_t>({1, 1, 1, 2})};
    ExpertStyle &style = bank.style;
    if (!is_plain) {
      style.gated = !dice_.one_in(5);
      const bool starts_narrow = quantizes(bank) && style.coding.first_channel > kGroup / 2;
      if (!starts_narrow && dice_.one_in(2)) { // see is_wide_enough
        style.activation = draw_activation(dice_, style.gated);
      }
      style.bias = dice_.one_in(4) ? dice_.pick({kF32, kBf16, kF16}) : MOEKERN_DTYPE_NONE;
      style.static_input = dice_.one_in(5);
      style.static_down_input = dice_.one_in(5);
    }
    description += text("{", style.coding.packs_blocks ? "packed " : "", coding.name,
                        style.gated ? "" : ", ungated", ", function ", style.activation.function,
                        ", bias ", style.bias, ", layout ", static_cast<int>(bank.layout),
                        ", blocks ", bank.blocks, "} ");
    return bank;
  }

  void draw_banks(bool is_plain) {
    const NamedStyle usual = draw_coding(is_plain);
    const auto next = [&] {
      return draw_bank(dice_.one_in(3) ? draw_coding(false) : usual, false);
    };
    recipe.banks = {draw_bank(usual, is_plain)};
    while (!is_plain && recipe.banks.size() < MOEKERN_MAX_BANKS && dice_.one_in(4)) {
      recipe.banks.push_back(next());
    }
    all_banks_ = recipe.banks;
    if (!is_plain && dice_.one_in(3)) {
      description += "shared ";
      recipe.shared = all_banks_.emplace_back(next());
    }
  }

  void maybe(unsigned feature, size_t odds, bool allowed = true) {
    recipe.features |= allowed && dice_.one_in(odds) ? feature : 0;
  }

  void draw_features(bool is_plain) {
    maybe(kPadded, 2);
    maybe(kByIds, 3);
    const bool routes = !recipe.has(kByIds);
    maybe(kRouter, 3, routes);
    for (const unsigned option : {kRouterBias, kF32Router, kRouterInput, kOddRouterInput}) {
      maybe(option, 4, recipe.has(kRouter));
    }
    maybe(kTypes, 5, routes && !is_plain);
    maybe(kNoTypesGiven, 3, recipe.has(kTypes));
    maybe(kTypesReversed, 2, recipe.has(kTypes));
    maybe(kMaskedScores, 5, routes && !is_plain);
    maybe(kExpertMap, 4, !is_plain);
    maybe(kIdentityExperts, 5, !is_plain);
    maybe(kInputWeighting, 5, !is_plain && !recipe.has(kIdentityExperts));
    maybe(kSharedGate, 2, recipe.shared.has_value());
    const auto takes_fp8 = [&](const BankRecipe &bank) {
      return quantizes(bank) && bank.style.static_input == all_banks_[0].style.static_input;
    };
    maybe(kFp8Input, 3,
          std::ranges::all_of(all_banks_, takes_fp8) &&
              !recipe.has(kSharedGate | kIdentityExperts));
    maybe(kRouterInput, 1, recipe.has(kFp8Input) && recipe.has(kRouter));
    maybe(kTokenScales, 2, recipe.has(kFp8Input));
  }

  // A rectifier may leave a few channels with nothing but a value near zero, which no relative
  // bound fits. So rows, and groups that share a scale, are then wide.
  bool is_wide_enough(const BankRecipe &bank) const {
    const size_t width = bank.blocks * geometry.block + geometry.tail;
    const std::vector<Group> groups =
        quantizes(bank) ? groups_of(width, kGroup, bank.style.coding.first_channel)
                        : groups_of(width, width);
    return bank.style.activation == Activation{} ||
           std::ranges::all_of(groups,
                               [](const Group &group) { return group.last - group.first >= 48; });
  }

  bool is_affordable() const {
    size_t width = 0;
    size_t weight_cost = 1;
    for (const BankRecipe &bank : all_banks_) {
      width = std::max(width, bank.blocks * geometry.block + geometry.tail);
      const bool dequantizes =
          bank.style.coding.encoding != MOEKERN_ENCODING_PLAIN && !quantizes(bank);
      weight_cost = std::max<size_t>(weight_cost, dequantizes ? 4 : 1);
    }
    const size_t experts = 8 * geometry.eighth;
    const size_t expert_size = 3 * geometry.hidden * width;
    const size_t route_work = expert_size + 80 * (geometry.hidden + width);
    const bool is_least =
        geometry.eighth == 1 && std::max(geometry.hidden, geometry.block) == unit_;
    return (is_least || experts * expert_size * weight_cost <= kMostWeights) &&
           geometry.tokens * ((recipe.top_k + 1) * route_work + 400 * experts) <= kMostWork;
  }

  // Rows of whole scale blocks are what the decode kernel takes. Wishes that prove too dear, or
  // that a cut block rules out, are dropped.
  void draw_sizes() {
    const bool wants_blocks = dice_.one_in(3);
    const bool wants_tall_tiles = dice_.one_in(4);
    for (size_t attempt = 0;; ++attempt) {
      const size_t step = std::max(unit_, wants_blocks && attempt < 200 ? kGroup : 0);
      geometry = {.tokens = dice_.spread(16, 5000),
                  .eighth = dice_.one_in(2) ? 1 : dice_.spread(1, 256),
                  .hidden = step * dice_.spread(1, 3072 / step),
                  .block = step * dice_.spread(1, 768 / step),
                  .tail = step * dice_.below(step >= kGroup ? 1 : 4)};
      recipe.top_k = dice_.spread(1, geometry.eighth > 64 ? 8 : MOEKERN_MAX_TOP_K);
      const bool is_tall = geometry.tokens * recipe.top_k >= 8 * geometry.eighth * 64;
      if (is_affordable() && (is_tall || !wants_tall_tiles || attempt > 100) &&
          std::ranges::all_of(all_banks_,
                              [&](const BankRecipe &bank) { return is_wide_enough(bank); })) {
        return;
      }
    }
  }

  void draw_routing(bool is_plain) {
    Recipe &routing = recipe.routing;
    routing.score = is_plain || dice_.one_in(2) ? dice_.pick<int>({MOEKERN_SCORE_SOFTMAX, kSigmoid})
                                                : dice_.pick({kSoftplus, kMixer, kGiven, kSigmoid});
    // Given scores have both signs, and their sum may all but cancel.
    routing.renormalize = routing.score == kGiven || dice_.one_in(4) ? kRaw
                          : !is_plain && dice_.one_in(4)             ? kFloored
                                                                     : MOEKERN_RENORMALIZE_SUM;
    routing.scale = dice_.pick({0.0F, 0.0F, 2.5F});
    routing.index_dtype = dice_.pick({kI32, kI32, kU32, kI64});
    routing.wild_indices = dice_.one_in(3);
    if (!is_plain) {
      routing.expert_scales = dice_.one_in(5);
      routing.load = dice_.one_in(3);
      routing.replicas = !recipe.has(kByIds) && dice_.one_in(5) ? 1 + dice_.below(4) : 0;
    }
    size_t competing =
        geometry.eighth * (8 + (recipe.has(kIdentityExperts) ? 4 : 0) +
                           (recipe.has(kExpertMap) ? 4 : 0) - (routing.replicas > 0 ? 2 : 0));
    competing /= recipe.has(kTypes) ? 4 : 1;
    if (routing.score == kMixer) {
      routing.sparsemixer_epsilon = dice_.pick({0.01F, 0.2F});
    } else if (!is_plain && routing.score != kGiven && !recipe.has(kTypes) && dice_.one_in(6)) {
      routing.vocabulary = dice_.spread(1, 100);
    } else {
      competing = draw_contest(competing, is_plain);
    }
    recipe.top_k = recipe.has(kByIds) ? recipe.top_k : std::min(recipe.top_k, competing);
    description +=
        text(name_of(format), ", T ", geometry.tokens, ", k ", recipe.top_k, ", E ",
             8 * geometry.eighth, ", H ", geometry.hidden, ", I blocks * ", geometry.block, " + ",
             geometry.tail, ", features 0x", std::hex, recipe.features, std::dec, ", score ",
             routing.score, ", groups ", routing.groups, ", replicas ", routing.replicas);
  }

  // Bias, keys, groups and ties. Gives how many of `experts` then compete.
  size_t draw_contest(size_t experts, bool is_plain) {
    Recipe &routing = recipe.routing;
    routing.bias_deviation = dice_.pick({0.0, 0.0, 0.1});
    routing.keys = routing.score == kGiven && routing.bias_deviation == 0 && dice_.one_in(2);
    if (!recipe.has(kTypes) && dice_.one_in(3)) {
      const size_t groups = dice_.pick<size_t>({2, geometry.eighth, 2 * geometry.eighth});
      const size_t kept = 1 + dice_.below(groups);
      routing.groups = groups;
      routing.top_groups = kept;
      routing.group_rank = dice_.pick<int>({MOEKERN_GROUP_RANK_TOP2_SUM, kByMax});
      return experts / groups * kept;
    }
    if (!is_plain && recipe.top_k == 1 && routing.bias_deviation == 0 && !routing.keys) {
      routing.ties = dice_.pick<int>({MOEKERN_TIES_LOWER, kHigher});
    }
    return experts;
  }

  Dice &dice_;
  std::vector<BankRecipe> all_banks_; // the shared one too
  size_t unit_ = 16;                  // of its sides, which the formats ask for
};

} // namespace test
