// From sums in registers to the output, with the arithmetic of linear::Block::finish.
//
// Four lanes hold a run of one token's channels, as wgmma leaves them: value i of lane l is that of
// channel first + i / 2 * 8 + l % 4 * 2 + i % 2. The whole warp calls these.
#pragma once

#include "kernels/cuda/experts/sm90/linear/shared.cuh"
#include "kernels/cuda/linear/block.cuh"

namespace moekern::cuda::sm90 {

template <bool kScaled> class LinearEpilogue {
public:
  __device__ explicit LinearEpilogue(const LinearParams &params)
      : params_(params), scale_(scale_of(params.matrix)), up_scale_(scale_of(params.up)) {}

  template <int kCount>
  __device__ __forceinline__ void finish(int token, int first, float (&values)[kCount]) const {
    adjust(params_.matrix, scale_, first, values);
    if (params_.activation.present()) {
      apply_recipe<kCount>(params_.activator, false, values, values);
    }
    store(token, first, values);
  }

  template <int kCount>
  __device__ __forceinline__ void finish(int token, int first, float (&gates)[kCount],
                                         float (&ups)[kCount]) const {
    adjust(params_.matrix, scale_, first, gates);
    adjust(params_.up, up_scale_, first, ups);
    if (params_.activator.softcaps) {
      apply_softcaps<kCount>(params_.activator, gates, ups);
    }
    apply_recipe<kCount>(params_.activator, true, gates, ups);
    store(token, first, gates);
  }

private:
  __device__ static int quarter() { return lane_index() % 4; }
  __device__ static int channel_of(int first, int i) {
    return first + quarter() * 2 + i / 2 * 8 + i % 2;
  }
  __device__ static float or_one(const float *scale) { return scale != nullptr ? *scale : 1.0F; }

  __device__ float scale_of(const Matrix &matrix) const {
    if constexpr (kScaled) {
      const Table &scale = matrix.factors.present() ? matrix.factors : matrix.scales;
      return __fmul_rn(or_one(params_.input_scale), load_value_or(1.0F, scale, 0, 0));
    } else {
      return 1.0F;
    }
  }

  template <int kCount>
  __device__ __forceinline__ void adjust(const Matrix &matrix, float scale, int first,
                                         float (&sums)[kCount]) const {
    const Table &bias = matrix.bias;
    const auto with = [&](auto bias_at) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int channel = min(channel_of(first, i), params_.output.cols - 1);
        sums[i] = __fmaf_rn(sums[i], scale, bias_at(bias.index(0, channel)));
      }
    };
    if (bias.dtype == DType::f32) {
      with([&](int64_t at) { return static_cast<const float *>(bias.data)[at]; });
    } else if (bias.present()) {
      with([&](int64_t at) {
        return half_of(bias.dtype).low(static_cast<const uint16_t *>(bias.data)[at]);
      });
    } else if (kScaled) {
      with([](int64_t) { return kNoBias; });
    }
  }

  template <int kCount>
  __device__ __forceinline__ void store(int token, int first, float (&values)[kCount]) const {
    const Rows &output = params_.output;
    if (const PositionScaling &scaling = params_.scaling; scaling.positions.present()) {
      const float factor = linear::position_factor(scaling, min(token, output.rows - 1));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] =
            channel_of(first, i) < scaling.columns ? __fmul_rn(values[i], factor) : values[i];
      }
    }
    const int room = token < output.rows ? output.cols - first : 0;
    if (output.dtype == DType::f32) {
      store_floats(output.row<float>(token) + first, room, values);
      return;
    }
    uint32_t pairs[kCount / 2];
    const auto pack = [&](auto two) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        pairs[i / 2] = two(values[i], values[i + 1]);
      }
    };
    if (output.dtype == DType::e4m3) {
      const float scale = usable_scale(or_one(params_.output_scale));
      pack([&](float a, float b) { return pack_e4m3(__fdiv_rn(a, scale), __fdiv_rn(b, scale)); });
      store_pairs(output.row<uint8_t>(token) + first, room, pairs);
      return;
    }
    if (output.dtype == DType::f16) {
      pack([](float a, float b) { return pack_f16(a, b); });
    } else {
      pack([](float a, float b) { return pack_bf16(a, b); });
    }
    store_pairs(output.row<uint16_t>(token) + first, room, pairs);
  }

  // Whether the output's rows are made of aligned runs of `count` values.
  template <class Value> __device__ bool in_runs(unsigned count) const {
    const Rows &output = params_.output;
    return (reinterpret_cast<uintptr_t>(output.data) / sizeof(Value) | output.stride |
            output.cols) %
               count ==
           0;
  }

  template <int kCount>
  __device__ __forceinline__ void store_floats(float *to, int room,
                                               const float (&values)[kCount]) const {
    if (in_runs<float>(2)) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        if (channel_of(0, i) < room) {
          *reinterpret_cast<float2 *>(to + channel_of(0, i)) = {values[i], values[i + 1]};
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (channel_of(0, i) < room) {
        to[channel_of(0, i)] = values[i];
      }
    }
  }

  // Of four words in four lanes.
  __device__ static uint4 transposed(uint32_t *words) {
#pragma unroll
    for (int distance = 1; distance <= 2; ++distance) {
      const bool second = (quarter() & distance) != 0;
#pragma unroll
      for (const int low : {0, 3 - distance}) {
        uint32_t &a = words[low], &b = words[low + distance];
        const uint32_t other = __shfl_xor_sync(kAllLanes, second ? a : b, distance);
        a = second ? other : a;
        b = second ? b : other;
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // Where it can, a lane stores eight neighbours, so that whole sectors are written.
  template <class Value, int kPairs>
  __device__ __forceinline__ void store_pairs(Value *to, int room,
                                              uint32_t (&pairs)[kPairs]) const {
    if (kPairs % 4 == 0 && in_runs<Value>(8)) {
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i) {
        const uint4 run = transposed(pairs + 4 * i);
        if (const int channel = (4 * i + quarter()) * 8; channel < room && sizeof(Value) == 2) {
          *reinterpret_cast<uint4 *>(to + channel) = run;
        } else if (channel < room) {
          *reinterpret_cast<uint2 *>(to + channel) = {run.x | run.y << 16, run.z | run.w << 16};
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      if (channel_of(0, i) < room) {
        to[channel_of(0, i)] = static_cast<Value>(pairs[i / 2] >> (i % 2 * 8 * sizeof(Value)));
      }
    }
  }

  const LinearParams &params_;
  float scale_, up_scale_;
};

} // namespace moekern::cuda::sm90
