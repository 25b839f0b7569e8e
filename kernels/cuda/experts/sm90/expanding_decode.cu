// Hopper's build of the decode kernel for four-bit weights with e4m3 activations.
#include "kernels/cuda/experts/sm90/decode_sums.cuh"
#include "kernels/cuda/experts/sm90/expanded_sums.cuh"

namespace moekern::cuda::sm90 {
namespace {

// A warp's way along a panel.
template <class Expander> class ExpandedSums {
public:
  static constexpr int kCount = 4; // one group of columns

  __device__ ExpandedSums(const Format &format, float (&sums)[kCount])
      : format_(Expander::known(format)), sums_(sums) {}

  __device__ int step_bytes() const { return packing::four_bit_offset(format_, 2); }

  // Four warps call it together. A row that ends half way has zeros for the rest of its tokens, so
  // the first half's weights serve again.
  __device__ __forceinline__ void add(const char *weights, bool is_first, bool ends_half_way,
                                      const char *tokens, const float *token_scales) {
    const int lane = decode::own_lane();
    Scales scales[2];
    uint4 words[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = ends_half_way ? 0 : half;
      const char *record = weights + packing::four_bit_offset(format_, step);
      const char *values =
          weights + packing::four_bit_offset(format_, step + 1) - packing::kValueBytes;
      scales[half] = packing::has_record(format_, half)
                         ? Expander::read(format_, record + (lane & ~3))
                         : scales[0];
      words[half] = reinterpret_cast<const uint4 *>(values)[lane];
    }
#pragma unroll
    for (int first = 0; first < kBlockGroups; first += kGroups) {
      Fragment fragments[kGroups];
#pragma unroll
      for (int group = first; group < first + kGroups; ++group) {
        const auto [x, y, z, w] = words[group / 2];
        fragments[group - first] = group % 2 == 0 ? Expander::expand(x, y, scales[group / 2], 0)
                                                  : Expander::expand(z, w, scales[group / 2], 1);
      }
      float product[kCount] = {};
      pin(product);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        mma_held<DType::e4m3>(product, fragments[i].pairs,
                              (Operand(tokens) + (first + i) * kMmaBytes).descriptor(), i > 0);
      }
      commit_mmas();
      if constexpr (Scaling::kHasUnits) {
        convert(scales[0], is_first);
      }
      wait_for_mmas<0>();
      pin(product);
      Scaling::scale_product(product, format_, scales[first / 2], first % 2);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums_[i] = __fmaf_rn(product[i], token_scales[i % 2], sums_[i]);
      }
    }
  }

  __device__ void finish() {
    multiply_rows(sums_, Scaling::factor(format_, units_, 0), Scaling::factor(format_, units_, 1));
  }

private:
  using Scales = typename Expander::Scales;
  using Scaling = SumScaling<Expander>;
  static constexpr int kGroups = Expander::kGroups;

  __device__ void convert(const Scales &scales, bool is_first) {
    if (!is_first && !__all_sync(kAllLanes, Expander::are_equal(scales, units_))) {
      Scaling::convert(sums_, units_, scales);
    }
    units_ = scales;
  }

  Format format_;
  float (&sums_)[kCount];
  Scales units_ = {};
};

struct ExpandingSums : HopperSums {
  static constexpr int kColumns = decode::kGroup;
  static constexpr Mainloop kMainloop = Mainloop::expand;

  template <class Visit>
  __device__ __forceinline__ static void expand(const Format &format, float (&sums)[4],
                                                Visit visit) {
    visit_expander(
        format, [&]<class Expander>(Expander) __attribute__((always_inline)) {
          visit(ExpandedSums<Expander>(format, sums));
        });
  }
};

} // namespace

decode::Build expanding_decode_build() { return decode::decode<ExpandingSums>; }

} // namespace moekern::cuda::sm90
