// The epilogues of the grouped GEMM. Output leaves in pieces of 64 routes by 128 bytes: a warp
// group lays one out in shared memory, and each of its warps sends 16 rows of it on.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

template <DType kType> class TileWriter {
public:
  __device__ TileWriter(const GemmParams &params, GemmShared &shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void write_wide(const Work &work, float (&sums)[kBoxRows]) {
    constexpr int kCount = kBoxRows / 2;
    if (work.pass == kPlain) {
      write_wide_bf16<2 * kCount>(work, sums);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = swiglu(sums[i], sums[kCount + i]);
    }
    if (quantizes()) {
      write_wide_e4m3(work, sums);
    } else {
      write_wide_bf16<kCount>(work, sums);
    }
  }

  template <int kCount> __device__ void write_narrow(const Work &work, float (&sums)[2][kCount]) {
    if (work.pass == kPlain) {
      write_narrow_bf16(work, sums[1], box_row(work, 1));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[0][i] = swiglu(sums[0][i], sums[1][i]);
      }
      if (quantizes()) {
        write_narrow_e4m3(work, sums[0]);
        return;
      }
    }
    write_narrow_bf16(work, sums[0], box_row(work, 0));
  }

  // Shared memory must outlast the stores that read it.
  __device__ void finish() const { wait_for_store_sources<0>(); }

private:
  static constexpr int kPieceChannels = 64;            // of bf16
  static constexpr int kPieceSums = kPieceChannels / 2; // in a thread, either way round
  static constexpr int kBothGroupsBarrier = 3;

  __device__ int group() const { return warp_ / 4; }
  __device__ int own_row() const { return warp_ % 4 * kStoreBoxRows; }
  __device__ void sync_group() const { sync_threads(1 + group(), kWarpGroupSize); }
  __device__ void sync_both_groups() const { sync_threads(kBothGroupsBarrier, 2 * kWarpGroupSize); }

  __device__ bool quantizes() const {
    return kType == DType::e4m3 && params_.passes[kGated].output.scales != nullptr;
  }

  // Returns a piece in which this warp's own rows are free.
  __device__ char *next_piece() {
    piece_ ^= 1;
    wait_for_store_sources<1>();
    __syncwarp();
    return shared_.pieces[group()][piece_];
  }

  // Sends this warp's rows of a piece that starts at route `first` of the tile and at `byte`.
  __device__ void send(const Work &work, const char *piece, int first, int byte) const {
    const Activations &output = params_.passes[work.pass].output;
    const int lane = opaque(lane_index());
    const char *rows = piece + own_row() * 128;
    first += own_row();
    // TMA clips only at the tensor's edge, so a partial box would overwrite the next expert's rows.
    if (work.pass == kPlain && params_.plan.tma_store && !output.row_of_route.present() &&
        first + kStoreBoxRows <= work.count) {
      if (lane == 0) {
        store_box(params_.plain_output, {byte, work.first + first, 0}, rows);
      }
    } else if (byte += lane % 8 * 16; first < work.count && byte < output.row_bytes) {
#pragma unroll 2
      for (int i = 0; i < kStoreBoxRows; i += 4) {
        const int row = row_of(params_, output, work, first + i + lane / 8);
        if (row >= 0) {
          *reinterpret_cast<uint4 *>(output.row(row) + byte) =
              *reinterpret_cast<const uint4 *>(rows + swizzled(i + lane / 8, lane % 8));
        }
      }
    }
    commit_stores();
  }

  template <int kCount> __device__ void write_wide_bf16(const Work &work, const float *sums) {
    const int lane = opaque(lane_index());
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      char *piece = next_piece();
#pragma unroll
      for (int i = 0; i < kPieceSums; i += 8) {
        store_matrices<false>(piece + swizzled(own_row() + lane % 16, i / 4 + lane / 16),
                              pack_bf16(sums + start + i));
      }
      fence_async_shared();
      __syncwarp();
      send(work, piece, group() * kPieceRows, (box_row(work, 0) + 2 * start) * 2);
    }
  }

  __device__ void write_wide_e4m3(const Work &work, const float *sums) {
    const Activations &output = params_.passes[kGated].output;
    const int lane = opaque(lane_index());
    char *piece = next_piece();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int route = own_row() + half * 8 + lane / 4;
      const float *values = sums + 2 * half;
      float largest = 0.0F;
#pragma unroll
      for (int i = 0; i < kBoxRows / 2; i += 4) {
        largest = larger_magnitude(larger_magnitude(largest, values[i]), values[i + 1]);
      }
      const Quantizer quantize(largest_over_lanes<4>(largest));
#pragma unroll
      for (int i = 0; i < kBoxRows / 2; i += 4) {
        *reinterpret_cast<uint16_t *>(piece + swizzled(route, i / 8) + i % 8 * 2 + lane % 4 * 2) =
            quantize(values[i], values[i + 1]);
      }
      const int row = row_of(params_, output, work, group() * kPieceRows + route);
      if (row >= 0 && lane % 4 == 0) {
        *output.scale(row, work.column) = quantize.scale;
      }
    }
    __syncwarp();
    send(work, piece, group() * kPieceRows, box_row(work, 0));
  }

  template <int kCount>
  __device__ void write_narrow_bf16(const Work &work, const float (&sums)[kCount], int channel) {
    const int lane = opaque(lane_index());
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
      char *piece = next_piece();
      sync_group();
#pragma unroll
      for (int i = 0; i < kPieceSums && start + i < kCount; i += 8) {
        store_matrices<true>(
            piece + swizzled(2 * i + lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2),
            pack_bf16(sums + start + i));
      }
      fence_async_shared();
      sync_group();
      send(work, piece, 2 * start, (channel + group() * kPieceChannels) * 2);
    }
  }

  // A route's 128 channels are spread over all eight warps, so they meet in shared memory first.
  template <int kCount>
  __device__ void write_narrow_e4m3(const Work &work, const float (&sums)[kCount]) const {
    const Activations &output = params_.passes[kGated].output;
    const int lane = opaque(lane_index());
    const auto cell = [&](int route, int channel) {
      return &shared_.activations[route][channel ^ (route / 2 % 4 * 8)];
    };
    wait_for_store_sources<0>();
    sync_both_groups();
#pragma unroll
    for (int start = 0; start < kCount; start += kPieceSums) {
#pragma unroll
      for (int i = 0; i < kPieceSums && start + i < kCount; ++i) {
        *cell(i / 4 * 8 + lane % 4 * 2 + i % 2, warp_ * 16 + i / 2 % 2 * 8 + lane / 4) =
            sums[start + i];
      }
      sync_both_groups();
      const int routes = 2 * min(kCount - start, kPieceSums);
#pragma unroll 2
      for (int base = 0; base < routes; base += kMmaWarps) {
        const float4 values = *reinterpret_cast<const float4 *>(cell(base + warp_, lane * 4));
        const Quantizer quantize(largest_over_lanes<kWarpSize>(largest_magnitude(values)));
        const int row = row_of(params_, output, work, 2 * start + base + warp_);
        const int byte = box_row(work, 0) + lane * 4;
        if (row >= 0 && byte < output.row_bytes) {
          *reinterpret_cast<uint32_t *>(output.row(row) + byte) = quantize(values);
          if (lane == 0) {
            *output.scale(row, work.column) = quantize.scale;
          }
        }
      }
      sync_both_groups();
    }
  }

  const GemmParams &params_;
  GemmShared &shared_;
  int warp_;
  int piece_ = 0;
};

} // namespace moekern::cuda::sm90
