// The router's GEMM inside the decode kernel, with the sums of linear/, bit for bit. Logits go
// through the workspace's counters with their bits inverted, so that zero means "not yet".
#pragma once

#include "kernels/cuda/experts/decode/shared.cuh"
#include "kernels/cuda/experts/row_terms.cuh"
#include "kernels/cuda/experts/sm90/ptx.cuh"
#include "kernels/cuda/linear/multiply.cuh"

namespace moekern::cuda::decode {

static_assert(linear::kMostSegments == kMmaWarps);

class RouterTile {
public:
  __device__ RouterTile(const Job &job, int index)
      : job_(job), router_(job.router), tiles_(job.router.tiles) {
    const int token_tile = index < tiles_.row_tiles ? 0 : quotient(index, tiles_.row_tiles);
    first_row_ = (index - token_tile * tiles_.row_tiles) * tiles_.rows;
    first_token_ = token_tile * kGroup;
    rows_ = min(tiles_.rows, router_.outputs - first_row_);
    tokens_ = min(kGroup, router_.tokens - first_token_);
  }

  // Only a hint, so it may come before the wait for the previous kernel.
  __device__ void prefetch_row(int row) const {
    if constexpr (kArchitecture >= kHopper) {
      if (row < rows_ && lane_index() == 0) {
        sm90::prefetch_to_l2(router_.weights.data + (first_row_ + row) * router_.weights.stride,
                             router_.weights.bytes);
      }
    }
  }

  // By the MMA warps, which take a segment each, and then call `meet`.
  template <class Meet>
  __device__ __forceinline__ void run_together(Shared &shared, int warp, Meet meet) const {
    const int stride = router_.staging_bytes;
    char *segments = shared.at(kFixedBytes + stride); // after that of run_alone
    const bool publishes = 2 * warp < tokens_;
    const float bias = publishes && router_.bias.present() ? own_bias(thread_index()) : kNoBias;
    multiply(warp, segments + warp * stride)
        .store(reinterpret_cast<float *>(segments + warp * stride), kSumsStride);
    meet();
    if (publishes) {
      shared.claimed.wait(0); // a block that starts late may find the input overwritten
      publish<kMmaWarps>(shared.owns_its_share, thread_index(), reinterpret_cast<float *>(segments),
                         stride / 4, bias);
    }
    sync_threads(kAmongMmaWarps, kMmaThreads);
  }

  // By one warp, for a block that has not started.
  __device__ void run_alone(char *staging) const {
    Sums total;
#pragma unroll 1
    for (int segment = 0; segment < linear::kMostSegments; ++segment) {
      Sums sums = multiply(segment, staging);
      total.fold(sums);
    }
    total.store(reinterpret_cast<float *>(staging), kSumsStride);
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kRouterRows * kGroup; first += kWarpSize) {
      const int cell = first + lane_index();
      publish<1>(true, cell, reinterpret_cast<float *>(staging), 0, own_bias(cell));
    }
    __syncwarp();
  }

private:
  using Sums = linear::Sums<kRouterRows / kGroup, 1>;
  static constexpr int kSumsStride = linear::sums_stride(kRouterRows);

  // Few rows and tokens fit in one group, which then is both operands of each MMA.
  __device__ bool in_one_group() const { return !router_.f32_weights && rows_ + tokens_ <= kGroup; }

  __device__ float own_bias(int cell) const {
    return load_value_or(kNoBias, router_.bias, 0, first_row_ + min(cell % kRouterRows, rows_ - 1));
  }

