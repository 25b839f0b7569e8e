// The stages of the CPU back end. The layer is these, called in turn.
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/gemm/homes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/pool.h"
#include "kernels/scratch.h"

#include <array>
#include <cmath>
#include <memory>

namespace moekern::cpu {

using Scratch = BasicScratch<64>; // pieces start on cache lines

// What a context computes with.
struct Machine {
  const Kernels &kernels;
  Pool pool;
  Homes homes{pool.nodes()};
};

inline float sigmoid(float x) { return 1.0F / (1.0F + std::exp(-x)); }

// What a thread needs to route a token.
struct RouteMemory {
  std::array<float, MOEKERN_MAX_EXPERTS> keys, scores, group_keys;
  std::array<uint16_t, MOEKERN_MAX_EXPERTS> indices;
};

void route(const Machine &machine, const RouteCall &call, RouteMemory &own);

// Takes from `scratch` what align() needs.
int32_t *take_align_memory(int experts, Scratch &scratch);
void align(const AlignCall &call, Scratch scratch);

inline void quantize(const Machine &machine, const QuantizeCall &call) {
  machine.pool.for_each_row(call.input.rows, call.input.cols,
                            [&](int row) { machine.kernels.quantize_row(call, row); });
}

// Takes from `scratch` what gemm() needs.
void reserve_gemm_memory(const Machine &machine, const GemmCall &call, Scratch &scratch);
// The matrices are those of the alignment's experts from `first_expert` on.
void gemm(const Machine &machine, const GemmCall &call, Scratch scratch, int first_expert = 0);

inline void combine(const Machine &machine, const CombineCall &call) {
  machine.pool.for_each_row(call.output.rows, int64_t{call.weights.cols} * call.output.cols,
                            [&](int token) { machine.kernels.combine_token(call, token); });
}

void normalize(const Machine &machine, const NormCall &call);

// What a thread needs for a task of the dense GEMM.
struct alignas(Scratch::kAlignment) LinearMemory {
  static constexpr int kRows = 15;

  std::array<float, size_t{kRows} * kMicropanelDepth> inputs;
  std::array<float, size_t{kMicropanelRows} * kMicropanelDepth> micropanel;
  std::array<std::byte, kOwnMicropanelBytes> own_micropanel;
  std::array<float, size_t{kRows} * kSumStride> sums;
};

void linear(const Machine &machine, const LinearCall &call, LinearMemory &own);
void repack(const Machine &machine, const RepackCall &call);
void measure(const Machine &machine, const PackCall &call, int64_t *bytes);
void pack(const Machine &machine, const PackCall &call);

std::unique_ptr<LayerRunner> make_layer(const Machine &machine, const LayerSpec &spec);
std::unique_ptr<Exchanger> make_exchanger(const Machine &machine, const ExchangeOptions &options);

} // namespace moekern::cpu
