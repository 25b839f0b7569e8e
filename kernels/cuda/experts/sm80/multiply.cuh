// A warp's sums in the portable GEMM: the one place that says which k meets which slot of an MMA.
//
// An MMA's upper eight rows are a group of box 0, and its lower eight the same group of box 1; with
// packed weights or e4m3 activations, its rows are a panel. Its columns are a group of routes.
// Warps take runs of rows, and groups of routes in turn, so that a tile that is not full spares
// them all alike.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/sm80/fragments.cuh"
#include "kernels/cuda/experts/sm80/load.cuh"
#include "kernels/cuda/experts/sm80/operands.cuh"

namespace moekern::cuda::sm80 {

template <WeightKind kKind, int kVariant> class Sums {
public:
  __device__ Sums(int warp, int routes)
      : first_row_(warp % kRowWarps * kRowGroups * kRowPitch),
        first_route_(warp / kRowWarps * kGroup), routes_(routes) {}

  template <class Operands>
  __device__ __forceinline__ void add(const char *stage, const Format &format,
                                      const packing::Overflow &overflow) {
    if constexpr (dequantizes(kKind)) {
      constexpr int kSpan = shape_of(kKind, kVariant).span;
      // Only slivers have too few warps to hide the loads that start a step.
#pragma unroll(kRouteGroups > 1 ? 1 : kSpan)
      for (int step = 0; step < kSpan; ++step) {
        add_dequantized<Operands>(stage, format, overflow, step);
      }
    } else if constexpr (kHoldsWeights) {
      add_promoted<Operands, kRouteGroups>(stage, format);
    } else {
      add_step<Operands>(stage, format);
    }
  }

  // Only the reading differs between formats, so all share the code that follows it.
  __device__ __forceinline__ void add_blocks(const char *stage,
                                             const BlockLoader<kVariant> &weights, int step,
                                             const Params &params) {
    StepCodes codes[kRowGroups];
    weights.read(step, codes);
    Fragment fragments[packing::kSlices][kRowGroups];
    visit_rounding(
        params.job.f16,
        params.pass.format.layout, [&]<bool kF16, bool kE4m3>() __attribute__((always_inline)) {
#pragma unroll
          for (int i = 0; i < packing::kSlices * kRowGroups; ++i) {
            fragments[i / kRowGroups][i % kRowGroups] =
                codes[i % kRowGroups].template dequantize<kF16, kE4m3>(i / kRowGroups);
          }
          add_fragments<kF16>(stage, fragments, 0);
        });
  }

  // To sums[route * sums_stride + box * box_rows + row].
  __device__ void store(float *sums, float make_up) const {
    constexpr int kStride = shape_of(kKind, kVariant).sums_stride();
    constexpr int kLower = kInPanels ? kGroup : kBoxRows;
    float *own = sums + own_route() * kStride + first_row_ + lane_ / 4;
    for_each<kRowGroups, kRouteGroups>([&](int rows, int group, int i) {
      const float sum = values_[rows][group][i];
      own[(group * kRouteStride + i % 2) * kStride + i / 2 * kLower + rows * kRowPitch] =
          kKind == WeightKind::packed ? __fmul_rn(sum, make_up) : sum;
    });
  }

private:
  static constexpr int kBoxRows = shape_of(kKind, kVariant).box_rows;
  static constexpr int kRoutes = shape_of(kKind, kVariant).routes;
  static constexpr int kRowWarps = shape_of(kKind, kVariant).row_warps;
  static constexpr int kRouteStride = shape_of(kKind, kVariant).route_warps * kGroup;
  static constexpr bool kHoldsWeights = shape_of(kKind, kVariant).holds_weights;
  static constexpr bool kInPanels = has_panels(kKind) || promotes(kKind);
  static constexpr int kRowPitch = kInPanels ? packing::kPanelRows : kGroup;
  static constexpr int kRowGroups = shape_of(kKind, kVariant).row_groups();
  static constexpr int kRouteGroups = kRoutes / kRouteStride;

  // A lane's sums of an MMA are for this route and the next, in its upper and then its lower row.
  __device__ int own_route() const { return first_route_ + lane_ % 4 * 2; }

  template <int kRows, int kGroups, class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroups * kRows * 4; ++i) {
      visit(i / 4 % kRows, i / 4 / kRows, i % 4);
    }
  }

  // For no more groups than it takes.
  template <class Operands, int kFewer = 0>
  __device__ __forceinline__ void add_step(const char *stage, const Format &format) {
    constexpr int kUsed = kFewer + (kRouteGroups > 2 ? 2 : 1);
    if constexpr (kUsed < kRouteGroups) {
      if (routes_ > kUsed * kRouteStride) {
        return add_step<Operands, kUsed>(stage, format);
      }
    }
    if constexpr (promotes(kKind)) {
      add_promoted<Operands, kUsed>(stage, format);
    } else {
      add_plain<Operands, kUsed>(stage);
    }
  }

  template <class Operands, int kUsed>
  __device__ __forceinline__ void add_plain(const char *stage) {
    const int row = lane_ % kGroup;
    const int matrix = lane_ / kGroup;
    const uint32_t weights = shared_address(stage) +
                             (matrix % 2 * kBoxRows + first_row_) * kStepBytes +
                             swizzled(row, matrix / 2);
    const uint32_t tokens = own_tokens(stage, 0);
    uint4 token_words[kUsed]; // of two slices
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      typename Operands::Operand columns[kUsed];
#pragma unroll
      for (int group = 0; group < kUsed; ++group) {
        columns[group] = Operands::tokens(read_tokens(tokens, group, slice, token_words[group]));
      }
#pragma unroll
      for (int rows = 0; rows < kRowGroups; ++rows) {
        const uint4 words = load_matrices(at_slice(weights, slice) + rows * kGroup * kStepBytes);
        const auto upper = Operands::weights({words.x, words.z});
        const auto lower = Operands::weights({words.y, words.w});
#pragma unroll
        for (int group = 0; group < kUsed; ++group) {
          Operands::multiply(values_[rows][group], upper, lower, columns[group]);
        }
      }
    }
  }

  // A step of some panels and a slice of some groups of routes, as the MMAs take them.
  template <class Panel, int kPanels, int kGroups> struct Held {
    Panel panels[kPanels];
    E4m3Operands::Operand halves[kStepSlices][kPanels][2];
    E4m3Operands::Operand columns[kGroups];
    uint4 token_words[kGroups];
  };

  template <class Operands, int kUsed>
  __device__ __forceinline__ void add_promoted(const char *stage, const Format &format) {
    using Panel = E4m3Panel<Operands, kVariant>;
    // A scale for each slice takes the registers of a second panel.
    constexpr int kPanels = !kHoldsWeights ? kRowGroups : Panel::kSlices > 1 ? 2 : 1;
    constexpr int kGroups = kHoldsWeights ? 2 : kUsed;
#pragma unroll
    for (int panel = 0; panel < kRowGroups; panel += kPanels) {
      Held<Panel, kPanels, kGroups> held;
#pragma unroll
      for (int group = 0; group < kUsed; group += kGroups) {
        // The first test never fails, but without it ptxas keeps those products until the last.
        if (kHoldsWeights && group * kRouteStride >= opaque(routes_)) {
          break;
        }
#pragma unroll
        for (int i = 0; i < kPanels && group == 0; ++i) {
          held.panels[i] = Panel(stage, format, first_row_, panel + i, lane_);
        }
        add_products(stage, held, panel, group, group + kGroups < kUsed);
      }
    }
  }

  // The first groups' MMAs hide the reading of the weights. With `more`, the promotion hides that
  // of the next groups' first slice.
  template <class Panel, int kPanels, int kGroups>
  __device__ __forceinline__ void add_products(const char *stage,
                                               Held<Panel, kPanels, kGroups> &held, int first_panel,
                                               int first_group, bool more) {
    constexpr int kOffset = shape_of(kKind, kVariant).scales_offset();
    const float *scales = reinterpret_cast<const float *>(stage + kOffset) + own_route();
    const auto read_columns = [&](int first, int slice) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        held.columns[i] = read_e4m3_tokens(stage, first + i, slice, held.token_words[i]);
      }
    };
