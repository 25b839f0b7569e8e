// What every block of the dense GEMM does before and after its sums.
#pragma once

#include "kernels/cuda/experts/activation.cuh"
#include "kernels/cuda/experts/row_terms.cuh"
#include "kernels/cuda/experts/sm90/ptx.cuh"
#include "kernels/cuda/linear/multiply.cuh"

namespace moekern::cuda::linear {

constexpr int kMostTileTokens = 128;

// The matrices' `scales` are f32, which can be copied early. Any other scale is in `factors`.
struct Params : LinearCall {
  Activator activator;
  Plan plan;
};

__device__ inline float position_factor(const PositionScaling &scaling, int token) {
  return __fmaf_rn(scaling.scale, logf(periods_begun(scaling, token)), 1.0F);
}

// The block's rows of weights are its channels of `matrix`, and then those of `up`.
class Block {
public:
  __device__ explicit Block(const Params &params)
      : params_(params), tile_(params.plan.tile(blockIdx.x, params.output)) {}

  __device__ int rows() const { return tile_.channels * (params_.up.present() ? 2 : 1); }
  __device__ int tokens() const { return tile_.tokens; }

  template <Operands kOperands> __device__ const char *weights(int row) const {
    const Matrix &matrix = matrix_of(row);
    return static_cast<const char *>(matrix.data) +
           channel_of(row) * matrix.row_stride * size_of(weights_of(kOperands));
  }

  template <Operands kOperands> __device__ const char *token(int index) const {
    return static_cast<const char *>(params_.input.data) +
           (tile_.first_token + index) * params_.input.stride *
               (kOperands == Operands::e4m3 ? 1 : 2);
  }

  // Only hints: the kernel before this one may still be writing these.
  template <Operands kOperands, int kThreads> __device__ void prefetch() const {
    const Plan &plan = params_.plan;
    if (!has_dependent_launch(kArchitecture) ||
        static_cast<int>(blockIdx.x) >= plan.prefetching_blocks) {
      return;
    }
    const int warp = warp_index();
    if (lane_index() == 0) {
#pragma unroll 1
      for (int row = blockIdx.x / plan.channel_tiles + warp * plan.prefetch_step; row < rows();
           row += kThreads / kWarpSize * plan.prefetch_step) {
        prefetch_pieces(weights<kOperands>(row), plan.row_bytes * weight_pieces(kOperands));
        if (const Table &bias = matrix_of(row).bias; bias.present()) {
          prefetch_value(static_cast<const char *>(bias.data) +
                         channel_of(row) * bias.row_stride * size_of(bias.dtype));
        }
      }
    }
    prefetch_scales();
  }

  __device__ void prefetch_scales() const {
    if (const void *scale = own_scale(); scale != nullptr) {
      prefetch_value(scale);
    }
  }

  // Starts to copy what `finish` needs. That takes no registers, and holds up no other load.
  __device__ void fetch_factors() const {
    Factors &factors = shared_factors();
    const unsigned thread = threadIdx.x;
    if (warp_index() * kWarpSize >= tile_.tokens) {
      return;
    }
    if (thread < kScales) {
      const void *scale = own_scale();
      if (scale == nullptr) {
        factors.scales[thread] = 1.0F;
      }
      copy_4_if(scale != nullptr, &factors.scales[thread], scale);
    }
    if (has_position()) {
      const Rows &positions = params_.scaling.positions;
      const bool wide = positions.dtype == DType::i64;
      const int *source = static_cast<const int *>(positions.data) +
                          (tile_.first_token + thread) * positions.stride * (wide ? 2 : 1);
      int *destination = reinterpret_cast<int *>(&factors.positions[thread]);
      copy_4_if(true, destination, source);
      copy_4_if(wide, destination + 1, source + 1);
    }
  }

