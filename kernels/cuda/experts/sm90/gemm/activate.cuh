// What the grouped GEMM does to its sums before it stores them: factors, route weights, biases and
// the activation.
// A warp needs many more weights and biases than a lane can load in one go, so lanes share the
// loads and shuffle. See multiply_step for which thread holds which sum.
#pragma once

#include "kernels/cuda/experts/activation.cuh"
#include "kernels/cuda/experts/row_terms.cuh"
#include "kernels/cuda/experts/sm90/gemm/shared.cuh"

namespace moekern::cuda::sm90 {

// Before a tile's K loop, so that the Adjuster need not wait for memory. A thread takes a row.
__device__ inline void prefetch_terms(const GemmBank &bank, const Work &work) {
  const Pass &pass = bank.passes[work.pass];
  const unsigned thread = opaque(threadIdx.x);
  const int box = uniform(thread / kBoxRows);
  const int row = box_row(work, box) + static_cast<int>(thread % kBoxRows);
  const auto prefetch = [&](const Table &table) {
    prefetch_to_l1_if(table.present() && pass.holds(row),
                      static_cast<const char *>(table.data) +
                          table.index(work.expert, row - pass.first_row) * size_of(table.dtype));
  };
  prefetch(bank.weights[matrix_of(work, box)].factors);
  prefetch(bank.weights[matrix_of(work, box)].bias);
}

// Without kFactors the weights have none.
template <bool kFactors> class Adjuster {
public:
  __device__ Adjuster(const GemmJob &job, const GemmBank &bank, const Work &work, unsigned warp)
      : job_(job), bank_(bank), pass_(bank.passes[work.pass]), work_(work), warp_(warp),
        lane_(opaque(threadIdx.x) % kWarpSize) {}

  __device__ void adjust_wide(float (&sums)[kBoxRows]) const {
    constexpr int kLoads = kBoxRows / kWarpSize;
    float factors[2][kLoads];
    float biases[2][kLoads];
    RowTerms loaded[2 * kLoads];
    load_terms(loaded, [&](int i) { return Place{i / kLoads, i % kLoads * kWarpSize + lane_}; });
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      factors[i / kLoads][i % kLoads] = loaded[i].factor;
      biases[i / kLoads][i % kLoads] = loaded[i].bias;
    }
    const float weights[2] = {weight_before_bias(wide_route()),
                              weight_before_bias(wide_route() + 8)};
#pragma unroll
    for (int i = 0; i < kBoxRows; i += 4) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int box = i / (kBoxRows / 2);
        const int sum = i % (kBoxRows / 2) + odd;
        const RowTerms own{kFactors ? from_column(factors[box], sum) : 1.0F,
                           from_column(biases[box], sum)};
        sums[i + odd] = own.adjust(sums[i + odd], weights[0]);
        sums[i + odd + 2] = own.adjust(sums[i + odd + 2], weights[1]);
      }
    }
  }

  template <int kCount> __device__ void adjust_narrow(float (&sums)[2][kCount]) const {
    const auto has_factors = [&](int box) {
      return kFactors && bank_.weights[matrix_of(work_, box)].factors.present();
    };
    if (pass_.weighing != Weighing::before_bias && !has_factors(0) && !has_factors(1)) {
      return add_biases(sums);
    }
    RowTerms rows[4];
    load_terms(rows, [&](int i) { return narrow_place(i); });
    float weights[ceil_div(2 * kCount, kWarpSize)];
#pragma unroll
    for (int i = 0; i * kWarpSize < 2 * kCount; ++i) {
      weights[i] = weight_before_bias(i * kWarpSize + lane_);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float own = from_column(weights, i + odd);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float &sum = sums[j / 2][i + odd + j % 2 * 2];
          sum = rows[j].adjust(sum, own);
        }
      }
    }
  }

  // These two come after the others, if the pass weighs its outputs. `gathered` may be null.
  __device__ void weigh_wide(float (&sums)[kBoxRows], const float *gathered) const {
    const float weights[2] = {weight(wide_route(), gathered), weight(wide_route() + 8, gathered)};
#pragma unroll
    for (int i = 0; i < kBoxRows; ++i) {
      sums[i] = weigh_output(sums[i], weights[i / 2 % 2]);
    }
  }

  template <int kCount>
  __device__ void weigh_narrow(float (&sums)[2][kCount], const float *gathered) const {
    float weights[ceil_div(2 * kCount, kWarpSize)];
#pragma unroll
    for (int i = 0; i * kWarpSize < 2 * kCount; ++i) {
      weights[i] = weight(i * kWarpSize + lane_, gathered);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float own = from_column(weights, i);
      sums[0][i] = weigh_output(sums[0][i], own);
      sums[1][i] = weigh_output(sums[1][i], own);
    }
  }

