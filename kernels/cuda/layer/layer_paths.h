// The two ways to run a chunk of a layer's tokens.
#pragma once

#include "kernels/cuda/experts/sm90/decode_dequant/decode_dequant.h"
#include "kernels/cuda/experts/sm90/decode_fused/decode_fused.h"
#include "kernels/cuda/experts/sm90/tensor_maps.h"
#include "kernels/cuda/stages.h"

namespace moekern::cuda {

inline const Bank &bank_at(const LayerSpec &spec, int index) {
  return index == kSharedBank ? spec.shared : spec.banks[index];
}

struct PlannedLayer {
  const Device &device;
  LayerSpec spec;
  LayerShape shape;
};

// Of a chunk whose tokens are records that an exchange has brought, most of them perhaps empty.
struct Delivery {
  Rows shared_input, shared_scales; // the rank's own tokens, as the shared expert takes them
  int likely_routes;                // what tuning goes by
  const int *cancelled;             // see SortMemory
};

struct Chunk {
  LayerCall call;
  ScratchCarver carver; // past carve_routing
  Counters *counters;
  Stream stream;
  RouteJob route{}; // with logits it is still to run; without, its ids and weights are ready
  SharedGateCall shared_gate{};
  const float *shared_weights = nullptr; // what the gate gives for the shared expert's tokens
  std::optional<Delivery> delivery{};

  int routes() const { return route.ids.rows * route.ids.cols; }
  int likely_routes() const { return delivery ? delivery->likely_routes : routes(); }
  int shared_tokens() const { return delivery ? delivery->shared_input.rows : call.input.rows; }
};

// Any batch, as a rule in three launches: route, quantise and sort; all GEMMs; combine. On
// Hopper the dequantising decode kernel does the first two for a few tokens with dequantised
// weights.
class GeneralPath {
public:
  explicit GeneralPath(const PlannedLayer &layer);
  float *carve_spill(ScratchCarver &carver, int routes) const; // after carve_layer
  void run(Chunk &chunk) const;
  // Sorts and multiplies a delivery, and leaves the outputs in scratch.
  LayerScratch run_experts(Chunk &chunk) const;

private:
  // What the dequantising decode kernel needs, whatever the call.
  struct Panels {
    std::array<sm90::BankMaps, sm90::kDecodeParts> maps;
    Format bulkiest;
    WeightGuess guess;
    sm90::HeadStart head_start;
  };

  bool runs_bank(int index, const Chunk &chunk) const;
  void sort_and_multiply(Chunk &chunk, const LayerScratch &scratch) const;
  bool run_panels(const Chunk &chunk, const LayerScratch &scratch) const;
  void sort(const Chunk &chunk, const LayerScratch &scratch) const;
  bool combines_in_gemm(const Chunk &chunk) const;
  GemmJob make_job(const Chunk &chunk, const LayerScratch &scratch) const;
  GemmBank make_bank(const GemmJob &job, int index, const Chunk &chunk,
                     const LayerScratch &scratch) const;
  void multiply_on_hopper(const Chunk &chunk, const LayerScratch &scratch) const;
  void multiply_portably(Chunk &chunk, const LayerScratch &scratch) const;
  void combine(const Chunk &chunk, const LayerScratch &scratch) const;

  std::array<sm90::BankMaps, kMostBanks> maps_{};
  std::optional<Panels> panels_;
  std::array<GemmBank, kMostBanks> banks_{};
  WeightGuess guess_;
  const PlannedLayer &layer_;
};

// A few routes, all in one bank, in one launch. Only Hopper has it.
class DecodePath {
public:
  explicit DecodePath(const PlannedLayer &layer);
  float *carve(ScratchCarver &carver, int tokens, int top_k) const;
  // Returns false, and does nothing, if the chunk is not one for it.
  bool run(Chunk &chunk) const;

private:
  std::array<sm90::BankMaps, sm90::kDecodeParts> maps_{};
  std::array<sm90::DecodeBank, sm90::kDecodeParts> banks_{};
  const PlannedLayer &layer_;
  int bank_ = 0;
  int first_expert_ = 0;
  bool holds_type_zero_ = false; // the bank has every expert that a token with no type can get
};

} // namespace moekern::cuda
