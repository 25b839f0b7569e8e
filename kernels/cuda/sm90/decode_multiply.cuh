// The MMA warps of the decode kernel. A stack times the resident rows gives 64 x 8 sums, of which
// each strip wants the one column that belongs to its route.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/sm90/decode_shared.cuh"

namespace moekern::cuda::sm90 {

template <DType kType> class StackMultiplier {
public:
  __device__ StackMultiplier(const DecodeParams &params, DecodeShared &shared, int warp)
      : params_(params), plan_(params.plan), shared_(shared), warp_(warp) {}

  // Stores the activations of every share that this block claims, and returns how many those were.
  __device__ int run_gate_up() {
    for (unsigned posts = 0;; ++posts) {
      shared_.posted[posts % kShareSlots].wait(static_cast<int>(posts / kShareSlots));
      const int index = uniform(shared_.shares[posts % kShareSlots]);
      if (index == kNoMoreShares) {
        return static_cast<int>(posts);
      }
      const StripShare share(plan_, index);
      for (int first = share.first; first < share.end; first += kStackStrips / 2) {
        const Strip strip = share.strip(plan_, first + warp_);
        const int token = plan_.token_of_route(max(strip.route, 0));
        const float2 sums = multiply(plan_.input, 0, {token, token});
        if (strip.route >= 0 && holds(token)) {
          const int cell = strip.route * params_.shape.width + strip.row + lane_index() / 4;
          const float activation = swiglu(sums.x, sums.y);
          if constexpr (kType == DType::e4m3) {
            static_cast<float *>(params_.activations)[cell] = activation;
          } else {
            static_cast<uint16_t *>(params_.activations)[cell] = pack_bf16(activation, 0.0F);
          }
        }
      }
    }
  }

  __device__ void run_down(const OwnRuns &runs) {
    for (int first = 0; first < runs.places(plan_); first += kStackStrips) {
      const int place = first + 2 * warp_;
      const int routes[2] = {runs.strip(plan_, place).route, runs.strip(plan_, place + 1).route};
      const int first_row = runs.strip(plan_, first).route / kStackStrips * kStackStrips;
      const float2 sums =
          multiply(plan_.activations, first_row, {max(routes[0], 0), max(routes[1], 0)});
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (routes[i] >= 0 && holds(routes[i])) {
          shared_.results(plan_)[(place + i) * kStripRows + lane_index() / 4] =
              pack_bf16(i == 0 ? sums.x : sums.y, 0.0F);
        }
      }
    }
  }

private:
  // Whether this lane holds the column of operand row `row`.
  __device__ static bool holds(int row) { return lane_index() % 4 == row % 8 / 2; }

  // Multiplies the next stack by the 8 operand rows from `first_row`. Returns the sums of this
  // warp's two strips with `rows`, in the lanes that hold them.
  __device__ float2 multiply(const OperandPlan &operand, int first_row, int2 rows) {
    constexpr int kProducts = kType == DType::e4m3 ? kStageSteps : 1;
    const unsigned chunk_stride = uniform(operand.pitch) * 16;
    const int steps = uniform(operand.steps());
    const int ring = uniform(plan_.ring_stages);
    const float *scales[2] = {shared_.operand_scales(plan_) + rows.x * steps,
                              shared_.operand_scales(plan_) + rows.y * steps};
    Operand b = Operand::unswizzled(shared_.operand(plan_) + uniform(first_row) * 16, chunk_stride);
    float products[kProducts][4] = {};
    float sums[2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += kStageSteps) {
      const Operand a(shared_.stage(cursor_.slot), kStripBytes);
      shared_.full[cursor_.slot].wait(cursor_.phase);
#pragma unroll
      for (auto &product : products) {
        pin(product);
      }
      begin_mmas();
#pragma unroll
      for (int n = 0; n < kStageSteps * 4; ++n) {
        // Separate products take turns, so that none waits for its own last MMA.
        const int i = kProducts == 1 ? n / 4 : n % kStageSteps;
        const int part = kProducts == 1 ? n % 4 : n / kStageSteps;
        mma<kType>(products[i % kProducts],
                   (a + i * kStripRows * kStepBytes + part * kMmaBytes).descriptor(),
                   b.advanced(chunk_stride / 16 * (i * 8 + part * 2)).descriptor(),
                   kProducts == 1 || part > 0);
      }
      commit_mmas();
      b = b.advanced(chunk_stride / 16 * kStageSteps * 8);
      [[maybe_unused]] float4 token_scales[2];
      [[maybe_unused]] float4 weight_scales[2];
      if constexpr (kType == DType::e4m3) {
#pragma unroll
        for (int strip = 0; strip < 2; ++strip) {
          token_scales[strip] = *reinterpret_cast<const float4 *>(scales[strip] + step);
          weight_scales[strip] =
              *reinterpret_cast<float4 *>(shared_.weight_scales[cursor_.slot][2 * warp_ + strip]);
        }
      }
      wait_for_mmas<0>();
#pragma unroll
      for (auto &product : products) {
        pin(product);
      }
      __syncwarp();
      if (lane_index() == 0) {
        shared_.empty[cursor_.slot].arrive();
      }
      cursor_.advance(ring);
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        const bool odd = (strip == 0 ? rows.x : rows.y) % 2 != 0;
#pragma unroll
        for (int i = 0; i < kProducts; ++i) {
          const float product = odd ? products[i][2 * strip + 1] : products[i][2 * strip];
          if constexpr (kType == DType::e4m3) {
            sums[strip] = promote(sums[strip], product, element(token_scales[strip], i),
                                  element(weight_scales[strip], i));
          } else {
            sums[strip] = product;
          }
        }
      }
    }
    return {sums[0], sums[1]};
  }

  __device__ static float element(const float4 &vector, int i) {
    return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
  }

  const DecodeParams &params_;
  const DecodePlan &plan_;
  DecodeShared &shared_;
  int warp_;
  RingCursor cursor_;
};

} // namespace moekern::cuda::sm90