private:
  // The first of this thread's two in a wide tile.
  __device__ int wide_route() const { return warp_ * 16 + lane_ / 4; }

  // The value for the column of sum `i`, where lane l holds those of columns l, l + 32, ...
  __device__ float from_column(const float *values, int i) const {
    return __shfl_sync(kAllLanes, values[i / 16], i / 4 % 4 * 8 + lane_ % 4 * 2 + i % 2);
  }

  struct Place {
    int box;
    int row;
  };

  // Of this thread's four weight rows. See multiply_narrow.
  __device__ Place narrow_place(int i) const {
    const int group = warp_ / 4;
    const int row = warp_ % 4 * 16 + i % 2 * 8 + lane_ / 4;
    const bool down = work_.pass == kDown;
    return {down ? group : i / 2, (down ? i / 2 : group) * kMmaRows + row};
  }

  // The usual case of adjust_narrow. Its code runs once for each tile, so its length is its cost.
  template <int kCount> __device__ void add_biases(float (&sums)[2][kCount]) const {
    uint32_t bits[4] = {};
    DType dtypes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Place place = narrow_place(i);
      const Table &bias = bank_.weights[matrix_of(work_, place.box)].bias;
      const int row = box_row(work_, place.box) + place.row;
      const int64_t index = bias.index(work_.expert, row - pass_.first_row);
      const bool wanted = bias.present() && pass_.holds(row);
      dtypes[i] = wanted ? bias.dtype : DType::none;
      load_float_bits(bits[i], bias.data, dtypes[i], index);
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float half = half_of(dtypes[row]).low(bits[row]);
      const float value = dtypes[row] == DType::f32 ? __uint_as_float(bits[row]) : half;
      const float bias = dtypes[row] == DType::none ? kNoBias : value;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float &sum = sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
        sum = __fadd_rn(sum, bias);
      }
    }
  }

  // With no branch. For no dtype, `bits` stay as they are.
  __device__ static void load_float_bits(uint32_t &bits, const void *data, DType dtype,
                                         int64_t index) {
    const int size = dtype == DType::f32 ? 4 : dtype == DType::none ? 0 : 2;
    asm volatile("{\n.reg .pred two, four;\nsetp.eq.b32 two, %2, 2;\nsetp.eq.b32 four, %2, 4;\n"
                 "@two ld.global.u16 %0, [%1];\n@four ld.global.b32 %0, [%1];\n}"
                 : "+r"(bits)
                 : "l"(static_cast<const char *>(data) + index * size), "r"(size));
  }

  // All loads start before the first is waited for. Channels outside the matrix stay zero, and so
  // cannot sway a scale.
  template <int kCount, class Locate>
  __device__ __forceinline__ void load_terms(RowTerms (&terms)[kCount], Locate locate) const {
    RawTerms raw[kCount];
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Place place = locate(i % kCount);
      const Weights &weights = bank_.weights[matrix_of(work_, place.box)];
      const int row = box_row(work_, place.box) + place.row;
      if (i < kCount) {
        raw[i] = {weights, work_.expert, pass_.holds(row) ? row - pass_.first_row : 0};
      } else if (pass_.holds(row)) {
        const RowTerms decoded = raw[i - kCount].decode(weights);
        terms[i - kCount] = {kFactors ? decoded.factor : 1.0F, decoded.bias};
      }
    }
  }

  __device__ float weight(int index, const float *gathered = nullptr) const {
    return gathered != nullptr ? gathered[index] : route_weight(job_, pass_, work_, index);
  }
  __device__ float weight_before_bias(int index) const {
    return pass_.weighing == Weighing::before_bias ? weight(index) : 1.0F;
  }

  const GemmJob &job_;
  const GemmBank &bank_;
  const Pass &pass_;
  const Work &work_;
  int warp_;
  int lane_;
};

// Activates the kCount sums of each box, and calls `write(block)` whenever `first` holds a block of
// kBoxRows output channels: once if gated, else for each box.
template <int kCount, class Write>
__device__ __forceinline__ void activate(const GemmBank &bank, const Work &work, float *first,
                                         float *second, Write write) {
  const int blocks = ceil_div(bank.passes[kGateUp].channels, kBoxRows);
  int block = box_row(work, 0) / kBoxRows;
  const int last = min(box_row(work, 1) / kBoxRows, blocks - 1);
#pragma unroll 1
  for (;; ++block) {
    activate_values<kCount>(bank.activator, work.gated, first, second);
    write(block);
    if (block >= last) {
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      first[i] = second[i];
    }
  }
}

} // namespace moekern::cuda::sm90
