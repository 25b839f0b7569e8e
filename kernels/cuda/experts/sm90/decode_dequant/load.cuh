// The warps of the dequantising decode kernel that load weights. A copy takes its warp some 100 ns,
// so there are several, and a lane serves one MMA warp. The first also claims the shares, and posts
// them.
#pragma once

#include "kernels/cuda/common/grid_barrier.cuh"
#include "kernels/cuda/experts/sm90/decode_dequant/shared.cuh"

namespace moekern::cuda::sm90 {

class KtileLoader {
public:
  __device__ KtileLoader(const DequantParams &params, DequantShared &shared, int index)
      : params_(params), plan_(params.plan), shared_(shared), index_(index),
        served_(lane_index() * kLoaderWarps + index) {}

  // Its result is in lane 0 of the first loader.
  __device__ int claim() const {
    return served_ == 0 && index_ == 0 ? claim_job(params_.counters->first) : 0;
  }

  // See HeadStart. A batch of fewer routes has some of them twice, at two places.
  __device__ void start_ahead() const {
    const HeadStart &start = params_.head_start;
    const int routes = params_.route.ids.rows * params_.route.ids.cols;
    const bool again = served_ >= routes;
    const int route = again ? served_ - routes : served_;
    const int expert =
        served_ < HeadStart::kRoutes && route < routes ? shared_.experts[route] : kNoExpert;
    const Weights &weights = params_.banks[kRoutedPart].weights[1];
    const int offset = again ? start.bytes : 0;
    if (expert >= 0 && start.bytes > 0 && offset + start.bytes <= start.stride) {
      prefetch_to_l2(weights.data + expert * weights.expert_stride + blockIdx.x * start.stride +
                         offset,
                     start.bytes);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void run(int claimed, int routed_visits) {
    // By now every share is usually claimed, and knowing so saves a round trip under load.
    const int seen = index_ == 0 ? load_relaxed(&params_.counters->first.claimed) : 0;
#pragma unroll 1
    for (unsigned posts = 0;; ++posts) {
      if (index_ == 0) {
        post(posts, posts == 0 ? claimed : seen >= plan_.blocks ? seen : claim(), routed_visits);
      }
      const DequantShare share = shared_.await_share(posts);
      load(share);
      if (share.pass == kDown) {
        return;
      }
    }
  }

private:
  __device__ DequantShare find_share(int pass, int block, int routed_visits) const {
    const int index = block < plan_.parts[kRoutedPart].first_block ? kSharedPart : kRoutedPart;
    const DequantPart &part = plan_.parts[index];
    const int visits = index == kRoutedPart
                           ? routed_visits
                           : ceil_div(params_.route.ids.rows, int{kMostVisitRoutes});
    const UnitRange units =
        share_of_units(part, visits * part.passes[pass].per_visit, block - part.first_block);
    return {units, static_cast<int16_t>(index), static_cast<int16_t>(pass)};
  }

  // Posts the share that lane 0 has claimed, or if that is empty the next.
  __device__ void post(unsigned posts, int claimed, int routed_visits) const {
    GridBarrier &grid_barrier = params_.counters->first;
#pragma unroll 1
    for (; lane_index() == 0; claimed = claim()) {
      const bool last = claimed >= plan_.blocks;
      const DequantShare share = find_share(
          last ? kDown : kGateUp, last ? static_cast<int>(blockIdx.x) : claimed, routed_visits);
      if (last || share.units.first < share.units.end) {
        shared_.shares[posts % kDequantShareSlots] = share;
        shared_.posted[posts % kDequantShareSlots].arrive();
        break;
      }
      finish_jobs(grid_barrier, 1);
    }
    __syncwarp();
  }

  // The first stages go at the memory's speed. Sent together, they would also come together, and
  // the MMAs would start late.
  __device__ void pace(int stage_bytes) {
    constexpr int kBytesPerCycle = 14;
    if (next_.slot == 0) {
      due_ = clock();
    }
    while (static_cast<int>(due_ - static_cast<unsigned>(clock())) > 0) {
      __nanosleep(50);
    }
    due_ += stage_bytes / kBytesPerCycle;
  }

  __device__ __forceinline__ void load(const DequantShare &share) {
    const Pass &pass = params_.banks[share.part].passes[share.pass];
    const Weights &weights = params_.banks[share.part].weights[matrix_for(share, served_)];
    const CUtensorMap &map = params_.maps[share.part].of[matrix_for(share, served_)];
    const bool packed = is_packed(pass.format.layout);
    const int whole = ktile_bytes(pass.format);
    const int ktiles = ceil_div(pass.steps, int{kKtileSteps});
    const int total = packed ? packing::four_bit_offset(pass.format, pass.steps) : ktiles * whole;
    char *own = shared_.at(kDequantFixedBytes + served_ * plan_.ktile_pitch);
    const UnitPlan &units = plan_.parts[share.part].passes[share.pass];
    const int place = place_in_round(served_, pass.gated);
    const bool long_down = share.is_long_down(pass.steps);
    Rounds round(share.units, pass.gated, long_down);
    const bool paces = !round.is_last();
    // More than one stage would only take memory from the blocks that the grid barrier waits for.
    int until_held = long_down ? 1 : -1;
#pragma unroll 1
    for (; !round.is_over(); round.advance()) {
      const bool present = place < round.size;
      const int unit = round.first + (present ? place : 0);
      const int visit = units.visit_of_unit(unit);
      const int panel = unit - visit * units.per_visit;
      const int expert = shared_.expert_of(share.part, visit);
      const int panels = __popc(__ballot_sync(kAllLanes, present));
      const char *source =
          weights.data + expert * weights.expert_stride + int64_t{panel} * weights.row_stride;
#pragma unroll 1
      for (int ktile = 0; ktile < ktiles; ++ktile, next_.advance(plan_.stages)) {
        const int bytes = min(total - ktile * whole, whole);
        Barrier &full = shared_.full[next_.slot];
        char *destination = own + next_.slot * plan_.stage_bytes();
        shared_.empty[next_.slot].wait(next_.phase - 1);
        if (next_.phase == 0 && paces) {
          pace((pass.gated ? 2 : 1) * round.size * bytes);
        }
        if (until_held-- == 0) {
          shared_.some_arrived.wait(0);
        }
        if (lane_index() == 0) {
          full.arrive_expecting(panels * bytes);
        }
        __syncwarp();
        if (present && packed) {
          load_bytes(destination, source + ktile * whole, bytes, full, cache_policy(true));
        } else if (present) {
#pragma unroll
          for (int box = 0; box < kKtileBoxes; ++box) {
            const int column = (ktile * kKtileBoxes + box) * kScaleBlock - pass.first_col;
            load_box(destination + box * kKtileBoxBytes, map,
                     {column, panel * packing::kPanelRows, expert}, full, cache_policy(true));
          }
        }
        __syncwarp();
      }
    }
  }

  const DequantParams &params_;
  const DequantPlan &plan_;
  DequantShared &shared_;
  int index_;
  int served_;
  RingCursor next_;
  unsigned due_ = 0;
};

} // namespace moekern::cuda::sm90
