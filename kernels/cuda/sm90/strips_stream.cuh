// A warp of the strip kernel loads and multiplies its own strips, through a ring of its own.
#pragma once

#include "kernels/cuda/sm90/strip_reader.cuh"
#include "kernels/cuda/sm90/strips_visits.cuh"

namespace moekern::cuda::sm90 {

// A block's share of one pass, as one warp sees it. A pass is a list of units, visit by visit: a
// strip, or if gated two that neighbouring warps take.
struct StripShare {
  const Pass &pass;
  const Weights &weights;
  const CUtensorMap &map;
  Visits visits;
  int units_per_visit;
  int first; // of the block
  int end;
  int stride; // units that run at once, chosen so that the rounds are equally full
  int own_first;

  __device__ StripShare(const StripParams &params, int part, int pass_index, int index, int shares,
                        const Visits &visits, int warp)
      : pass(params.banks[part].passes[pass_index]),
        weights(params.banks[part].weights[pass_index == kPlain ? kDown : warp % 2]),
        map(params.maps[part].of[pass_index == kPlain ? kDown : warp % 2]), visits(visits),
        units_per_visit((pass.channels - pass.first_row) / packing::kStripRows) {
    const unsigned units = visits.count * units_per_visit;
    first = static_cast<int>(index * units / shares);
    end = static_cast<int>((index + 1) * units / shares);
    const unsigned count = max(end - first, 1);
    const unsigned rounds =
        pass.gated ? ceil_div(count, kStripWarps / 2U) : ceil_div(count, kStripWarps / 1U);
    stride = static_cast<int>(ceil_div(count, rounds));
    const int place = pass.gated ? warp / 2 : warp;
    own_first = place < stride ? first + place : end;
  }

  __device__ int busy_warps() const { return pass.gated ? 2 * stride : stride; }
  __device__ int visit_of(int unit) const {
    return static_cast<int>(static_cast<unsigned>(unit) / units_per_visit);
  }
};

// Sixteen rows of one visit's expert.
struct VisitStrip {
  int visit;
  int expert;
  int row; // within the matrix

  __device__ VisitStrip(const StripShare &share, int unit)
      : visit(share.visit_of(unit)), expert(uniform(share.visits.expert(visit))),
        row((unit - visit * share.units_per_visit) * packing::kStripRows) {}
};

class StripStream {
public:
  // `phases` has a bit for each slot's barrier, and lasts from one share to the next.
  __device__ StripStream(const StripPlan &plan, StripShared &shared, const StripShare &share,
                         int warp, unsigned &phases)
      : share_(share), full_(shared.full[warp]), phases_(phases),
        packed_(is_four_bit(share.pass.format.encoding)),
        chunk_bytes_(packed_ ? packing::step_offset(share.pass.format, kPackedChunkSteps)
                             : kUnpackedChunkSteps * kUnpackedStepBytes),
        slots_(min(min(plan.ring_bytes(), kBytesInFlight) / (share.busy_warps() * chunk_bytes_),
                   kMostSlots)),
        ring_(shared.at(kStripFixedBytes + warp * slots_ * chunk_bytes_)), unit_(share.own_first) {
    open_unit();
  }

  // Starts loads until so many slots have one.
  __device__ void fill(int slots) {
#pragma unroll 1
    for (; filled_ < min(slots, slots_); ++filled_) {
      load_next(filled_);
    }
  }

  // Of the warp's next strip. `tokens` is the lane's address for load_matrices at the first step.
  template <class Policy>
  __device__ __forceinline__ void multiply(const VisitStrip &strip, uint32_t tokens,
                                           float (&sums)[4]) {
    if constexpr (kIsPacked<Policy>) {
      visit_known_format<Policy>(share_.pass.format, [&](const Format &format) {
        multiply_packed<Policy>(format, tokens, sums);
      });
    } else {
      multiply_unpacked<Policy>(strip, tokens, sums);
    }
#pragma unroll
    for (float &sum : sums) {
      sum = __fmul_rn(sum, Policy::kMakeUp);
    }
  }

private:
  static constexpr int kUnpackedChunkSteps = kScaleBlock / packing::kStepCols;
  static constexpr int kUnpackedStepBytes = strip_step_bytes({Encoding::scaled});
  static constexpr int kBytesInFlight = 128 * 1024;

  __device__ void open_unit() {
    left_ = 0;
    if (unit_ < share_.end) {
      const VisitStrip strip(share_, unit_);
      const Weights &weights = share_.weights;
      origin_ = {-share_.pass.first_col, strip.row, strip.expert};
      source_ = weights.data + strip.expert * weights.expert_stride +
                int64_t{strip.row / packing::kStripRows} * weights.row_stride;
      left_ = packed_ ? weights.row_stride : share_.pass.steps * kUnpackedStepBytes;
      unit_ += share_.stride;
    }
  }