  template <int kParts>
  __device__ void publish(bool wanted, int cell, const float *sums, int stride, float bias) const {
    const int row = cell % kRouterRows;
    const int token = cell / kRouterRows;
    const int column = (token + (in_one_group() ? rows_ : 0)) % kGroup;
    float sum = 0.0F;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      sum = __fadd_rn(sum, sums[part * stride + column * kSumsStride + row]);
    }
    publish_if(wanted && row < rows_ && token < tokens_,
               job_.counters->logits + (first_token_ + token) * router_.outputs + first_row_ + row,
               ~__float_as_uint(__fadd_rn(sum, bias)));
  }

  // `bytes` from `begin` of each row, with zeros past its end, to the staged rows from `place` on.
  __device__ void copy_rows(const ByteRows &rows, int first, int count, int begin, int bytes,
                            uint32_t staging, int place) const {
    const int swizzled_bits = router_.f32_weights ? 0 : ~0;
#pragma unroll 1
    for (int base = 0; base < bytes; base += 2 * kRun) {
      const int byte = base + lane_index() * 16;
      const char *source = rows.data + first * rows.stride + begin + byte;
      uint32_t to = staging + place * tiles_.pitch;
#pragma unroll 1
      for (int row = place; row < place + count; ++row, source += rows.stride, to += tiles_.pitch) {
        const uint32_t own = to + (byte ^ (linear::row_swizzle(row) & swizzled_bits));
#pragma unroll
        for (int run = 0; run < 2 * kRun; run += kRun) {
          copy_16_if(byte + run < bytes, own + run, source + run,
                     begin + byte + run < rows.bytes ? 16 : 0);
        }
      }
    }
  }

  template <linear::Operands kOperands>
  requires(linear::in_halves(kOperands)) __device__
      void add_chunk(Sums &sums, const char *staging, int bytes) const {
    const auto group = [&](int first) {
      return linear::swizzled_group(shared_address(staging), tiles_.pitch, first, rows_ + tokens_);
    };
    const uint32_t upper = group(0), lower = group(kGroup), tokens = group(rows_);
    linear::Ktile<kOperands, 2, 1> ktile{};
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += linear::kKtileBytes) {
      ktile.tokens[0] = ktile.weights[0][0] = load_matrices(upper + byte);
      load_matrices_if(rows_ > kGroup, ktile.weights[1][0], lower + byte);
      load_matrices_if(!in_one_group(), ktile.tokens[0], tokens + byte);
      sums.add(ktile);
    }
  }

  template <linear::Operands kOperands>
  __device__ void add_chunk(Sums &sums, const char *staging, int bytes) const {
    constexpr int kPieces = linear::weight_pieces(kOperands);
    const auto own = [&](int row, int pieces) {
      return reinterpret_cast<const uint4 *>(staging + row * tiles_.pitch) +
             linear::piece_in_ktile() * pieces;
    };
    // Lanes with no row read nothing: the bandwidth of shared memory is the limit.
    const int row = linear::row_in_group();
    const uint4 *weights[] = {own(row, kPieces), own(row + kGroup, kPieces)};
    const uint4 *token = own(rows_ + row, 1);
    linear::Ktile<kOperands, 2, 1> ktile{};
#pragma unroll 1
    for (int piece = 0; piece * linear::kPieceBytes < bytes; piece += linear::kKtilePieces) {
      read_if(row < tokens_, ktile.tokens[0], token + piece);
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        read_if(row + i / kPieces * kGroup < rows_, ktile.weights[i / kPieces][i % kPieces],
                weights[i / kPieces] + piece * kPieces + i % kPieces);
      }
      sums.add(ktile);
    }
  }

  __device__ __forceinline__ Sums multiply(int segment, char *staging) const {
    using enum linear::Operands;
    const bool wide = router_.f32_weights;
    const int end = min((segment + 1) * tiles_.segment_bytes,
                        round_up(router_.input.bytes, int{linear::kKtileBytes}));
    Sums sums;
#pragma unroll 1
    for (int begin = segment * tiles_.segment_bytes; begin < end; begin += tiles_.chunk_bytes) {
      const int bytes = min(tiles_.chunk_bytes, end - begin);
      const uint32_t to = shared_address(staging);
      copy_rows(router_.weights, first_row_, rows_, begin << wide, bytes << wide, to, 0);
      copy_rows(router_.input, first_token_, tokens_, begin, bytes, to, rows_);
      wait_for_copies();
      __syncwarp();
      if (!wide) {
        router_.f16 ? add_chunk<f16>(sums, staging, bytes) : add_chunk<bf16>(sums, staging, bytes);
      } else if (router_.f16) {
        add_chunk<f32_by_f16>(sums, staging, bytes);
      } else {
        add_chunk<f32_by_bf16>(sums, staging, bytes);
      }
      __syncwarp();
    }
    return sums;
  }

  const Job &job_;
  const RouterJob &router_;
  const RouterTiles &tiles_;
  int first_row_, first_token_, rows_, tokens_;
};

// Waits for a token's logits, and leaves them in `row`. A whole warp calls it.
__device__ inline void collect_logits(const Job &job, int token, float *row) {
  constexpr int kInFlight = 12;
  const int count = job.router.outputs;
  const uint32_t *posted = job.counters->logits + token * count;
#pragma unroll 1
  for (int base = 0; base < count; base += kInFlight * kWarpSize) {
    const int first = base + lane_index();
    uint32_t words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      words[i] = first + i * kWarpSize < count ? 0 : 1;
    }
    for (uint32_t least = 0; __any_sync(kAllLanes, least == 0);) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        reload_if(words[i] == 0, words[i], posted + first + i * kWarpSize);
      }
      least = 1;
#pragma unroll
      for (const uint32_t word : words) {
        least = min(least, word);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < count) {
        row[first + i * kWarpSize] = __uint_as_float(~words[i]);
      }
    }
  }
  __syncwarp();
}

} // namespace moekern::cuda::decode
