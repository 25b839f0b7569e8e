// The epilogues of the grouped GEMM. Output leaves in pieces of 64 routes by 128 bytes: a warp
// group lays them out in shared memory, and each of its warps sends 16 rows of each on.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

template <DType kType> class TileWriter {
public:
  __device__ TileWriter(const GemmParams &params, GemmShared &shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // An SM takes 2000 cycles to send a whole tile. With a spent stage to hold half of it, the MMAs
  // need not wait for that.
  __device__ void write_wide_plain(const Work &work, const float *sums, Stage &spent) const {
    char *lent = spent.weights[group()];
    wait_for_own_rows();
    lay_out_wide(own_pieces(), sums);
    sync_both_groups();
    lay_out_wide(lent, sums + 2 * kPieceSums);
    fence_async_shared();
    __syncwarp();
    const int byte = 2 * work.column * kBoxRows * 2;
#pragma unroll 1
    for (int box = 1; box >= 0; --box) {
      send<kPlain, 2>(work, box == 1 ? lent : own_pieces(), group() * kPieceRows,
                      byte + box * 2 * 128, 128);
    }
  }

  __device__ void write_wide_gated(const Work &work, float (&sums)[kBoxRows]) const {
    constexpr int kCount = kBoxRows / 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = swiglu(sums[i], sums[kCount + i]);
    }
    wait_for_own_rows();
    if (quantizes()) {
      quantize_wide(work, sums);
      __syncwarp();
      send<kGated, 1>(work, own_pieces(), group() * kPieceRows, work.column * kBoxRows, 0);
    } else {
      lay_out_wide(own_pieces(), sums);
      __syncwarp();
      send<kGated, 2>(work, own_pieces(), group() * kPieceRows, work.column * kBoxRows * 2, 128);
    }
  }

  template <int kCount>
  __device__ void write_narrow(const Work &work, float (&sums)[2][kCount]) const {
    if (work.pass == kPlain) {
      write_narrow_bf16<kPlain>(work, sums);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[0][i] = swiglu(sums[0][i], sums[1][i]);
    }
    if (quantizes()) {
      write_narrow_e4m3(work, sums[0]);
    } else {
      write_narrow_bf16<kGated>(work, sums);
    }
  }

  // Shared memory must outlast the stores that read it.
  __device__ void finish() const { wait_for_store_sources<0>(); }

private:
  static constexpr int kPieceChannels = 64;             // of bf16
  static constexpr int kPieceSums = kPieceChannels / 2; // in a thread, either way round
  static constexpr int kBothGroupsBarrier = 3;

  // Opaque, or the addresses of every epilogue would hold registers during the K loops.
  __device__ static unsigned own_lane() { return opaque(threadIdx.x) % kWarpSize; }
  __device__ unsigned group() const { return warp_ / 4; }
  __device__ unsigned own_row() const { return warp_ % 4 * kStoreBoxRows; }
  __device__ char *own_pieces() const { return shared_.pieces[group()][0]; }
  __device__ void sync_group() const { sync_threads(1 + group(), kWarpGroupSize); }
  __device__ void sync_both_groups() const { sync_threads(kBothGroupsBarrier, 2 * kWarpGroupSize); }
  __device__ void wait_for_own_rows() const {
    wait_for_store_sources<0>();
    __syncwarp();
  }

  __device__ bool quantizes() const {
    return kType == DType::e4m3 && params_.passes[kGated].output.scales != nullptr;
  }

  // Sends this warp's rows of pieces that start at route `first` of the tile. The first piece goes
  // to `byte` of each row, and the second `spacing` further.
  template <int kPass, int kPieces>
  __device__ void send(const Work &work, const char *pieces, int first, int byte,
                       int spacing) const {
    const Activations &output = params_.passes[kPass].output;
    const unsigned lane = own_lane();
    const char *source = pieces + own_row() * 128;
    first += own_row();
    // TMA clips only at the tensor's edge, so a partial box would overwrite the next expert's rows.
    if (kPass == kPlain && first + kStoreBoxRows <= work.count && !output.row_of_route.present()) {
      if (lane == 0) {
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          store_box(params_.plain_output, {byte + piece * spacing, work.first + first, 0},
                    source + piece * kPieceBytes, cache_policy(params_.plan.evict_outputs));
        }
      }
    } else if (first < work.count) {
      int rows[kStoreBoxRows / 4];
      find_rows<4>(params_, output, work, first + lane / 8, rows);
      byte += lane % 8 * 16;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece, byte += spacing) {
#pragma unroll
        for (int i = 0; i < kStoreBoxRows / 4; ++i) {
          const uint4 values = *reinterpret_cast<const uint4 *>(
              source + piece * kPieceBytes + swizzled(4 * i + lane / 8, lane % 8));
          store_if(rows[i] >= 0 && byte < output.row_bytes, output.row(rows[i]) + byte, values);
        }
      }
    }
    commit_stores();
  }

  // Writes this warp's rows of two pieces.
  __device__ void lay_out_wide(char *pieces, const float *sums) const {
    const unsigned lane = own_lane();
#pragma unroll
    for (int i = 0; i < 2 * kPieceSums; i += 8) {
      store_matrices<false>(pieces + i / kPieceSums * kPieceBytes +
                                swizzled(own_row() + lane % 16, i % kPieceSums / 4 + lane / 16),
                            pack_bf16(sums + i));
    }
  }

  // Writes this warp's rows of one piece, and stores their scales.
  __device__ void quantize_wide(const Work &work, const float *sums) const {
    const Activations &output = params_.passes[kGated].output;
    const unsigned lane = own_lane();
    int rows[2];
    find_rows<8>(params_, output, work, warp_ * kStoreBoxRows + lane / 4, rows);
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kBoxRows / 2; ++i) {
      largest[i / 2 % 2] = larger_magnitude(largest[i / 2 % 2], sums[i]);
    }
    const Quantizer quantize[2] = {Quantizer(largest_over_lanes<4>(largest[0])),
                                   Quantizer(largest_over_lanes<4>(largest[1]))};
