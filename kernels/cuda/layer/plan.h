// A layer's plan, as pure functions of its shape and the batch. This has the launches that every
// kernel set shares; each set's own plan.h chooses those that run the experts.
#pragma once

#include "kernels/cuda/experts/tiles.h"
#include "kernels/plan.h"

namespace moekern::cuda {

struct BankShape {
  std::array<Mainloop, kPasses> mainloops{};
  int experts = 0;
  int width = 0;
  bool gated = true;
  int input_of = 0;      // the first bank that takes its input in the same form
  int first_channel = 0; // of the width, within its first scale block
  Quantization quantization = Quantization::groups; // of its input, if it quantises
  int first_expert = 0;                             // among the routed ones
  std::array<Format, kPasses> formats{};

  constexpr bool present() const { return experts > 0; }
  constexpr ActivationType input(int pass) const { return activations_of(mainloops[pass]); }
  constexpr bool quantizes() const { return input(kGateUp) != ActivationType::floats; }
  constexpr bool runs_only(Mainloop mainloop) const {
    return mainloops[kGateUp] == mainloop && mainloops[kDown] == mainloop;
  }
  // Of a grouped GEMM, if each expert has a few routes.
  constexpr int gate_up_tiles() const { return experts * ceil_div(width, tile_channels(gated)); }
  // Of down's input before that is quantised, if it is.
  constexpr DType unquantized(DType half) const {
    return input(kDown) == ActivationType::floats ? half : DType::f32;
  }
  // Of down's input.
  constexpr int scale_blocks() const {
    return input(kDown) != ActivationType::floats ? ceil_div(first_channel + width, kScaleBlock)
                                                  : 0;
  }
};

struct LayerShape {
  int hidden = 0;
  int experts = 0; // of all routed banks
  int router_outputs = 0;
  std::array<BankShape, kMostBanks> banks{};
  bool routes_in_registers = true; // so that the next kernel can do the routing too
  bool routes_to_banks = false;    // each route that its routing makes names an expert of a bank
  // The bank that tokens of type 0 go to, or -1 if there are several. Tokens of other types, such
  // as those of images, come in large batches.
  int main_bank = 0;
  int logits = experts; // that routing chooses among
  int token_types = 0;
  int router_inputs = 0;
  int router_value_bytes = 0; // 0 unless its rows are whole aligned pieces
  BankSet normalized = 0;     // the banks with a norm, which stands between down and the sum

  constexpr bool has_one_mainloop() const {
    return std::ranges::all_of(banks, [&](const BankShape &bank) {
      return !bank.present() || bank.runs_only(banks[0].mainloops[kGateUp]);
    });
  }
  constexpr bool has(Mainloop mainloop) const {
    return std::ranges::any_of(banks, [&](const BankShape &bank) {
      return std::ranges::count(bank.mainloops, mainloop) > 0;
    });
  }
};

LayerShape shape_of(const LayerSpec &spec);

// A large batch runs in chunks, each of which reads the weights. Scratch has a budget for
// kBudgetedTokens. Layers need less than that, so a chunk may be somewhat larger.
constexpr int kBudgetedTokens = 16384;
constexpr int kMostChunkTokens = kBudgetedTokens + kBudgetedTokens / 4;

size_t scratch_budget(const LayerShape &shape, int top_k);

// The most of `tokens` that one chunk holds. `scratch_for(tokens)` gives the bytes that a chunk
// needs.
template <class Bytes>
int largest_chunk(int tokens, const LayerShape &shape, int top_k, Bytes scratch_for) {
  int most = kBudgetedTokens;
  for (int step = kMostChunkTokens - most; most < tokens && step >= kTileRoutes; step /= 2) {
    if (most < kMostChunkTokens && scratch_for(most + step) <= scratch_budget(shape, top_k)) {
      most += step;
    }
  }
  return std::min(tokens, most);
}

// Enough for such a chunk, and never less for more tokens or a larger top_k.
template <class Bytes>
size_t scratch_for_chunks(int tokens, const LayerShape &shape, int top_k, Bytes scratch_for) {
  const size_t wanted = scratch_for(std::min(tokens, kMostChunkTokens));
  return tokens <= kBudgetedTokens ? wanted
                                   : std::min(wanted, std::max(scratch_budget(shape, top_k),
                                                               scratch_for(kBudgetedTokens)));
}

// How many of the `tokens` that are left to run next, if a chunk holds `most`.
int next_chunk(int tokens, int most, int top_k, int experts);

// What a plan goes by, of one chunk.
struct Batch {
  int tokens = 0;
  int top_k = 0;
  int likely_routes = tokens * top_k; // fewer than routes() if an exchange brought the tokens
  int shared_tokens = tokens;
  bool from_exchange = false; // which then quantises for the shared expert, and combines
  bool has_router_input = false;
  bool has_ids = false;
  bool has_types = false;
  bool quantized = false; // its input is so already
  bool router_input_in_pieces = true;

  constexpr int routes() const { return tokens * top_k; }
  constexpr int routes_of(int bank) const { return bank == kSharedBank ? shared_tokens : routes(); }
};

Batch batch_of(const LayerCall &call, const Routing &routing);

// Whether all routes are known to go to the main bank, or to none.
bool stays_in_main_bank(const LayerShape &shape, const Batch &batch);

// If routing chooses evenly.
float routes_per_expert(const LayerShape &shape, const Batch &batch);

// The banks that have work.
BankSet banks_to_run(const LayerShape &shape, const Batch &batch);

// Whether down's epilogue can do the weighted sum. Each token must have exactly one term: only the
// combine kernel writes zeros for none.
bool gemm_combines(const LayerShape &shape, const Batch &batch);

// Each of these adds its launches to `plan`, if the batch needs any.

// What of the routing cannot be left to the kernel that follows.
void plan_routing(const LayerShape &shape, const Batch &batch, LayerPlan &plan);
void plan_sorting(const LayerShape &shape, const Batch &batch, LayerPlan &plan);
void plan_norms(const LayerShape &shape, const Batch &batch, LayerPlan &plan);
void plan_combining(const LayerShape &shape, const Batch &batch, LayerPlan &plan);

// The quantised copies of its input that a sort can make.
constexpr int kMostSortCopies = 2;

} // namespace moekern::cuda
