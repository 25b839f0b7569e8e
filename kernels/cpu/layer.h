// The parts of a layer, which an exchange runs on different ranks.
#pragma once

#include "kernels/cpu/stages.h"

namespace moekern::cpu {

// Scratch memory stops growing here. Every chunk reads the weights again, which costs little once
// an expert has a few dozen rows.
constexpr int kChunkTokens = 2048;

// What experts read: `input` itself, or if that is f32 and `room` is present, its values rounded
// into that.
Rows rounded(const Machine &machine, const Rows &input, const Rows &room);

// Each part takes one chunk, and leaves its results in the layer's scratch memory. Those of
// different parts do not overlap if the chunks are of one size.
class LayerParts : public LayerRunner {
public:
  virtual const LayerSpec &spec() const = 0;
  // The call, with ids and weights.
  virtual LayerCall choose_experts(LayerCall call, Scratch scratch) const = 0;
  // A row for each route, written where `meaning` gives it an expert of the banks.
  virtual Rows run_routes(const LayerCall &call, const ExpertIds &meaning,
                          Scratch scratch) const = 0;
  // Runs the shared expert, and gives the weighted sum that lacks only its `input`.
  virtual CombineCall run_own_terms(const LayerCall &call, Scratch scratch) const = 0;
};

} // namespace moekern::cpu
