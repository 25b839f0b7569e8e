// The epilogue of the portable GEMM. The sums pass through shared memory, so it is the same for
// every shape: a thread takes eight channels of one route at a time.
#pragma once

#include "kernels/cuda/experts/activation.cuh"
#include "kernels/cuda/experts/row_terms.cuh"
#include "kernels/cuda/experts/sm80/load.cuh"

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
  const int first = params.pass.first_row;
  return params.spill + int64_t{row} * (params.pass.channels - first) + (channel - first);
}

// The whole warp calls it. Unless the scale is static, each 16 lanes hold a scale block, with zeros
// for the channels that the pass lacks.
__device__ inline void store_e4m3(const Params &params, bool wanted, int row, int channel,
                                  const float4 &low, const float4 &high, const ScaleRule &rule) {
  const Activations &output = params.pass.output;
  float scale;
  const uint2 values = quantize_block(low, high, rule, scale);
  if (wanted) {
    *reinterpret_cast<uint2 *>(output.row(row) + channel) = values;
    if ((channel % kScaleBlock == 0 || channel == params.pass.first_row) && !rule.is_static) {
      *output.scale(row, channel / kScaleBlock) = scale;
    }
  }
}

template <WeightKind kKind, int kVariant> class Writer {
public:
  __device__ Writer(const Params &params, const Work &work)
      : params_(params), lanes_(params.pass.gated ? kBoxRows / kRun : 2 * kBoxRows / kRun),
        offset_((own_thread() & (lanes_ - 1)) * kRun), channel_(work.first_channel + offset_),
        count_(work.count), rule_(quantizes() ? params.pass.output.static_scale() : nullptr,
                                  params.pass.output.quantization) {}

  // The whole block calls it, and then `write` after a barrier.
  __device__ void fetch_terms(const Work &work, RowTerms *terms) const {
    const Pass &pass = params_.pass;
    const int expert = static_cast<int>(opaque(work.expert));
#pragma unroll 1
    for (int place = own_thread(); pass.adjusts && place < 2 * kBoxRows; place += kThreads) {
      const int row = work.first_channel + (pass.gated ? place % kBoxRows : place);
      const Weights &weights = params_.boxes[place / kBoxRows];
      terms[place] = pass.holds(row)
                         ? RawTerms(weights, expert, row - pass.first_row).decode(weights)
                         : RowTerms();
    }
  }

  __device__ void write(const float *sums, const RowTerms *terms, const Target *targets) const {
    constexpr int kStride = shape_of(kKind, kVariant).sums_stride();
    if constexpr (shape_of(kKind, kVariant).routes > 2 * kGroup) {
      if (only_rounds()) {
        return write_rounded(sums, targets);
      }
    }
    const RowTerms *own[] = {terms + offset_, terms + offset_ % kBoxRows + kBoxRows};
    // Shapes with many routes have the registers to hold these, and the rounds to gain by it.
    RowTerms held[2][kRun];
    if constexpr (shape_of(kKind, kVariant).routes > 2 * kGroup) {
      if (params_.pass.adjusts) {
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) {
          held[i / kRun][i % kRun] = own[i / kRun][i % kRun];
        }
      }
      own[0] = held[0];
      own[1] = held[1];
    }
    const int shift = __ffs(lanes_) - 1;
#pragma unroll 1
    for (int base = 0; base < count_; base += kThreads >> shift) {
      const int route = base + static_cast<int>(own_thread() >> shift);
      const Target target = targets[min(route, count_ - 1)];
      const bool wanted = route < count_ && target.row >= 0 && params_.pass.holds(channel_);
      Run values = {};
      if (wanted) {
        finish(sums + route * kStride + offset_, target.weight, own, values);
      }
      store(wanted, target, values);
    }
  }

private:
  static constexpr int kBoxRows = shape_of(kKind, kVariant).box_rows;
  static constexpr int kThreads = shape_of(kKind, kVariant).threads();

  __device__ bool quantizes() const {
    return promotes(kKind) && params_.pass.output.scales != nullptr;
  }

  __device__ Half half() const {
    return {kKind == WeightKind::f16 || (kKind != WeightKind::bf16 && params_.job.f16)};
  }

  // As down does in most layers.
  __device__ bool only_rounds() const {
    const Pass &pass = params_.pass;
    return !params_.activates && !pass.adjusts && !pass.weighs_outputs() && !combines(params_) &&
           !quantizes();
  }

  // With no branches, the loads of several routes overlap.
  __device__ void write_rounded(const float *sums, const Target *targets) const {
    constexpr int kStride = shape_of(kKind, kVariant).sums_stride();
    constexpr int kLanes = 2 * kBoxRows / kRun;
    constexpr int kRoutesAtOnce = 4 * kThreads / kLanes;
    static_assert(shape_of(kKind, kVariant).routes % kRoutesAtOnce == 0);
#pragma unroll 1
    for (int first = static_cast<int>(own_thread() / kLanes); first < count_;
         first += kRoutesAtOnce) {
#pragma unroll
      for (int i = 0; i < kRoutesAtOnce; i += kThreads / kLanes) {
        const int row = targets[first + i].row;
        Run values;
        read_run(sums + (first + i) * kStride + offset_, values);
        store_if(first + i < count_ && row >= 0 && params_.pass.holds(channel_),
                 params_.pass.output.row(row) + channel_ * 2, half().pack(values));
      }
    }
  }

  __device__ static void read_run(const float *sums, Run &values) {
    const auto *aligned =
        static_cast<const float *>(__builtin_assume_aligned(sums, sizeof(float4)));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = aligned[i];
    }
  }

  __device__ void read(const float *sums, float weight, const RowTerms *terms, Run &values) const {
    Run raw;
    read_run(sums, raw);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = params_.pass.adjusts ? terms[i].adjust(raw[i], weight) : raw[i];
    }
  }

  __device__ void finish(const float *sums, float weight, const RowTerms *const *terms,
                         Run &values) const {
    if (params_.pass.weighs_outputs()) {
      read(sums, 1.0F, terms[0], values);
#pragma unroll
      for (float &value : values) {
        value = weigh_output(value, weight);
      }
      return;
    }
    read(sums, weight, terms[0], values);
    if (!params_.activates) {
      return;
    }
    Run ups = {};
    if (params_.pass.gated) {
      read(sums + kBoxRows, weight, terms[1], ups);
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
    uint4 packed = half().pack(values);
    if (combines(params_)) {
      Run combined = {};
      add_row(combined, target.combine_weight, packed, half());
      packed = half().pack(combined);
    }
    store_if(wanted, params_.pass.output.row(target.row) + channel_ * 2, packed);
  }

  const Params &params_;
  int lanes_; // for each route
  int offset_;
  int channel_;
  int count_;
  ScaleRule rule_;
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
    const int width = min(params.pass.channels, (block + 1) * kScaleBlock) -
                      max(params.plan.first_channel, block * kScaleBlock);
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
    const bool wanted = row[0] >= 0 && params.pass.holds(channel);
    const float *values = spilled(params, row[0], channel);
    const float4 low = as_floats(load_fresh_if(wanted, values));
    const float4 high = as_floats(load_fresh_if(wanted, values + 4));
    store_e4m3(params, wanted, row[0], channel, low, high,
               ScaleRule(nullptr, params.pass.output.quantization));
  }
}

} // namespace moekern::cuda::sm80
