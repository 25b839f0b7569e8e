// The epilogue of the portable GEMM. The sums pass through shared memory, so it is the same for
// every shape: a thread takes eight channels of one route at a time.
#pragma once

#include "kernels/cuda/activate_values.cuh"
#include "kernels/cuda/sm80/load.cuh"

namespace moekern::cuda::sm80 {

constexpr int kRun = 8; // channels
using Run = float[kRun];

// What the epilogue needs of a route. It is looked up while the first stages load.
struct Target {
  int row; // of the output; -1 if there is none
  float weight;
  float combine_weight;
};

__device__ inline bool combines(const Params &params) {
  return params.job.combines && !params.activates;
}

__device__ inline Target find_target(const Params &params, const Work &work, int route) {
  int row[1];
  find_rows<1>(params.job, params.pass.output, work, route, row);
  const float *weights = params.job.combine_weights;
  return {row[0], route_weight(params.job, params.pass, work, route),
          combines(params) && weights != nullptr && row[0] >= 0 ? weights[row[0]] : 1.0F};
}

__device__ inline float *spilled(const Params &params, int row, int channel) {
  return params.spill + int64_t{row} * params.pass.channels + channel;
}

// The whole warp calls it. Unless the scale is static, each 16 lanes hold a scale block, with zeros
// past the last channel.
__device__ inline void store_e4m3(const Params &params, bool wanted, int row, int channel,
                                  const float4 &low, const float4 &high, const ScaleRule &rule) {
  const Activations &output = params.pass.output;
  float scale;
  const uint2 values = quantize_block(low, high, rule, scale);
  if (wanted) {
    *reinterpret_cast<uint2 *>(output.row(row) + channel) = values;
    if (channel % kScaleBlock == 0 && !rule.is_static) {
      *output.scale(row, channel / kScaleBlock) = scale;
    }
  }
}

template <DType kWeights, int kVariant> class Writer {
public:
  __device__ Writer(const Params &params, const Work &work)
      : params_(params), lanes_(params.pass.gated ? kBoxRows / kRun : 2 * kBoxRows / kRun),
        offset_((own_thread() & (lanes_ - 1)) * kRun), channel_(work.first_channel + offset_),
        count_(work.count), rule_(quantizes() ? params.pass.output.static_scale() : nullptr) {
    const int expert = static_cast<int>(opaque(work.expert));
    const bool adjusts = params.pass.adjusts && channel_ < params.pass.channels;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        biases_[box][i] = kNoBias;
      }
      if (const Bias &bias = params.boxes[box].terms.bias; adjusts && bias.present()) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          biases_[box][i] = load_bias(bias, expert, channel_ + i);
        }
      }
    }
  }

  // The whole block calls it.
  __device__ void write(const float *sums, const Target *targets) const {
    constexpr int kStride = shape_of(kWeights, kVariant).sums_stride();
    constexpr int kThreads = shape_of(kWeights, kVariant).threads();
    const int shift = __ffs(lanes_) - 1;
#pragma unroll 1
    for (int base = 0; base < count_; base += kThreads >> shift) {
      const int route = base + static_cast<int>(own_thread() >> shift);
      const Target target = targets[min(route, count_ - 1)];
      const bool wanted = route < count_ && target.row >= 0 && channel_ < params_.pass.channels;
      Run values = {};
      if (wanted) {
        finish(sums + route * kStride + offset_, target.weight, values);
      }
      store(wanted, target, values);
    }
  }

private:
  static constexpr int kBoxRows = shape_of(kWeights, kVariant).box_rows;

  __device__ bool quantizes() const {
    return kWeights == DType::e4m3 && params_.pass.output.scales != nullptr;
  }

  __device__ void read(const float *sums, float weight, const Run &biases, Run &values) const {
    const float4 low = *reinterpret_cast<const float4 *>(sums);
    const float4 high = *reinterpret_cast<const float4 *>(sums + 4);
    const Run raw = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = weigh_and_bias(raw[i], weight, biases[i]);
    }
  }

  __device__ void finish(const float *sums, float weight, Run &values) const {
    read(sums, weight, biases_[0], values);
    if (!params_.activates) {
      return;
    }
    Run ups = {};
    if (params_.pass.gated) {
      read(sums + kBoxRows, weight, biases_[1], ups);
    }
    activate_values<kRun>(params_.activator, params_.pass.gated, values, ups);
  }

  __device__ void store(bool wanted, const Target &target, const Run &values) const {
    if (quantizes()) {
      const float4 low = {values[0], values[1], values[2], values[3]};
      const float4 high = {values[4], values[5], values[6], values[7]};
      if (!params_.plan.spills) {
        store_e4m3(params_, wanted, target.row, channel_, low, high, rule_);
      } else if (wanted) {
        auto *spill = reinterpret_cast<float4 *>(spilled(params_, target.row, channel_));
        spill[0] = low;
        spill[1] = high;
      }
      return;
    }
    uint4 packed = pack_bf16(values);
    if (combines(params_)) {
      Run combined = {};
      add_row(combined, target.combine_weight, packed);
      packed = pack_bf16(combined);
    }
    store_if(wanted, params_.pass.output.row(target.row) + channel_ * 2, packed);
  }

  const Params &params_;
  int lanes_; // for each route
  int offset_;
  int channel_;
  int count_;
  ScaleRule rule_;
  Run biases_[2];
};

// See Plan::spills. The whole block calls it, after a barrier, once it has spilled `channels`
// channels of all routes of the bank's tile `tile`.
__device__ inline void quantize_if_last(const Params &params, const Work &work, int tile,
                                        int channels) {
  constexpr int kLanes = kScaleBlock / kRun;
  const int block = work.first_channel / kScaleBlock;
  bool last = false;
  if (own_thread() == 0) {
    int *arrivals = params.arrivals + tile * ceil_div(params.pass.channels, kScaleBlock) + block;
    const int width = min(params.pass.channels - block * kScaleBlock, int{kScaleBlock});
    last = exchange_add(arrivals, channels) + channels >= width;
    if (last) {
      *arrivals = 0;
    }
  }
  if (!__syncthreads_or(last)) {
    return;
  }
  const int channel = block * kScaleBlock + own_thread() % kLanes * kRun;
#pragma unroll 1
  for (int base = 0; base < work.count; base += blockDim.x / kLanes) {
    int row[1];
    find_rows<1>(params.job, params.pass.output, work, base + own_thread() / kLanes, row);
    const bool wanted = row[0] >= 0 && channel < params.pass.channels;
    const float *values = spilled(params, row[0], channel);
    const float4 low = as_floats(load_fresh_if(wanted, values));
    const float4 high = as_floats(load_fresh_if(wanted, values + 4));
    store_e4m3(params, wanted, row[0], channel, low, high, ScaleRule());
  }
}

} // namespace moekern::cuda::sm80
