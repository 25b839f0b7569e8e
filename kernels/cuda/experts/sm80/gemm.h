// Runs the portable GEMM. Hopper's set does too, for blocks.
#pragma once

#include "kernels/cuda/experts/kernel_set.h"
#include "kernels/cuda/experts/sm80/plan.h"

namespace moekern::cuda::sm80 {

void load_gemm_kernels(Kernels &kernels, WeightKind kind);

// As Experts::run and KernelSet::run. Only a pass that quantises its output needs a `spill`.
void run_gemm(const Device &device, const LayerSetup &layer, const Launch &launch, int earlier,
              const Chunk &chunk, const LayerScratch &scratch, float *spill);
void run_gemm(const Device &device, const GemmStage &stage, float *spill, Counters *counters,
              const Stream &stream);

} // namespace moekern::cuda::sm80
