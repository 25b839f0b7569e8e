// The epilogues of the grouped GEMM. Output leaves in pieces of 64 routes by 128 bytes, which the
// warps lay out in shared memory. The publisher sends down's by TMA if its rows are in sorted
// order. All else is sent by the warps, 16 rows each.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/activate.cuh"

namespace moekern::cuda::sm90 {

template <DType kType, class Params> class TileWriter {
public:
  __device__ TileWriter(const Params &params, GemmShared &shared, unsigned warp, WorkCursor cursor)
      : params_(params), shared_(shared), warp_(warp), cursor_(cursor) {}

  __device__ void write_wide_down(const Work &work, float (&sums)[kBoxRows], int last_slot) const {
    if (adjusts(work)) {
      Adjuster<kQuantized>(params_, bank(work), work, warp_).adjust_wide(sums);
    }
    if (weighs_outputs(work)) {
      Adjuster<kQuantized>(params_, bank(work), work, warp_)
          .weigh_wide(sums, gathered_weights(work));
    }
    if (group() == 0) {
      await_pieces(); // first, or this group might arrive twice before the other has once
      arrive_threads(kBorrowingBarrier, 2 * kWarpGroupSize);
    } else {
      sync_threads(kBorrowingBarrier, 2 * kWarpGroupSize);
    }
    lay_out_wide(shared_.output_pieces(group(), 0, last_slot), sums);
    lay_out_wide(shared_.output_pieces(group(), 1, last_slot), sums + 2 * kPieceSums);
  }

  __device__ void write_wide_gate_up(const Work &work, float (&sums)[kBoxRows]) const {
    constexpr int kCount = kBoxRows / 2;
    if (adjusts(work)) {
      Adjuster<kQuantized>(params_, bank(work), work, warp_).adjust_wide(sums);
    }
    activate_by_bank<kCount>(work, sums, sums + kCount, [&](int block) {
      __syncwarp();
      if (quantizes(work)) {
        quantize_wide(work, block, sums);
        __syncwarp();
        send<kGateUp, 1>(work, own_pieces(), group() * kPieceRows, block * kBoxRows);
      } else {
        lay_out_wide(own_pieces(), sums);
        __syncwarp();
        send<kGateUp, 2>(work, own_pieces(), group() * kPieceRows, block * kBoxRows * 2);
      }
    });
  }

  template <int kCount>
  __device__ void write_narrow(Work work, float (&sums)[2][kCount], int last_slot) const {
    if constexpr (kType == kDequantized) { // its K loops have no registers to hold these
      const Work &posted = shared_.work[cursor_.slot()];
      work.expert = posted.expert;
      work.column = posted.column;
    }
    if (adjusts(work)) {
      Adjuster<kQuantized>(params_, bank(work), work, warp_).adjust_narrow(sums);
    }
    if (work.pass == kDown) {
      if (weighs_outputs(work)) {
        Adjuster<kQuantized>(params_, bank(work), work, warp_)
            .weigh_narrow(sums, gathered_weights(work));
      }
      write_narrow_down(sums, last_slot);
      return;
    }
    activate_by_bank<kCount>(work, sums[0], sums[1], [&](int block) {
      if (quantizes(work)) {
        write_narrow_e4m3(work, block, sums[0]);
      } else {
        write_narrow_half(work, block, sums[0]);
      }
    });
  }

  // Follows the others for down, and sends what the publisher cannot.
  __device__ void send_by_route(const Work &work, int last_slot) const {
    if (!bank(work).passes[kDown].output.row_of_route.present()) {
      return;
    }
    sync_both_groups();
#pragma unroll 1
    for (int half = 0; half * kPieceRows < work.count; ++half) {
      send<kDown, 2>(work, shared_.output_pieces(half, group(), last_slot), half * kPieceRows,
                     (2 * shared_.work[cursor_.slot()].column + group()) * kBoxRows * 2);
    }
  }

private:
  static constexpr bool kRecipes = kHasRecipes<Params>;
  static constexpr bool kQuantized = size_of(kType) == 1; // the weights
  static constexpr int kPieceChannels = 64;               // of 16 bits
  static constexpr int kPieceSums = kPieceChannels / 2;   // in a thread, either way round
  static constexpr int kWarpRows = kPieceRows / 4;
  static constexpr int kBothGroupsBarrier = 3;
  static constexpr int kBorrowingBarrier = 4;

  // Opaque, or the addresses of every epilogue would hold registers during the K loops.
  __device__ static unsigned own_lane() { return opaque(threadIdx.x) % kWarpSize; }
  __device__ unsigned group() const { return warp_ / 4; }
  __device__ unsigned own_row() const { return warp_ % 4 * kWarpRows; }
  __device__ char *own_pieces() const { return shared_.pieces[group()][0]; }
  __device__ void sync_group() const { sync_threads(1 + group(), kWarpGroupSize); }
  __device__ void sync_both_groups() const { sync_threads(kBothGroupsBarrier, 2 * kWarpGroupSize); }

  __device__ const GemmBank &bank(const Work &work) const { return bank_of(params_, work); }
  __device__ const Activations &activations(const Work &work) const {
    return bank(work).passes[kGateUp].output;
  }
  __device__ bool adjusts(const Work &work) const {
    return kRecipes && bank(work).passes[work.pass].adjusts;
  }
  __device__ bool weighs_outputs(const Work &work) const {
    return kRecipes && bank(work).passes[kDown].weighs_outputs();
  }
  __device__ const float *gathered_weights(const Work &work) const {
    return !has_e4m3_tokens(kType) ? shared_.output_weights(work) : nullptr;
  }
  __device__ bool quantizes(const Work &work) const {
    return has_e4m3_tokens(kType) && activations(work).scales != nullptr;
  }
  __device__ ScaleRule scale_rule(const Work &work) const {
    const Activations &output = activations(work);
    return kRecipes ? ScaleRule(output.static_scale(), output.quantization) : ScaleRule();
  }
  __device__ Half half() const { return half_for<kType, kRecipes>(params_.f16); }
  __device__ static bool holds(const Activations &output, int byte) {
    return kRecipes && kQuantized ? output.holds(byte) : byte < output.row_bytes;
  }

  template <int kCount, class Write>
  __device__ __forceinline__ void activate_by_bank(const Work &work, float *first, float *second,
                                                   Write write) const {
    if constexpr (kRecipes) {
      activate<kCount>(bank(work), work, first, second, write);
    } else {
      apply_swiglu<kCount>(first, second);
      write(work.column);
    }
  }

  // Copies out this warp's rows of pieces that start at route `first` of the tile and at `byte`.
  template <int kPass, int kPieces>
  __device__ void send(const Work &work, const char *pieces, int first, int byte) const {
    const Activations &output = bank(work).passes[kPass].output;
    const unsigned lane = own_lane();
    const char *source = pieces + own_row() * 128;
    first += own_row();
    if (first >= work.count) {
      return;
    }
    int rows[kWarpRows / 4];
    find_rows<4>(params_, output, work, first + lane / 8, rows);
    const bool combines = kPass == kDown && params_.combines;
    float weights[kWarpRows / 4] = {};
    if (combines) {
#pragma unroll
      for (int i = 0; i < kWarpRows / 4; ++i) {
        weights[i] = kRecipes && params_.combine_weights == nullptr
                         ? 1.0F
                         : params_.combine_weights[max(rows[i], 0)];
      }
    }
    byte += lane % 8 * 16;
#pragma unroll(kPass == kDown ? 1 : kPieces)
    for (int piece = 0; piece < kPieces; ++piece, byte += 128) {
#pragma unroll
      for (int i = 0; i < kWarpRows / 4; ++i) {
        uint4 values = *reinterpret_cast<const uint4 *>(source + piece * kPieceBytes +
                                                        swizzled(4 * i + lane / 8, lane % 8));
        if (combines) {
          float sums[8] = {};
          add_row(sums, weights[i], values, half());
          values = half().pack(sums);
        }
        store_if(rows[i] >= 0 && holds(output, byte), output.row(rows[i]) + byte, values);
      }
    }
  }

  // Until the work before has left them. Gate/up's tiles all come before down's, and need not wait.
  __device__ void await_pieces() const {
    const WorkCursor before{cursor_.count - 1};
    shared_.retired[before.slot()].wait(before.phase());
  }

  // Writes this warp's rows of two pieces.
  __device__ void lay_out_wide(char *pieces, const float *sums) const {
    const unsigned lane = own_lane();
#pragma unroll
    for (int i = 0; i < 2 * kPieceSums; i += 8) {
      store_matrices<false>(pieces + i / kPieceSums * kPieceBytes +
                                swizzled(own_row() + lane % 16, i % kPieceSums / 4 + lane / 16),
                            half().pack(sums + i));
    }
  }

  // Writes this warp's rows of one piece, and stores their scales.
  __device__ void quantize_wide(const Work &work, int block, const float *sums) const {
    const Activations &output = activations(work);
    const ScaleRule rule = scale_rule(work);
    const unsigned lane = own_lane();
    int rows[2];
    find_rows<8>(params_, output, work, warp_ * kWarpRows + lane / 4, rows);
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kBoxRows / 2; ++i) {
      largest[i / 2 % 2] = larger_magnitude(largest[i / 2 % 2], sums[i]);
    }
    const Quantizer quantize[2] = {Quantizer(largest_over_lanes<4>(largest[0]), rule),
                                   Quantizer(largest_over_lanes<4>(largest[1]), rule)};
#pragma unroll
    for (int i = 0; i < kBoxRows / 2; i += 2) {
      const int half = i / 2 % 2;
      *reinterpret_cast<uint16_t *>(own_pieces() + swizzled(own_row() + lane / 4, i / 8) +
                                    half * 8 * 128 + i / 4 % 2 * 8 + lane % 4 * 2) =
          quantize[half](sums[i], sums[i + 1]);
    }
    const int row = lane % 2 == 0 ? rows[0] : rows[1];
    if (row >= 0 && lane % 4 < 2 && !rule.is_static) {
      *output.scale(row, block) = lane % 2 == 0 ? quantize[0].scale : quantize[1].scale;
    }
  }

