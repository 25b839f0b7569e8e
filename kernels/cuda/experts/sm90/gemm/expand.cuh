// The K loop of the grouped GEMM for four-bit weights with e4m3 activations. Its tiles are narrow,
// as those of dequantize.cuh are. One warp group promotes and expands while the tensor cores work
// for the other.
#pragma once

#include "kernels/cuda/experts/sm90/expanded_sums.cuh"
#include "kernels/cuda/experts/sm90/gemm/multiply.cuh"

namespace moekern::cuda::sm90 {

// A round takes as many groups of columns as share a weight scale. Each batch of MMAs costs some
// 300 cycles of latency, so a round has as few as registers allow: one for both of a warp's panels,
// one for each, or one for each panel and half of the routes.
template <class Expander, int kRoutes> class ExpandTile {
public:
  __device__ ExpandTile(StageReader &reader, const Pass &pass, bool gate_up, int warp)
      : reader_(reader), format_(Expander::known(pass.format)), steps_(uniform(pass.steps)),
        first_panel_(gate_up ? warp : warp / 4 * kBoxPanels + warp % 4),
        panel_gap_(gate_up ? kBoxPanels : kBoxPanels / 2) {}

  // The sums of each of the lane's four rows are still to be multiplied by its factor.
  __device__ __forceinline__ void multiply(float (&sums)[2][kRoutes / 2], float (&factors)[4]) {
    Place place{reader_.acquire()};
    units_[0] = read(place, 0).scales[0][0];
    units_[1] = read(place, 2 - kPanels).scales[kPanels - 1][0];
    expand(read(place, 0), place);
    int spent = -1;
    int left = steps_ * (kBlockGroups / kGroups);
#pragma unroll 1
    do {
      const Place own = place;
#pragma unroll
      for (int panel = 0; panel < 2; panel += kPanels) {
        const Codes next = add_panels(own, panel, sums, [&] {
          if (panel == 0) {
            reader_.release(spent, spent >= 0);
          }
          if (panel + kPanels < 2) {
            return read(own, 1);
          }
          const bool ends_stage = kGroups == kStageGroups || own.group + kGroups == kStageGroups;
          spent = ends_stage ? own.slot : -1;
          if (--left > 0) {
            place = ends_stage ? Place{reader_.acquire()} : Place{own.slot, own.group + kGroups};
          }
          return read(place, 0); // to no end after the last round, but without a branch
        });
        expand(next, place);
      }
    } while (left > 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = Scaling::factor(format_, units_[i / 2], i % 2);
    }
  }

private:
  using Scales = typename Expander::Scales;
  using Scaling = SumScaling<Expander>;

  static constexpr StageShape kShape = expand_stage(kRoutes);
  static constexpr int kPanels = kRoutes <= 64 ? 2 : 1;                  // of a batch
  static constexpr int kColumns = kRoutes <= 96 ? kRoutes : kRoutes / 2; // likewise
  static constexpr int kGroups = Expander::kGroups;
  static constexpr int kStageGroups = kShape.steps * kBlockGroups;
  static constexpr int kRecords = ceil_div(kGroups, packing::kStepGroups); // of a round

  // Of a round in the ring.
  struct Place {
    int slot;
    unsigned group = 0;

    __device__ unsigned step() const { return kShape.steps > 1 ? group / kBlockGroups : 0; }
    __device__ unsigned within_step() const {
      return kGroups < kBlockGroups ? group % kBlockGroups : 0;
    }
  };

  // A lane's weights for one batch.
  struct alignas(16) Codes {
    uint2 words[kPanels][kGroups];
    Scales scales[kPanels][kRecords];
  };

  __device__ __forceinline__ Codes read(const Place &place, int first) const {
    Codes codes;
#pragma unroll
    for (int i = 0; i < kPanels * kRecords; ++i) {
      const int panel = i / kRecords;
      const int part = i % kRecords;
      const int index = place.step() * 2 * kBoxPanels + first_panel_ + (first + panel) * panel_gap_;
      const char *start =
          reader_.shared.stages[place.slot].weights[0] + index * panel_step_bytes(format_);
      const int half = place.within_step() / packing::kStepGroups + part;
      const char *record = start + packing::four_bit_offset(format_, half);
      const char *values =
          start + packing::four_bit_offset(format_, half + 1) - packing::kValueBytes;
      codes.scales[panel][part] =
          packing::has_record(format_, part)
              ? Expander::read(format_, record + lane_ / 4 * packing::kWordBytes)
              : codes.scales[panel][0];
      if constexpr (kGroups == 1) {
        codes.words[panel][0] =
            reinterpret_cast<const uint2 *>(values)[2 * lane_ + place.group % 2];
      } else {
        *reinterpret_cast<uint4 *>(&codes.words[panel][2 * part]) =
            reinterpret_cast<const uint4 *>(values)[lane_];
      }
    }
    return codes;
  }

  __device__ __forceinline__ void expand(const Codes &codes, const Place &place) {
#pragma unroll
    for (int i = 0; i < kPanels * kGroups; ++i) {
      const int panel = i / kGroups;
      const int group = i % kGroups;
      const uint2 &words = codes.words[panel][group];
      fragments_[panel][group] =
          Expander::expand(words.x, words.y, codes.scales[panel][group / packing::kStepGroups],
                           (place.within_step() + group) % packing::kStepGroups);
      scales_[panel] = codes.scales[panel][0];
    }
  }

  // Adds the panels that are expanded, from `first` on. Returns what `read_next` gives, which it
  // calls while the last MMAs run.
  template <class Read>
  __device__ __forceinline__ Codes add_panels(const Place &place, int first,
                                              float (&sums)[2][kRoutes / 2], Read read_next) {
    const Operand tokens = Operand(reader_.shared.stages) +
                           (place.slot * sizeof(Stage) + kShape.tokens_offset() +
                            place.step() * kShape.step_bytes() + place.within_step() * kMmaBytes);
    const float *token_scales =
        reader_.shared.scales[place.slot].tokens + place.step() * kShape.routes;
    Codes next;
#pragma unroll
    for (int route = 0; route < kRoutes; route += kColumns) {
      start(tokens + route * kStepBytes);
      if constexpr (Scaling::kHasUnits) {
        if (route == 0) {
          convert(sums, first);
        }
      }
      if (route + kColumns == kRoutes) {
        next = read_next();
      }
      float4 fours[kColumns / 16];
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        fours[i] = reinterpret_cast<const float4 *>(token_scales + route + 16 * i)[lane_ % 4];
      }
      wait_for_mmas<0>();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        add_product(sums[first + panel] + route / 2, panel, fours,
                    place.within_step() % packing::kStepGroups);
      }
    }
    return next;
  }

  // The first MMA never adds, but the compiler must think that it may. Or it would move the product
  // from place to place, and run out of registers.
  __device__ __forceinline__ void start(const Operand &tokens) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      pin(products_[panel]);
    }
    begin_mmas();
