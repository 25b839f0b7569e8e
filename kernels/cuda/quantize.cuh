// Quantises rows to e4m3, in pieces that a warp takes.
#pragma once

#include "kernels/cuda/arithmetic.cuh"

namespace moekern::cuda {

constexpr int kLoadsPerLane = 4;
constexpr int kPieceChannels = kLoadsPerLane * kWarpSize * 8;

constexpr int quantize_pieces(const QuantizeCall &call) {
  return call.input.rows * ceil_div(call.input.cols, kPieceChannels);
}

// Does nothing past the last piece. Without kRecipes there must be no static scale.
template <bool kRecipes> __device__ void quantize_piece(const QuantizeCall &call, unsigned piece) {
  const unsigned pieces_per_row = ceil_div(call.input.cols, kPieceChannels);
  const int row = static_cast<int>(piece / pieces_per_row);
  const int first = static_cast<int>(piece % pieces_per_row) * kPieceChannels;
  if (row >= call.input.rows) {
    return;
  }
  const auto channel_of = [&](int i) { return first + (i * kWarpSize + lane_index()) * 8; };
  const ScaleRule rule(kRecipes ? call.scale : nullptr);
  uint4 loaded[kLoadsPerLane];
#pragma unroll
  for (int i = 0; i < kLoadsPerLane; ++i) {
    loaded[i] = load_once_if(channel_of(i) < call.input.cols,
                             call.input.row<uint16_t>(row) + channel_of(i));
  }
#pragma unroll
  for (int i = 0; i < kLoadsPerLane; ++i) {
    const int channel = channel_of(i);
    float scale;
    const uint2 values = quantize_block(loaded[i], rule, scale);
    if (channel < call.input.cols) {
      *reinterpret_cast<uint2 *>(call.output.row<char>(row) + channel) = values;
      if (channel % kScaleBlock == 0 && !rule.is_static) {
        call.scales.row<float>(row)[channel / kScaleBlock] = scale;
      }
    }
  }
}

} // namespace moekern::cuda
