// A kernel set runs the experts' GEMMs on some family of GPUs. A context chooses one when it is
// created; routing, sorting and combining are the same for all.
#pragma once

#include "kernels/cuda/formats/formats.h"
#include "kernels/cuda/layer/chunk.h"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/runtime/device.h"
#include "kernels/formats/table.h"

namespace moekern::cuda {

// A layer's experts, as one set runs them.
class Experts {
public:
  virtual ~Experts() = default;
  // Adds all launches, those of plan_routing too.
  virtual void plan(const Batch &batch, LayerPlan &plan) const = 0;
  // Where the scratch of any such batch ends, if that of the routing ends at `carver`.
  virtual size_t scratch_bytes(ScratchCarver carver, int tokens, int top_k) const = 0;
  // One of its own launches, after `earlier` others. `scratch` is empty for decode_fused.
  virtual void run(const Launch &launch, int earlier, const Chunk &chunk,
                   const LayerScratch &scratch) const = 0;
};

// What moekern_gemm asks of a set: one pass of `bank`, over tiles that are being listed.
struct GemmStage {
  const Bank &weights;
  const GemmJob &job;
  const GemmBank &bank;
  int pass;
  int experts;
  int most_listed; // tiles
};

class KernelSet {
public:
  virtual ~KernelSet() = default;
  virtual std::string name() const = 0;
  // By default, the pairs that the mainloops take.
  virtual bool runs(Layout weights, ActivationType activations) const {
    switch (mainloop_of(weights, activations)) {
    case Mainloop::plain:
    case Mainloop::expand:
    case Mainloop::blocks:
      break;
    case Mainloop::e4m3:
      return weights == layouts::kE4m3;
    case Mainloop::dequantize:
      return has_dequantizer(weights);
    }
    return true;
  }
  // The result refers to `layer`.
  virtual std::unique_ptr<Experts> prepare(const LayerSetup &layer) const = 0;
  // Where the stage's scratch ends, if that of its tile list ends at `carver`.
  virtual size_t scratch_bytes(ScratchCarver carver, const GemmCall &call) const = 0;
  virtual void run(const GemmStage &stage, ScratchCarver carver, Counters *counters,
                   const Stream &stream) const = 0;
  // The dense GEMM. `usual` is the plan for the kernels that every GPU has.
  virtual void run_planned(const LinearCall &call, const linear::Plan &usual,
                           const Stream &stream) const {
    launch_linear(call, usual, stream);
  }

  void run_linear(const LinearCall &call, int sms, const Stream &stream) const {
    run_planned(call, linear::plan_call(call, sms, is_roomy(stream.kernels.architecture())),
                stream);
  }
};

// Each loads its kernels. The result refers to `device`.
namespace sm80 {
std::unique_ptr<KernelSet> load_kernel_set(const Device &device, Kernels &kernels);
} // namespace sm80
namespace sm90 {
std::unique_ptr<KernelSet> load_kernel_set(const Device &device, Kernels &kernels);
} // namespace sm90

} // namespace moekern::cuda
