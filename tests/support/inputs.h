// Seeded inputs: activations, expert ids and weights.
#pragma once

#include "routing_recipe.h"
#include "weights.h"

#include <optional>
#include <string_view>

namespace test {

class Device;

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

// Each cell is one of those in the one row of `pool`.
Table table_from(Random &random, const Table &pool, size_t rows, size_t cols);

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

// moekern_activation on the host, with the same defaults.
struct Activation {
  int function = MOEKERN_ACTIVATION_SILU;
  float limit = 0, alpha = 0, up_offset = 0, softcap = 0, up_softcap = 0;

  bool operator==(const Activation &) const = default;
};

constexpr Activation kGptOss{.limit = 7, .alpha = 1.702F, .up_offset = 1};
constexpr Activation kSitu{.softcap = 4, .up_softcap = 25};

enum class Scaling {
  blocks,
  tensor,
  mixed, // one scale for gate, one per 128 rows for up, one per 128 columns for down
  channels,
};

// How a bank's weights are stored. PLAIN leaves that to the layer's format.
struct Coding {
  int encoding = MOEKERN_ENCODING_PLAIN;
  int scale_dtype = kF32;
  int quantization = MOEKERN_QUANTIZATION_GROUPS;
  size_t group = kGroup; // of int4 and int8
  bool zero_points = false;
  GlobalScales globals = GlobalScales::none;
  size_t first_channel = 0, first_input = 0; // where a shard starts in its blocks, along I and H
  bool for_e4m3 = false;                     // of four-bit weights
  bool eight_bit_inputs = false;             // of int8 and GGUF weights
  bool is_signed = false;                    // of int8 weights
  bool packs_blocks = false;                 // of int8 and GGUF weights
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
  Coding coding{};
  std::optional<Coding> down_coding{}; // if down has one of its own
};

struct Experts {
  Experts(Random &random, const Shape &shape, int format, const ExpertStyle &chosen = {});

  bool quantizes() const { return up.operand == kE4m3; }
  int down_quantization() const;
  void suit(const Device &device);
  bool has_plain_twin() const;
  // With plain weights that must give the same bits, if there are such; else a copy.
  Experts plain_twin() const;

  ExpertStyle style;
  Weights gate, up, down;              // ungated experts leave `gate` unused
  Table input_scale, down_input_scale; // [1, 1], or absent
};

constexpr int activation_dtype(int format) { return format == kE4m3 ? kBf16 : format; }

// What a layer is called with. Routed by `logits` if they are present.
struct Batch {
  Table input{}, logits{}, ids{}, weights{};
  Table input_scales{}, router_input{};
  TokenRouting routing{};
  int half = kBf16; // the output's dtype if the input is e4m3

  Batch select(const Indices &tokens) const;
};

Batch batch_with_logits(Random &random, const Shape &shape, int format, int logits_dtype = kF32);

// Routes that name no expert get NaN weights.
Batch batch_with_ids(Random &random, const Shape &shape, int format, Load load,
                     int ids_dtype = kI32);

} // namespace test