  __device__ __forceinline__ void load_next(int slot) {
    if (left_ <= 0) {
      return;
    }
    char *to = ring_ + slot * chunk_bytes_;
    if (elect_one()) {
      const int bytes = packed_ ? min(left_, chunk_bytes_) : chunk_bytes_;
      full_[slot].arrive_expecting(bytes);
      if (packed_) {
        load_bytes(to, source_, bytes, full_[slot], cache_policy(true));
      } else {
#pragma unroll
        for (int step = 0; step < kUnpackedChunkSteps; ++step) {
          load_box(to + step * kUnpackedStepBytes, share_.map,
                   {origin_.column + step * packing::kStepCols, origin_.row, origin_.expert},
                   full_[slot], cache_policy(true));
        }
      }
    }
    source_ += chunk_bytes_;
    origin_.column += kScaleBlock;
    left_ -= chunk_bytes_;
    if (left_ <= 0) {
      open_unit();
    }
  }

  __device__ const char *acquire() {
    full_[slot_].wait(static_cast<int>(phases_ >> slot_));
    phases_ ^= 1U << slot_;
    return ring_ + slot_ * chunk_bytes_;
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    load_next(slot_);
    slot_ = slot_ + 1 == slots_ ? 0 : slot_ + 1;
  }

  template <class Policy>
  __device__ __forceinline__ static void add_step(const StripReader<Policy> &reader,
                                                  uint32_t &tokens, float (&sums)[4]) {
    const TokenGroup group{{load_matrices(tokens), load_matrices(tokens + kStepBytes / 2)}};
#pragma unroll
    for (int slice = 0; slice < packing::kSlices; ++slice) {
      add_slice<Policy::kF16>(sums, reader.expand(slice), group[slice]);
    }
    tokens += kStepBytes;
  }

  template <class Policy>
  __device__ __forceinline__ void multiply_packed(const Format &format, uint32_t tokens,
                                                  float (&sums)[4]) {
    StripReader<Policy> reader;
    const auto add = [&](const char *chunk, int step) {
      reader.read(format, step, chunk + packing::step_offset(format, step),
                  chunk + packing::step_offset(format, step + 1) - packing::kValueBytes);
      add_step(reader, tokens, sums);
    };
#pragma unroll 1
    for (int left = share_.pass.steps; left > 0; left -= kPackedChunkSteps) {
      const char *chunk = acquire();
      if (left >= kPackedChunkSteps) {
#pragma unroll
        for (int step = 0; step < kPackedChunkSteps; ++step) {
          add(chunk, step);
        }
      } else {
#pragma unroll 1
        for (int step = 0; step < left; ++step) {
          add(chunk, step);
        }
      }
      release();
    }
  }

  // A chunk is a scale block. Past the end of K both its weights and its tokens are zero.
  template <class Policy>
  __device__ __forceinline__ void multiply_unpacked(const VisitStrip &strip, uint32_t tokens,
                                                    float (&sums)[4]) {
    const Weights &weights = share_.weights;
    const int chunks = ceil_div(share_.pass.steps, int{kUnpackedChunkSteps});
    const int64_t first = weights.first_scale(strip.expert, share_.pass.first_row + strip.row);
    StripReader<Policy> reader;
    float own_scale = 1.0F; // lane l has that of chunk l, of every 32
#pragma unroll 1
    for (int index = 0; index < chunks; ++index) {
      if (index % kWarpSize == 0 && weights.scales.present()) {
        own_scale =
            load_value(weights.scales.data, weights.scales.dtype,
                       first + min(index + lane_index(), chunks - 1) * weights.scale_col_stride);
      }
      const char *chunk = acquire();
      const float scale = __shfl_sync(kAllLanes, own_scale, index);
#pragma unroll
      for (int step = 0; step < kUnpackedChunkSteps; ++step) {
        reader.read(chunk + step * kUnpackedStepBytes, scale);
        add_step(reader, tokens, sums);
      }
      release();
    }
  }

  const StripShare &share_;
  Barrier *full_;
  unsigned &phases_;
  bool packed_;
  int chunk_bytes_;
  int slots_;
  char *ring_;
  int slot_ = 0;
  int filled_ = 0;
  int unit_; // with the next three, where the loads have got to
  int left_ = 0;
  const char *source_ = nullptr;
  BoxOrigin origin_{};
};

} // namespace moekern::cuda::sm90