#pragma unroll
    for (int start = 0; start < kStepSlices; start += Panel::kSlices) {
      float products[kPanels][kGroups][4] = {};
#pragma unroll
      for (int slice = start; slice < start + Panel::kSlices; ++slice) {
        if (slice > 0 || first_group == 0) {
          read_columns(first_group, slice);
        }
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          auto &[upper, lower] = held.halves[slice][panel];
          if (first_group == 0) {
            const auto [words] = held.panels[panel].read(slice);
            upper = E4m3Operands::weights({words[0], words[2]});
            lower = E4m3Operands::weights({words[1], words[3]});
          }
#pragma unroll
          for (int i = 0; i < kGroups; ++i) {
            E4m3Operands::multiply(products[panel][i], upper, lower, held.columns[i]);
          }
        }
      }
      if (more && start + Panel::kSlices == kStepSlices) {
        read_columns(first_group + kGroups, 0);
      }
      for_each<kPanels, kGroups>([&](int panel, int group, int i) {
        float &total = values_[first_panel + panel][first_group + group][i];
        total = promote(total, products[panel][group][i],
                        scales[(first_group + group) * kRouteStride + i % 2],
                        held.panels[panel].scale(start, i / 2));
      });
    }
  }

  template <class Operands>
  __device__ __forceinline__ void add_dequantized(const char *stage, const Format &format,
                                                  const packing::Overflow &overflow, int step) {
    Fragment fragments[packing::kSlices][kRowGroups];
#pragma unroll
    for (int rows = 0; rows < kRowGroups; ++rows) {
      const Fragments<Operands, kVariant> weights(stage, format, overflow,
                                                  first_row_ + rows * kRowPitch, step, lane_);
#pragma unroll
      for (int slice = 0; slice < packing::kSlices; ++slice) {
        fragments[slice][rows] = weights.dequantize(slice);
      }
    }
    add_fragments<Operands::kF16>(stage, fragments, step);
  }

  // The step's weights wait in registers for the routes, which come a quarter at a time. The first
  // quarter's MMAs hide the dequantising.
  template <bool kF16>
  __device__ __forceinline__ void
  add_fragments(const char *stage, const Fragment (&fragments)[packing::kSlices][kRowGroups],
                int step) {
    constexpr int kAtOnce = ceil_div(kRouteGroups, 4);
    static_assert(kRouteStride == kGroup);
    const uint32_t tokens = own_tokens(stage, step);
#pragma unroll
    for (int first = 0; first < kRouteGroups; first += kAtOnce) {
      if (first > 0 && first * kGroup >= routes_) {
        return;
      }
      uint4 token_words[kAtOnce];
#pragma unroll
      for (int slice = 0; slice < packing::kSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint2 column = read_tokens(tokens, first + i, slice, token_words[i]);
#pragma unroll
          for (int rows = 0; rows < kRowGroups; ++rows) {
            const auto &pairs = fragments[slice][rows].pairs;
            mma<kF16>(values_[rows][first + i], {pairs[0], pairs[2]}, {pairs[1], pairs[3]}, column);
          }
        }
      }
    }
  }

  // Where this lane points ldmatrix for the first slice of the warp's first routes.
  __device__ uint32_t own_tokens(const char *stage, int step) const {
    constexpr Shape kShape = shape_of(kKind, kVariant);
    return shared_address(stage) + kShape.routes_offset(step) +
           (kRouteStride > kGroup ? first_route_ * kStepBytes : 0) +
           swizzled(lane_ % kGroup, lane_ / kGroup);
  }

  // An even slice leaves the next in `words`.
  __device__ __forceinline__ static uint2 read_tokens(uint32_t tokens, int group, int slice,
                                                      uint4 &words) {
    if (slice % 2 != 0) {
      return {words.z, words.w};
    }
    words = load_matrices(at_slice(tokens, slice) + group * kRouteStride * kStepBytes);
    return {words.x, words.y};
  }

  __device__ __forceinline__ E4m3Operands::Operand read_e4m3_tokens(const char *stage, int group,
                                                                    int slice, uint4 &words) const {
    constexpr Shape kShape = shape_of(kKind, kVariant);
    if constexpr (kShape.widens_tokens) {
      const int offset = kShape.routes_offset() + widened_row(group * kGroup) * kStepBytes;
      const auto [pairs] = read_slice(shared_address(stage) + offset, slice, lane_);
      return {{pairs[0], pairs[1]}, {pairs[2], pairs[3]}};
    } else {
      return E4m3Operands::tokens(read_tokens(own_tokens(stage, 0), group, slice, words));
    }
  }

  float values_[kRowGroups][kRouteGroups][4] = {};
  int first_row_;
  int first_route_;
  int routes_;
  int lane_ = static_cast<int>(opaque(threadIdx.x) % kWarpSize);
};

} // namespace moekern::cuda::sm80
