// The host's view of the Hopper grouped GEMM.
#pragma once

#include "kernels/cuda/gemm.h"
#include "kernels/cuda/launch.h"

#include <cuda.h>

namespace moekern::cuda::sm90 {

constexpr int kPieceRows = 64; // routes in one store

struct BankMaps {
  CUtensorMap of[kBankMatrices];
};

template <int kBanks> struct BasicGemmParams : GemmJob {
  GemmBank banks[kBanks];
  CUtensorMap plain_output; // used if its rows are in sorted order
  BankMaps maps[kBanks];
};

// One bank of SwiGLU experts with no bias, route weights or static output scale.
using PlainGemmParams = BasicGemmParams<1>;
using GemmParams = BasicGemmParams<kMostBanks>;

void load_gemm_kernels(Kernels &kernels);
void launch_gemm(const GemmParams &params, DType weights, const Stream &stream);

} // namespace moekern::cuda::sm90
