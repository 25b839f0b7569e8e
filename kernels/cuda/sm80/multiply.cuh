// A warp's sums in the portable GEMM: the one place that says which k meets which slot of an MMA.
//
// An MMA's upper eight rows are a group of box 0, its lower eight the same group of box 1, and its
// columns a group of routes. Warps take runs of row groups, and groups of routes in turn, so that a
// tile that is not full spares them all alike.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/sm80/formats.cuh"
#include "kernels/cuda/sm80/plan.h"

namespace moekern::cuda::sm80 {

template <DType kWeights, int kVariant> class Sums {
public:
  __device__ Sums(int warp, int routes)
      : first_row_(warp % kRowWarps * kRowGroups * kGroup), first_route_(warp / kRowWarps * kGroup),
        routes_(routes) {}

  // Adds one step, for no more groups than it takes.
  template <int kUsed = 0> __device__ __forceinline__ void add(const char *stage) {
    constexpr int kNext = kUsed + (kRouteGroups > 2 ? 2 : 1);
    if constexpr (kNext == kRouteGroups) {
      add_groups<kNext>(stage);
    } else if (routes_ <= kNext * kRouteStride) {
      add_groups<kNext>(stage);
    } else {
      add<kNext>(stage);
    }
  }

  // To sums[route * sums_stride + box * box_rows + row].
  __device__ void store(float *sums) const {
    constexpr int kStride = shape_of(kWeights, kVariant).sums_stride();
    float *own = sums + own_route() * kStride + first_row_ + lane_ / 4;
    for_each<kRouteGroups>([&](int rows, int group, int i) {
      own[(group * kRouteStride + i % 2) * kStride + i / 2 * kBoxRows + rows * kGroup] =
          values_[rows][group][i];
    });
  }

private:
  using Policy = Format<kWeights>;
  static constexpr int kBoxRows = shape_of(kWeights, kVariant).box_rows;
  static constexpr int kRoutes = shape_of(kWeights, kVariant).routes;
  static constexpr int kRowWarps = shape_of(kWeights, kVariant).row_warps;
  static constexpr int kRouteStride = shape_of(kWeights, kVariant).route_warps * kGroup;
  static constexpr bool kScaled = shape_of(kWeights, kVariant).scaled;
  static constexpr int kRowGroups = kBoxRows / kRowWarps / kGroup;
  static constexpr int kRouteGroups = kRoutes / kRouteStride;
  using Values = float[kRowGroups][kRouteGroups][4];

  // A lane's sums of an MMA are for this route and the next, in box 0 and then in box 1.
  __device__ int own_route() const { return first_route_ + lane_ % 4 * 2; }

  template <int kUsed, class Visit> __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kUsed * kRowGroups * 4; ++i) {
      visit(i / 4 % kRowGroups, i / 4 / kRowGroups, i % 4);
    }
  }

  template <int kUsed> __device__ __forceinline__ void add_groups(const char *stage) {
    if constexpr (kScaled) {
      constexpr int kOffset = shape_of(kWeights, kVariant).scales_offset();
      const float *scales = reinterpret_cast<const float *>(stage + kOffset);
      Values products = {};
      multiply<kUsed>(stage, products);
      for_each<kUsed>([&](int rows, int group, int i) {
        float &total = values_[rows][group][i];
        total =
            promote(total, products[rows][group][i],
                    scales[own_route() + group * kRouteStride + i % 2], scales[kRoutes + i / 2]);
      });
    } else {
      multiply<kUsed>(stage, values_);
    }
  }

  template <int kUsed>
  __device__ __forceinline__ void multiply(const char *stage, Values &into) const {
    const int row = lane_ % kGroup;
    const int matrix = lane_ / kGroup;
    const uint32_t weights =
        shared_address(stage) + (matrix % 2 * kBoxRows + first_row_) * kStepBytes;
    const uint32_t tokens = shared_address(stage) + (2 * kBoxRows + first_route_) * kStepBytes;
    uint4 token_words[kUsed]; // of two slices
#pragma unroll
    for (int slice = 0; slice < kStepPieces / 2; ++slice) {
      typename Policy::Operand columns[kUsed];
#pragma unroll
      for (int group = 0; group < kUsed; ++group) {
        uint4 &words = token_words[group];
        if (slice % 2 == 0) {
          words = load_matrices(tokens + swizzled(row, 2 * slice + matrix) +
                                group * kRouteStride * kStepBytes);
        }
        columns[group] =
            Policy::tokens(slice % 2 == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w});
      }
#pragma unroll
      for (int rows = 0; rows < kRowGroups; ++rows) {
        const uint4 words = load_matrices(weights + swizzled(row, 2 * slice + matrix / 2) +
                                          rows * kGroup * kStepBytes);
        const auto upper = Policy::weights({words.x, words.z});
        const auto lower = Policy::weights({words.y, words.w});
#pragma unroll
        for (int group = 0; group < kUsed; ++group) {
          Policy::multiply(into[rows][group], upper, lower, columns[group]);
        }
      }
    }
  }

  Values values_ = {};
  int first_row_;
  int first_route_;
  int routes_;
  int lane_ = static_cast<int>(opaque(threadIdx.x) % kWarpSize);
};

} // namespace moekern::cuda::sm80
