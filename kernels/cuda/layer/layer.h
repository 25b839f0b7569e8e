// The layer on a GPU: each chunk of tokens gets a plan, which is then executed.
#pragma once

#include "kernels/cuda/experts/kernel_set.h"

namespace moekern::cuda {

class CudaLayer final : public LayerRunner {
public:
  CudaLayer(const Device &device, const Kernels &kernels, const KernelSet &set,
            const LayerSpec &spec);

  size_t scratch_bytes(int tokens, int top_k) const override;
  LayerPlan plan(const LayerCall &call) const override;
  void run(const LayerCall &call, const Resources &resources) const override;

  // An exchange runs these two halves on different tokens. The first takes zero tokens too.
  void run_routing(Chunk &chunk) const;
  // It leaves the experts' outputs in scratch.
  LayerScratch run_delivery(Chunk &chunk) const;

  // Of a batch of `tokens`: the most that a chunk holds, and those that the first one takes.
  int largest_chunk(int tokens, int top_k) const;
  int first_chunk(int tokens, int top_k) const;

  const LayerSetup &setup() const { return setup_; }
  const Experts &experts() const { return *experts_; }

private:
  size_t chunk_bytes(int tokens, int top_k) const;
  LayerPlan plan(const Batch &batch) const;
  // If the routing gets a launch of its own, `batch` becomes what the later ones see.
  LayerPlan plan(const LayerCall &chunk, Batch &batch) const;
  void prepare_routing(Chunk &chunk) const;
  void execute(const LayerPlan &plan, Chunk &chunk, const LayerScratch &scratch) const;
  ExpertIds meaning_in(const Chunk &chunk) const;
  void router(const Chunk &chunk) const;
  void sort(const Launch &launch, const Chunk &chunk, const LayerScratch &scratch) const;
  void norm(int bank, const Chunk &chunk, const LayerScratch &scratch) const;
  void combine(const Chunk &chunk, const LayerScratch &scratch) const;

  const Device &device_;
  const Kernels &kernels_;
  const KernelSet &set_;
  LayerSetup setup_;
  std::unique_ptr<Experts> experts_;
  RouterPlan router_;
};

} // namespace moekern::cuda
