// Quantises rows to e4m3, in pieces that a warp takes.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"

#include <algorithm>

namespace moekern::cuda {

constexpr int kLoadsPerLane = 4;
constexpr int kPieceChannels = kLoadsPerLane * kWarpSize * 8;

constexpr int pieces_per_row(const QuantizeCall &call) {
  return ceil_div(call.input.cols, kPieceChannels);
}

constexpr bool scales_whole_rows(const QuantizeCall &call) {
  return call.scale == nullptr && call.quantization == Quantization::tokens;
}

constexpr bool needs_recipes(const QuantizeCall &call) {
  return call.scale != nullptr || call.quantization != Quantization::groups ||
         call.input.dtype == DType::f16;
}

constexpr int quantize_blocks(const QuantizeCall &call, int warps) {
  return scales_whole_rows(call)
             ? ceil_div(call.input.rows, std::max(warps / pieces_per_row(call), 1))
             : ceil_div(call.input.rows * pieces_per_row(call), warps);
}

// A lane's values of one piece, with zeros past the end of the row.
class RowPiece {
public:
  RowPiece() = default;
  __device__ RowPiece(const QuantizeCall &call, int row, int index)
      : first_channel_(index * kPieceChannels + lane_index() * 8) {
#pragma unroll
    for (int i = 0; i < kLoadsPerLane; ++i) {
      loaded_[i] = load_once_if(channel_of(i) < call.input.cols,
                                call.input.row<uint16_t>(row) + channel_of(i));
    }
  }

  // Calls visit(channel, low, high) for each run of eight values.
  template <class Visit> __device__ void for_each(Half half, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLoadsPerLane; ++i) {
      const uint4 &run = loaded_[i];
      visit(channel_of(i), half.unpack(run.x, run.y), half.unpack(run.z, run.w));
    }
  }

  __device__ float largest(Half half, float so_far) const {
    for_each(half, [&](int, const float4 &low, const float4 &high) {
      so_far = largest_magnitude(high, largest_magnitude(low, so_far));
    });
    return so_far;
  }

private:
  __device__ int channel_of(int i) const { return first_channel_ + i * kWarpSize * 8; }

  uint4 loaded_[kLoadsPerLane] = {};
  int first_channel_ = 0;
};

// Does nothing past the last piece.
template <bool kRecipes> __device__ void quantize_groups(const QuantizeCall &call, unsigned piece) {
  const unsigned pieces = pieces_per_row(call);
  const int row = static_cast<int>(piece / pieces);
  if (row >= call.input.rows) {
    return;
  }
  const ScaleRule rule = kRecipes ? ScaleRule(call.scale, call.quantization) : ScaleRule();
  RowPiece(call, row, static_cast<int>(piece % pieces))
      .for_each(kRecipes ? half_of(call.input.dtype) : Half{},
                [&](int channel, const float4 &low, const float4 &high) {
                  float scale;
                  const uint2 values = quantize_block(low, high, rule, scale);
                  if (channel < call.input.cols) {
                    *reinterpret_cast<uint2 *>(call.output.row<char>(row) + channel) = values;
                    if (channel % kScaleBlock == 0 && !rule.is_static) {
                      call.scales.row<float>(row)[channel / kScaleBlock] = scale;
                    }
                  }
                });
}

// By one warp, in any way. For a scale by row, it first reads all of the piece's row.
__device__ __forceinline__ void quantize_piece(QuantizeCall call, int piece) {
  if (scales_whole_rows(call)) {
    const int row = piece / pieces_per_row(call);
    float largest = 0.0F;
#pragma unroll 1
    for (int index = 0; index < pieces_per_row(call); ++index) {
      largest = RowPiece(call, row, index).largest(half_of(call.input.dtype), largest);
    }
    *call.scales.row<float>(row) = scale_for(largest_over_lanes<kWarpSize>(largest));
    call.scale = call.scales.row<float>(row);
  }
  quantize_groups<true>(call, piece);
}

// A team of warps holds a row in its registers. Only pieces that outnumber the block's warps are
// read twice.
__device__ inline void quantize_whole_rows(const QuantizeCall &call, int block) {
  __shared__ float largest_of_warp[kWarpSize];
  const Half half = half_of(call.input.dtype);
  const int warp = warp_index();
  const int warps = static_cast<int>(blockDim.x / kWarpSize);
  const int pieces = pieces_per_row(call);
  const int team = min(pieces, warps);
  const int member = warp % team;
  const int row = block * (warps / team) + warp / team;
  const bool works = warp - member + team <= warps && row < call.input.rows;
  RowPiece piece;
  float largest = 0.0F;
  int index = member - team;
#pragma unroll 1
  while (works && index + team < pieces) {
    index += team;
    piece = RowPiece(call, row, index);
    largest = piece.largest(half, largest);
  }
  largest = largest_over_lanes<kWarpSize>(largest);
  if (lane_index() == 0) {
    largest_of_warp[warp] = largest;
  }
  __syncthreads();
  if (!works) {
    return;
  }
  largest = lane_index() < team ? largest_of_warp[warp - member + lane_index()] : 0.0F;
  const Quantizer quantize(largest_over_lanes<kWarpSize>(largest), ScaleRule());
  if (member == 0 && lane_index() == 0) {
    *call.scales.row<float>(row) = quantize.scale;
  }
#pragma unroll 1
  while (true) {
    piece.for_each(half, [&](int channel, const float4 &low, const float4 &high) {
      if (channel < call.input.cols) {
        *reinterpret_cast<uint2 *>(call.output.row<char>(row) + channel) = {quantize(low),
                                                                            quantize(high)};
      }
    });
    if ((index -= team) < 0) {
      return;
    }
    piece = RowPiece(call, row, index);
  }
}

// Block `block` of quantize_blocks. All its threads call it. See needs_recipes.
template <bool kRecipes> __device__ void quantize_in_block(const QuantizeCall &call, int block) {
  if (kRecipes && scales_whole_rows(call)) {
    quantize_whole_rows(call, block);
  } else {
    quantize_groups<kRecipes>(call, block * (blockDim.x / kWarpSize) + warp_index());
  }
}

} // namespace moekern::cuda