#pragma unroll
    for (int i = 0; i < kBoxRows / 2; i += 2) {
      const int half = i / 2 % 2;
      *reinterpret_cast<uint16_t *>(own_pieces() + swizzled(own_row() + lane / 4, i / 8) +
                                    half * 8 * 128 + i / 4 % 2 * 8 + lane % 4 * 2) =
          quantize[half](sums[i], sums[i + 1]);
    }
    const int row = lane % 2 == 0 ? rows[0] : rows[1];
    if (row >= 0 && lane % 4 < 2) {
      *output.scale(row, work.column) = lane % 2 == 0 ? quantize[0].scale : quantize[1].scale;
    }
  }

  template <int kPass, int kCount>
  __device__ void write_narrow_bf16(const Work &work, const float (&sums)[2][kCount]) const {
    constexpr int kBoxes = kPass == kPlain ? 2 : 1;
    const unsigned lane = own_lane();
    char *row = own_pieces() + swizzled(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      wait_for_store_sources<0>();
      sync_group();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
        for (int i = 0; i < kPieceSums && start + i < kCount; i += 8) {
          store_matrices<true>(row + box * kPieceBytes + 2 * i * 128,
                               pack_bf16(sums[box] + start + i));
        }
      }
      if constexpr (kPass == kPlain) {
        fence_async_shared();
      }
      sync_group();
      send<kPass, kBoxes>(work, own_pieces(), 2 * start,
                          (kBoxes * work.column * kBoxRows + group() * kPieceChannels) * 2,
                          kBoxRows * 2);
    }
  }

  __device__ float *activation(unsigned route, unsigned channel) const {
    return &shared_.activations[route][channel ^ (route / 2 % 4 * 8)];
  }

  // A route's 128 channels are spread over all eight warps, so they meet in shared memory first.
  template <int kCount>
  __device__ void write_narrow_e4m3(const Work &work, const float (&sums)[kCount]) const {
    const unsigned lane = own_lane();
    float *halves[2] = {activation(lane % 4 * 2, warp_ * 16 + lane / 4),
                        activation(lane % 4 * 2, warp_ * 16 + lane / 4 + 8)};
    wait_for_store_sources<0>();
    sync_both_groups();
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
#pragma unroll
      for (int i = 0; i < kPieceSums && start + i < kCount; ++i) {
        halves[i / 2 % 2][(i / 4 * 8 + i % 2) * kBoxRows] = sums[start + i];
      }
      sync_both_groups();
      quantize_activations(work, 2 * start);
      sync_both_groups();
    }
  }

  // Eight lanes take a route.
  __device__ void quantize_activations(const Work &work, int first) const {
    const Activations &output = params_.passes[kGated].output;
    const unsigned lane = own_lane();
    const int routes = min(work.count - first, kPieceRows);
#pragma unroll 1
    for (int base = warp_ * 4; base < routes; base += kMmaWarps * 4) {
      int row[1];
      find_rows<1>(params_, output, work, first + base + lane / 8, row);
      float4 values[4];
      float largest = 0.0F;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = *reinterpret_cast<float4 *>(activation(base + lane / 8, lane % 8 * 4) + 32 * i);
        largest = largest_magnitude(values[i], largest);
      }
      const Quantizer quantize(largest_over_lanes<8>(largest));
      const int byte = work.column * kBoxRows + lane % 8 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_if(row[0] >= 0 && byte + 32 * i < output.row_bytes,
                 output.row(row[0]) + byte + 32 * i, quantize(values[i]));
      }
      store_if(row[0] >= 0 && lane % 8 == 0, output.scale(row[0], work.column),
               __float_as_uint(quantize.scale));
    }
  }

  const GemmParams &params_;
  GemmShared &shared_;
  unsigned warp_;
};

} // namespace moekern::cuda::sm90
