// Weights and routing recipes in a context's memory, and layers made of them.
#pragma once

#include "inputs.h"
#include "routing_call.h"

#include <optional>

namespace test {

// How gate and up share memory.
enum class Layout { gate_first, up_first, interleaved, separate };

moekern_activation describe(const Activation &activation);

// The bytes that each expert needs, once packed.
Values measure(const Device &device, const moekern_matrix &matrix);

// With Scaling::mixed, gate and up must be separate. Four-bit and lossless weights are packed, and
// their sources then freed. If `padded`, they are packed a few experts at a time, and the sources
// overwritten.
class Bank {
public:
  Bank(const Device &device, const Experts &experts, Layout layout = Layout::gate_first,
       bool padded = false);

  // It points into this bank.
  moekern_bank describe() const;

  moekern_matrix gate{}, up{}, down{};

private:
  bool gated_;
  int quantization_;
  std::optional<moekern_activation> activation_;
  moekern_tensor input_scale_{}, down_input_scale_{};
  std::deque<Placed> storage_, overwritten_;
};

// A layer's options, as structs that point to one another.
struct LayerOptions {
  LayerOptions(const Bank &weights, const moekern_routing *routing);
  LayerOptions(const LayerOptions &) = delete;
  LayerOptions &operator=(const LayerOptions &) = delete;

  moekern_matrix gate, up, down;
  moekern_bank bank;
  const moekern_bank *bank_pointer = &bank;
  moekern_layer_options options;
};

struct RunStyle {
  bool padded = false;
  bool in_place = false;
  Dirt dirt = Dirt::ones;
  void *stream = nullptr;
};

class Layer : public Owned<moekern_layer, moekern_layer_destroy> {
public:
  Layer(const Device &device, const moekern_layer_options &options);
  Layer(const Device &device, const LayerOptions &options) : Layer(device, options.options) {}

  size_t scratch_bytes(size_t tokens, size_t top_k = 0) const;
  std::string plan(const Batch &batch) const;
  void enqueue(const Workspace &workspace, const moekern_layer_args &args,
               void *stream = nullptr) const;
  // With fresh tensors and a fresh workspace, all of them checked afterwards.
  Table run(const Batch &batch, const RunStyle &style = {}) const;

private:
  const Device &device_;
};

// Places a batch, but not its `routing`, and an output of poison. If `in_place`, the output is the
// router's input where that is as wide, else the input unless that is e4m3.
moekern_layer_args layer_args(Frame &frame, const Batch &batch, Table &output,
                              bool in_place = false);

// Seeded weights and a recipe, placed and planned.
struct Model {
  Model(const Device &device, Random &random, const Shape &shape, int format,
        const Recipe &recipe = {}, Layout layout = Layout::gate_first, bool padded = false,
        const ExpertStyle &style = {});

  Experts experts;
  Router router;
  Bank bank;
  PlacedRouter placed_router;
  LayerOptions options;
  Layer layer;
};

} // namespace test