  // All threads call it, once they have stored their sums as [kParts][kTokens][sums_stride(kRows)].
  template <int kRows, int kTokens, int kParts, int kThreads>
  __device__ void finish(const float *sums) const {
    static_assert(kTokens <= kMostTileTokens && kTokens <= kThreads && kThreads % kRows == 0);
    Factors &factors = shared_factors();
    const int row = threadIdx.x % kRows;
    const int channel = tile_.first_channel + row;
    const int first_token = threadIdx.x / kRows;
    const bool works = row < tile_.channels && first_token < tile_.tokens;
    wait_for_copies();
    if (has_position()) {
      factors.of_token[threadIdx.x] = factor_at(factors.positions[threadIdx.x]);
    }
    __syncthreads();
    if (!works) {
      return;
    }
    const float bias = load_value_or(kNoBias, params_.matrix.bias, 0, channel);
    const float up_bias = load_value_or(kNoBias, params_.up.bias, 0, channel);
    const auto scale_of = [&](const Matrix &matrix, float copied) {
      return __fmul_rn(factors.scales[kInput], load_value_or(copied, matrix.factors, 0, 0));
    };
    const float scale = scale_of(params_.matrix, factors.scales[kMatrix]);
    const float up_scale = scale_of(params_.up, factors.scales[kUp]);
    const bool scaled = params_.scaling.positions.present() && channel < params_.scaling.columns;
#pragma unroll 1
    for (int token = first_token; token < tile_.tokens; token += kThreads / kRows) {
      const auto total = [&](int of_row) {
        float sum = 0.0F;
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          sum = __fadd_rn(sum, sums[(part * kTokens + token) * sums_stride(kRows) + of_row]);
        }
        return sum;
      };
      float value = __fmaf_rn(total(row), scale, bias);
      if (params_.up.present()) {
        float up = __fmaf_rn(total(row + tile_.channels), up_scale, up_bias);
        if (params_.activator.softcaps) {
          params_.activator.apply_softcaps(value, up);
        }
        value = params_.activator.gated(value, up);
      } else if (params_.activation.present()) {
        value = params_.activator.ungated(value);
      }
      store(tile_.first_token + token, channel,
            scaled ? __fmul_rn(value, factors.of_token[token]) : value, factors.scales[kOutput]);
    }
  }

private:
  enum : unsigned { kInput, kMatrix, kUp, kOutput, kScales };

  struct Factors {
    float scales[kScales];
    int64_t positions[kMostTileTokens]; // an i32 fills the first half
    float of_token[kMostTileTokens];
  };

  __device__ static Factors &shared_factors() {
    __shared__ Factors factors;
    return factors;
  }

  __device__ const Matrix &matrix_of(int row) const {
    return row < tile_.channels ? params_.matrix : params_.up;
  }
  __device__ int channel_of(int row) const {
    return tile_.first_channel + (row < tile_.channels ? row : row - tile_.channels);
  }

  // The scale that this thread fetches, if any.
  __device__ const void *own_scale() const {
    const unsigned thread = threadIdx.x;
    const void *scale = thread == kInput ? params_.input_scale : nullptr;
    scale = thread == kMatrix ? params_.matrix.scales.data : scale;
    scale = thread == kUp ? params_.up.scales.data : scale;
    return thread == kOutput ? params_.output_scale : scale;
  }

  __device__ bool has_position() const {
    return params_.scaling.positions.present() && static_cast<int>(threadIdx.x) < tile_.tokens;
  }

  __device__ float factor_at(int64_t &position) const {
    PositionScaling scaling = params_.scaling;
    scaling.positions.data = &position;
    return position_factor(scaling, 0);
  }

  __device__ static void prefetch_pieces(const char *row, int bytes) {
    const int skipped = static_cast<int>(-reinterpret_cast<uintptr_t>(row) % kPieceBytes);
    if (const int pieces = (bytes - skipped) / kPieceBytes; pieces > 0) {
      if constexpr (kArchitecture >= kHopper) {
        sm90::prefetch_to_l2(row + skipped, pieces * kPieceBytes);
      }
    }
  }

  __device__ void store(int token, int channel, float value, float output_scale) const {
    const Rows &output = params_.output;
    if (output.dtype == DType::f32) {
      output.row<float>(token)[channel] = value;
    } else if (output.dtype != DType::e4m3) {
      output.row<uint16_t>(token)[channel] =
          static_cast<uint16_t>(half_of(output.dtype).pack(value, 0.0F));
    } else {
      output.row<uint8_t>(token)[channel] =
          static_cast<uint8_t>(pack_e4m3(__fdiv_rn(value, usable_scale(output_scale)), 0.0F));
    }
  }

  const Params &params_;
  Tile tile_;
};

} // namespace moekern::cuda::linear
