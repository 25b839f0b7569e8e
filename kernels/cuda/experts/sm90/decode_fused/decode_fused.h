// The host's view of the kernel that runs a whole layer for a few routes.
#pragma once

#include "kernels/cuda/experts/sm90/decode_fused/plan.h"
#include "kernels/cuda/experts/sm90/gemm/gemm.h"
#include "kernels/cuda/route/route.h"

namespace moekern::cuda::sm90 {

// The routed bank, or the shared expert.
struct DecodeBank {
  BankWeights weights;
  Activator activator;
  Quantization quantization = Quantization::none;
  const float *input_scale = nullptr;
  const float *down_input_scale = nullptr;
};

struct DecodeJob {
  Rows input, input_scales, output;
  DecodePlan plan;
  ExpertIds meaning;
  int first_expert = 0; // of the bank, which every id that names an expert must lie in
  bool weighs_input = false;
  void *activations = nullptr;  // see PartPlan: f32 for e4m3 weights, else 16 bits
  Counters *counters = nullptr; // the jobs of `first` are the shares, then the shared gate's tokens
  SharedGateCall shared_gate;
  RouteJob route; // with no logits, its ids and weights are read; its top_k is set either way
};

template <int kParts> struct BasicDecodeParams : DecodeJob {
  DecodeBank banks[kParts];
  BankMaps maps[kParts]; // of make_fused_tensor_maps
};

// SwiGLU experts on bf16 input, with nothing else that a recipe may add.
using SimpleDecodeParams = BasicDecodeParams<1>;
using DecodeParams = BasicDecodeParams<kDecodeParts>;
// e4m3 as most checkpoints have it: f32 block scales, no bias, and bf16 input that is quantised by
// groups or statically. Code for the rest would cost such layers a tenth of their time.
struct CommonDecodeParams : DecodeParams {};

void load_decode_fused_kernels(Kernels &kernels);
void launch_decode_fused(const DecodeParams &params, DType weights, const Stream &stream);

} // namespace moekern::cuda::sm90
