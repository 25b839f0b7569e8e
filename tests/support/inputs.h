// Seeded inputs: activations, expert ids and weights.
#pragma once

#include "routing_recipe.h"

#include <string_view>

namespace test {

// SplitMix64, with its own distributions so that every standard library gives the same data.
class Random {
public:
  explicit Random(uint64_t seed) : state_(seed) {}
  explicit Random(std::string_view seed);

  uint64_t bits() {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return mixed ^ (mixed >> 31);
  }
  size_t below(size_t limit) { return bits() % limit; }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  double normal();
  Indices permutation(size_t count);

private:
  uint64_t state_;
};

Table normal_table(Random &random, int dtype, size_t rows, size_t cols, double deviation = 1);

// f32 values around `typical` that span a factor of eight, so that a misplaced one shows.
Table scale_table(Random &random, size_t rows, size_t cols, double typical);

struct Shape {
  size_t tokens, experts, top_k, hidden = 0, width = 0;

  size_t routes() const { return tokens * top_k; }
  size_t multiplies_per_token() const { return 3 * top_k * hidden * width; }
};

enum class Load {
  uniform,
  skewed,    // a few experts get most routes, and many get none
  same,      // every token picks the last k experts
  single,    // every route goes to one expert, so ids repeat within a token
  staircase, // expert e gets about 8 (e + 1) routes, and the last one all that remain
  wild,      // a third of the ids, and all of every fifth token's, name no expert
  none,      // no id names an expert
};

Table make_ids(Random &random, const Shape &shape, Load load, int dtype = kI32);

// The e4m3 weights that share a scale.
struct ScaleBlock {
  size_t rows = kGroup, cols = kGroup;
};

// One matrix per expert. Each row is a window on a small pool of normal values, so that a
// gigabyte of weights costs no host memory and no time to draw.
class Weights {
public:
  Weights(Random &random, int element, size_t expert_count, size_t row_count, size_t col_count,
          ScaleBlock scale_block = {}, int bias_dtype = MOEKERN_DTYPE_NONE);

  std::span<const uint8_t> raw(size_t expert, size_t row) const;
  std::span<const double> unscaled(size_t expert, size_t row) const;
  double scale(size_t expert, size_t row, size_t col) const;
  // Copies of the chosen experts, which may repeat.
  Weights select(const Indices &chosen) const;

  int dtype;
  size_t experts, rows, cols;
  ScaleBlock block;
  Table scales; // with e4m3: [experts * row blocks, column blocks]
  Table bias;   // [experts, rows], or absent

private:
  size_t window(size_t expert, size_t row) const;

  Indices seeds_; // of each expert
  Table pool_;
  Values decoded_pool_;
};

// moekern_activation on the host, with the same defaults.
struct Activation {
  int function = MOEKERN_ACTIVATION_SILU;
  float limit = 0, alpha = 0, up_offset = 0;

  bool operator==(const Activation &) const = default;
};

constexpr Activation kGptOss{.limit = 7, .alpha = 1.702F, .up_offset = 1};

enum class Scaling {
  blocks,
  tensor,
  mixed, // one scale for gate, one per 128 rows for up, one per 128 columns for down
};

// Inputs this large reach the limits of an activation, and now and then those of a static scale.
constexpr double kLoud = 3;

// Scales count only with e4m3 weights.
struct ExpertStyle {
  Activation activation{};
  bool gated = true;
  int bias = MOEKERN_DTYPE_NONE;
  Scaling scaling = Scaling::blocks;
  bool static_input = false, static_down_input = false;
};

struct Experts {
  Experts(Random &random, const Shape &shape, int format, const ExpertStyle &chosen = {});

  ExpertStyle style;
  Weights gate, up, down;              // ungated experts leave `gate` unused
  Table input_scale, down_input_scale; // [1, 1], or absent
};

constexpr int activation_dtype(int format) { return format == kF32 ? kF32 : kBf16; }

// What a layer is called with. Routed by `logits` if they are present.
struct Batch {
  Table input{}, logits{}, ids{}, weights{};
  Table input_scales{}, router_input{};
  TokenRouting routing{};

  Batch select(const Indices &tokens) const;
};

Batch batch_with_logits(Random &random, const Shape &shape, int format, int logits_dtype = kF32);

// Routes that name no expert get NaN weights.
Batch batch_with_ids(Random &random, const Shape &shape, int format, Load load,
                     int ids_dtype = kI32);

} // namespace test