#pragma unroll
    for (int i = 0; i < kPanels * kGroups; ++i) {
      const int group = i / kPanels;
      mma_held<DType::e4m3>(products_[i % kPanels], fragments_[i % kPanels][group].pairs,
                            (tokens + group * kMmaBytes).descriptor(), group > 0 || steps_ < 0);
    }
    commit_mmas();
  }

  __device__ __forceinline__ void convert(float (&sums)[2][kRoutes / 2], int first) {
    bool same = true;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      same &= Expander::are_equal(scales_[panel], units_[first + panel]);
    }
    if (!__all_sync(kAllLanes, same)) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        Scaling::convert(sums[first + panel], units_[first + panel], scales_[panel]);
        units_[first + panel] = scales_[panel];
      }
    }
  }

  // `fours` has the token scales: see scale_place.
  __device__ __forceinline__ void add_product(float *sums, int panel, const float4 *fours,
                                              int group) {
    auto &product = products_[panel];
    pin(product);
    Scaling::scale_product(product, format_, scales_[panel], group);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float own[] = {fours[i / 8].x, fours[i / 8].y, fours[i / 8].z, fours[i / 8].w};
      sums[i] = __fmaf_rn(product[i], own[i / 4 % 2 * 2 + i % 2], sums[i]);
    }
  }

  StageReader &reader_;
  Format format_;
  int steps_;
  int first_panel_;
  int panel_gap_;
  unsigned lane_ = opaque(threadIdx.x) % kWarpSize;
  Fragment fragments_[kPanels][kGroups];
  Scales scales_[kPanels];
  Scales units_[2];
  float products_[kPanels][kColumns / 2] = {};
};

template <int kCount>
__device__ __forceinline__ void multiply_expanded(StageReader &reader, const Pass &pass,
                                                  bool gate_up, int warp,
                                                  float (&sums)[2][kCount]) {
  float factors[4];
  visit_expander(pass.format, [&]<class Expander>(Expander) {
    ExpandTile<Expander, 2 * kCount>(reader, pass, gate_up, warp).multiply(sums, factors);
  });
  multiply_rows(sums[0], factors[0], factors[1]);
  multiply_rows(sums[1], factors[2], factors[3]);
}

} // namespace moekern::cuda::sm90