  // Writes this warp's channels of one piece, from the sums at `start`.
  template <int kCount>
  __device__ void lay_out_narrow(char *piece, const float (&sums)[kCount], int start) const {
    const unsigned lane = own_lane();
    char *row = piece + swizzled(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kPieceSums && start + i < kCount; i += 8) {
      store_matrices<true>(row + 2 * i * 128, half().pack(sums + start + i));
    }
  }

  template <int kCount>
  __device__ void write_narrow_down(const float (&sums)[2][kCount], int last_slot) const {
    await_pieces();
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      if (start > 0) {
        sync_both_groups();
      }
      char *pieces = shared_.output_pieces(start / kPieceSums, group(), last_slot);
      lay_out_narrow(pieces, sums[0], start);
      lay_out_narrow(pieces + kPieceBytes, sums[1], start);
    }
  }

  template <int kCount>
  __device__ void write_narrow_half(const Work &work, int block,
                                    const float (&sums)[kCount]) const {
    sync_group();
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      lay_out_narrow(own_pieces() + start / kPieceSums * kPieceBytes, sums, start);
    }
    sync_group();
#pragma unroll 1
    for (int half = 0; half < ceil_div(kCount, kPieceSums); ++half) {
      send<kGateUp, 1>(work, own_pieces() + half * kPieceBytes, half * kPieceRows,
                       (block * kBoxRows + group() * kPieceChannels) * 2);
    }
  }

  // Swizzled so that neither an MMA's sums nor quantize_activations meet in a bank.
  __device__ float *activation(unsigned route, unsigned channel) const {
    return &shared_.activations[route][channel ^ route % 8 * 4 ^ channel / 32 % 2 * 8];
  }

  // A route's 128 channels are spread over all eight warps, so they meet in shared memory first.
  template <int kCount>
  __device__ void write_narrow_e4m3(const Work &work, int block,
                                    const float (&sums)[kCount]) const {
    const unsigned lane = own_lane();
    float *places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      places[i] = activation(lane % 4 * 2 + i % 2, warp_ * 16 + i / 2 * 8 + lane / 4);
    }
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      sync_both_groups();
#pragma unroll
      for (int i = 0; i < kPieceSums && start + i < kCount; ++i) {
        places[i % 4][i / 4 * 8 * kBoxRows] = sums[start + i];
      }
      sync_both_groups();
      quantize_activations(work, block, 2 * start);
    }
    sync_both_groups();
  }

  // Four lanes take a route, and each has two runs of 16 channels.
  __device__ void quantize_activations(const Work &work, int block, int first) const {
    if (first + warp_ * 8 >= work.count) {
      return;
    }
    const Activations &output = activations(work);
    const ScaleRule rule = scale_rule(work);
    const unsigned lane = own_lane();
    const unsigned route = warp_ * 8 + lane / 4;
    int row[1];
    find_rows<1>(params_, output, work, first + route, row);
    float4 values[2][4];
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i / 4][i % 4] =
          *reinterpret_cast<float4 *>(activation(route, lane % 4 * 16 + i % 4 * 4) + i / 4 * 64);
      largest[i / 4] = largest_magnitude(values[i / 4][i % 4], largest[i / 4]);
    }
    const Quantizer quantize(largest_over_lanes<4>(fmaxf(largest[0], largest[1])), rule);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int byte = block * kBoxRows + run * 64 + lane % 4 * 16;
      const float4(&own)[4] = values[run];
      store_if(row[0] >= 0 && holds(output, byte), output.row(row[0]) + byte,
               uint4{quantize(own[0]), quantize(own[1]), quantize(own[2]), quantize(own[3])});
    }
    store_if(row[0] >= 0 && lane % 4 == 0 && !rule.is_static, output.scale(row[0], block),
             __float_as_uint(quantize.scale));
  }

  const Params &params_;
  GemmShared &shared_;
  unsigned warp_;
  WorkCursor cursor_;
};

} // namespace moekern::cuda::sm90
