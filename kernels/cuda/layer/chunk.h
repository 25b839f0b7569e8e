// One chunk of a layer's tokens on its way through a plan, and the GEMMs' work for it.
#pragma once

#include "kernels/cuda/experts/job.h"
#include "kernels/cuda/layer/scratch.h"
#include "kernels/cuda/route/route.h"

#include <optional>

namespace moekern::cuda {

// Of a chunk whose tokens are records that an exchange has brought, most of them perhaps empty.
struct Delivery {
  Rows shared_input, shared_scales; // the rank's own tokens, as the shared expert takes them
  const int *cancelled;             // see SortMemory
};

struct Chunk {
  LayerCall call;
  ScratchCarver carver; // past the pieces that have been carved
  Counters *counters;
  Stream stream;
  Batch batch{};
  RouteJob route{}; // with logits it is still to run; without, its ids and weights are ready
  SharedGateCall shared_gate{};
  const float *shared_weights = nullptr; // what the gate gives for the shared expert's tokens
  std::optional<Delivery> delivery{};
};

// What is settled when a layer is created, whatever its kernel set.
struct LayerSetup {
  explicit LayerSetup(const LayerSpec &given);

  // Makes a bank's quantised input.
  QuantizeCall copy_for(int bank, const Chunk &chunk, const LayerScratch &scratch) const;
  GemmJob make_job(const Launch &launch, const Chunk &chunk, const LayerScratch &scratch) const;
  GemmBank make_bank(const GemmJob &job, int index, const Chunk &chunk,
                     const LayerScratch &scratch) const;

  LayerSpec spec;
  LayerShape shape;
  std::array<GemmBank, kMostBanks> banks; // with no activations yet
};

} // namespace moekern::cuda
