// Layers with every option of moekern_layer_options: their seeded host data, and their oracle.
#pragma once

#include "contract.h"
#include "model.h"

namespace test {

struct BankRecipe {
  ExpertStyle style{};
  Layout layout = Layout::gate_first;
  size_t blocks = 1;         // its width, in the geometry's blocks
  bool other_format = false; // bf16 for fp8, and fp8 for bf16; without a coding
};

enum Feature : unsigned {
  kByIds = 1U << 0, // with some that name no expert, and no routing
  kRouter = 1U << 1,
  kRouterBias = 1U << 2,
  kF32Router = 1U << 3,
  kRouterInput = 1U << 4,
  kOddRouterInput = 1U << 5, // of a width of its own
  kTypes = 1U << 6,          // one for each bank, and at least two
  kMaskedScores = 1U << 7,
  kExpertMap = 1U << 8,
  kIdentityExperts = 1U << 9,
  kInputWeighting = 1U << 10,
  kSharedGate = 1U << 11,
  kFp8Input = 1U << 12, // where all weights are fp8
  kPadded = 1U << 13,
  kNoTypesGiven = 1U << 14, // with kTypes: calls bring none, so every token is of type 0
  kTypesReversed = 1U << 15,
  kTokenScales = 1U << 16, // with kFp8Input: one scale for each token
};

struct LayerRecipe {
  const char *name;
  size_t top_k = 2;
  unsigned features = 0;
  Recipe routing{};
  std::vector<BankRecipe> banks{BankRecipe{}};
  std::optional<BankRecipe> shared{};

  bool has(unsigned any_of) const { return (features & any_of) != 0; }
};

// The sizes that a recipe is run at. Banks hold 8 eighths of experts between them. Identity
// experts add 4 eighths to the ids, a map adds 4, and replicas take 2 from the routing's E.
struct Geometry {
  size_t tokens, eighth, hidden;
  size_t block, tail; // an expert is blocks * block + tail wide
};

// The recipe must outlive it.
class Mixture {
public:
  Mixture(Random &random, const LayerRecipe &chosen, const Geometry &geometry, int weight_format);
  // The original must outlive the copy.
  explicit Mixture(const Mixture &) = default;
  Mixture &operator=(const Mixture &) = delete;

  // New values, in the same shapes, for the routing's tables and the map.
  void draw_tables(Random &random);
  Batch draw_batch(Random &random, size_t tokens) const;

  void suit(const Device &device);
  bool has_plain_twins() const;
  // Ids through the map, counted from `first`; -1 for those that are not among the next `count`.
  Table local_ids(const Table &ids, size_t first, size_t count) const;
  // sigmoid(x . shared_gate) for each token, as one row; absent without a gate.
  Table shared_weights(const Batch &batch) const;
  // Against exact arithmetic on the dequantised weights, by the batch's ids and weights. The input
  // of fp8 weights is quantised first, as the cost of that depends on the activation.
  Verdict obeyed_by(const Batch &batch, const Table &got) const;

  const LayerRecipe &recipe;
  int format;
  size_t hidden;
  size_t experts, identity_experts, global_ids, routed_experts;
  std::vector<Experts> banks;
  std::optional<Experts> shared;
  Router router;
  Table router_weights, router_bias, shared_gate, expert_map; // each may be absent

private:
  Values exact(const Batch &batch, const Table &ids, const Table &gates, size_t token) const;

  std::vector<moekern_expert_range> type_ranges_;
};

} // namespace test
