// The stage calls: one at a time, and chained into a layer.
#pragma once

#include "contract.h"
#include "model.h"

#include <optional>

namespace test {

moekern_align_args align_args(const moekern_tensor &ids, size_t experts,
                              const moekern_alignment &alignment);

// Poison, in the shortest lengths that moekern_align accepts.
AlignmentTables blank_alignment(const Shape &shape, size_t block_size);

moekern_alignment place(Frame &frame, AlignmentTables &tables, Role role);

struct PlacedActivations {
  moekern_tensor values, scales{}, scale{};
  int quantization = MOEKERN_QUANTIZATION_GROUPS;
};

PlacedActivations place(Frame &frame, Activations &activations, Role role);

moekern_gemm_args gemm_args(const moekern_matrix &matrix, const moekern_matrix *up,
                            const moekern_alignment &alignment, const PlacedActivations &input,
                            const PlacedActivations &output, size_t routes_per_row);

size_t scratch_bytes(const Device &device, const moekern_align_args &args);
size_t scratch_bytes(const Device &device, const moekern_gemm_args &args);

// With a static `scale`, or else scales worked out as `quantization` says.
Activations quantize(const Device &device, const Table &input, const Table &scale = {},
                     bool padded = false, int quantization = MOEKERN_QUANTIZATION_GROUPS);

// Aligns `ids` and multiplies into `output`. `input` has a row per token or per route.
void gemm(const Device &device, const moekern_matrix &matrix, const moekern_matrix *up,
          const Epilogue &epilogue, const Table &ids, Activations &input, Activations &output,
          bool padded = false);

Table combine(const Device &device, const Terms &terms, bool padded = false);

// A layer as its stages, with every tensor between them kept. The model and batch outlive it.
class Pipeline {
public:
  Pipeline(const Device &device, const Model &model, const Batch &batch, size_t block_size,
           bool padded = false);

  // Nothing waits between the stages.
  void enqueue(void *stream = nullptr) const;
  void finish(void *stream = nullptr);
  // Judges each stage on the operands that it was given, and names the first that is wrong.
  Verdict obeys_contract() const;

  Frame frame;
  Routed routed;
  Table output;

  moekern_alignment alignment{};
  moekern_route_args route{};
  moekern_align_args align{};
  moekern_quantize_args quantize{};
  moekern_gemm_args gate_up{}, down{};
  moekern_combine_args combine{};
  std::optional<Workspace> workspace;

private:
  const Device &device_;
  const Model &model_;
  const Batch &batch_;
  AlignmentTables aligned_;
  Activations quantized_, hidden_, per_route_;
};

// The weights that gemm works with, as a row for each input of each expert. `weights` has their
// shape and operand.
Table read_back(const Device &device, moekern_matrix matrix, const Weights &weights);

} // namespace test
