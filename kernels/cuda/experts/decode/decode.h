// The host's view of the kernel that runs a layer for few tokens, in any format and on any GPU.
#pragma once

#include "kernels/cuda/experts/decode/plan.h"
#include "kernels/cuda/layer/chunk.h"

namespace moekern::cuda::decode {

constexpr int kWarps = kMmaWarps + 8;
constexpr int kThreads = kWarps * 32;

struct ByteRows {
  const char *data = nullptr;
  int64_t stride = 0;
  int bytes = 0;
};

// What the kernel needs first comes first, and so in one line of the constant cache.
struct RouterJob {
  RouterTiles tiles;
  ByteRows weights, input;
  int outputs = 0;
  int tokens = 0;
  int staging_bytes = 0;
  bool f16 = false;
  bool f32_weights = false;
  Table bias;
};

// What each block brings into L2 of up's weights for the routes of the first tokens, while their
// works are planned: `bytes` for each token, from the block's own number times `stride`.
struct HeadStart {
  const char *data = nullptr;
  int64_t expert_stride = 0;
  int experts = 0;
  int stride = 0;
  int tokens = 0;
  int bytes = 0;
};

struct Job {
  RouterJob router;
  Counters *counters = nullptr;
  Plan plan;
  bool f16 = false;
  bool weighs_terms = false; // in the weighted sum; else the experts apply their routes' weights
  bool has_shared = false;   // it is then the first bank
  int bank_count = 0;
  ExpertIds meaning;
  HeadStart head_start;
  RouteJob route; // with no logits, its ids and weights are read
  Rows input, output;
  Rows outputs;             // of the routes, and then of the shared expert
  int *positions = nullptr; // for combine's kernel
  uint4 *blanks = nullptr;  // all that blocks hand each other
  int blank_count = 0;
  int copy_count = 0;
  SharedGateCall shared_gate;
  WeightGuess guesses[kBankMatrices + 1]; // the shared expert's, and the routed ones' up
  QuantizeCall copies[kMostBanks];
};

// The banks, and the plan's passes, have no gaps between them.
struct Params : Job {
  GemmBank banks[kMostBanks];
};

// A build of the kernel, for some of the mainloops.
using Build = void (*)(Params);

Build blocks_build();

// That, and the set's own.
void load_builds(Kernels &kernels, Build own, int shared_bytes);

// A layer as the kernel runs it.
class Decoder {
public:
  Decoder(const LayerSetup &layer, Build build, const Room &room);

  // Where the scratch of any batch of up to `tokens` ends.
  size_t scratch_bytes(ScratchCarver carver, int tokens, int top_k) const;
  void run(const Launch &launch, const Chunk &chunk, const LayerScratch &scratch) const;

private:
  HeadStart head_start(const Plan &plan) const;

  const LayerSetup &layer_;
  Build build_;
  Room room_;
  std::array<WeightGuess, kBankMatrices + 1> guesses_{};
};

} // namespace moekern::cuda::decode

namespace moekern::cuda::sm80 {
decode::Build decode_build();
} // namespace moekern::cuda::sm80

namespace moekern::cuda::sm90 {
decode::Build decode_build();
decode::Build expanding_decode_build();
} // namespace moekern::cuda::sm90
