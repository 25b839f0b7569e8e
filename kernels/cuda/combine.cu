// The weighted sum over each token's routes. A warp takes 256 channels of one token.
#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/stages.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kChannelsPerWarp = kWarpSize * 8;

// The input row of one slot of a token, or -1 if it adds nothing.
__device__ int row_of(const CombineCall &call, const int *positions, int token, int slot) {
  const int route = token * call.weights.cols + slot;
  if (positions != nullptr) {
    return positions[route];
  }
  return !call.ids.present() || load_expert(call.ids, token, slot, call.experts) >= 0 ? route : -1;
}

// kInFlight rows are loaded before the first is added.
template <int kInFlight>
__global__ void __launch_bounds__(kWarps *kWarpSize)
    combine(const __grid_constant__ CombineCall call, const int *positions, bool discard) {
  allow_next_kernel();
  const int lane = lane_index();
  const int top_k = call.weights.cols;
  const int job = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  const int jobs_per_token = ceil_div(call.output.cols, kChannelsPerWarp);
  const int token = job / jobs_per_token;
  const int channel = job % jobs_per_token * kChannelsPerWarp + lane * 8;
  const bool inside = channel < call.output.cols;
  wait_for_previous_kernel();
  if (token >= call.output.rows) {
    return;
  }
  const int own_row = lane < top_k ? row_of(call, positions, token, lane) : -1;
  const float own_weight = lane < top_k ? call.weights.row<float>(token)[lane] : 0.0F;

  float sums[8] = {};
  for (int base = 0; base < top_k; base += kInFlight) {
    uint4 loaded[kInFlight];
    int rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = __shfl_sync(kAllLanes, own_row, base + i);
      if (rows[i] >= 0 && inside) {
        loaded[i] = __ldcs(reinterpret_cast<uint4 *>(call.input.row<uint16_t>(rows[i]) + channel));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, base + i);
      if (rows[i] >= 0 && inside) {
        const uint32_t pairs[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          sums[2 * pair] = add_route(sums[2 * pair], weight, low_bf16(pairs[pair]));
          sums[2 * pair + 1] = add_route(sums[2 * pair + 1], weight, high_bf16(pairs[pair]));
        }
      }
    }
    // Rows still in L2 would be written to memory during the next layer, for nobody to read.
    if (discard) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (rows[i] >= 0 && inside && lane % 8 == 0) {
          discard_line(call.input.row<uint16_t>(rows[i]) + channel);
        }
      }
    }
  }
  if (inside) {
    *reinterpret_cast<uint4 *>(call.output.row<uint16_t>(token) + channel) = pack_bf16(sums);
  }
}

auto kernel_for(int top_k) { return top_k <= 2 ? combine<2> : combine<8>; }

} // namespace

void load_combine_kernels() {
  load_kernel(combine<2>, 0);
  load_kernel(combine<8>, 0);
}

void launch_combine(const CombineCall &call, const int *positions, const Stream &stream) {
  const int jobs = call.output.rows * ceil_div(call.output.cols, kChannelsPerWarp);
  launch(kernel_for(call.weights.cols),
         {.blocks = ceil_div(jobs, kWarps), .threads = kWarps * kWarpSize}, stream, call, positions,
         positions != nullptr && lab("DISCARD", 1) != 0);
}

} // namespace moekern::cuda
