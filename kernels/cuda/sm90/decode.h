// The host's view of the kernel that runs a whole layer for a few routes.
#pragma once

#include "kernels/cuda/sm90/decode_plan.h"
#include "kernels/cuda/sm90/gemm.h"

namespace moekern::cuda::sm90 {

struct DecodeParams {
  LayerCall call;
  Routing routing; // with top_k set, even if the call brings its ids
  RouterPlan router;
  LayerShape shape;
  DecodePlan plan;
  void *activations;      // [routes][width]: f32 for e4m3 weights, else bf16
  Rendezvous *rendezvous; // whose jobs are the shares
  WeightBox matrices[3];  // gate, up and down, with the maps of make_strips
};

void load_decode_kernels(Kernels &kernels);
void launch_decode(const DecodeParams &params, const Stream &stream);

} // namespace moekern::cuda::sm90
