// The warp groups that multiply in the dense GEMM on wgmma. Each takes 64 tokens by all rows of the
// tile, and holds the sums of the current segment apart from its totals.
#pragma once

#include "kernels/cuda/experts/sm90/linear/epilogue.cuh"

namespace moekern::cuda::sm90 {

template <class Block> class LinearMultiplier {
public:
  // The last stages are not released, so no block ends before another has signalled it.
  __device__ explicit LinearMultiplier(const Block &block)
      : block_(block), plan_(block.plan), epilogue_(block.params),
        releases_(lane_index() < plan_.cluster.width ? max(block.steps() - plan_.stages, 0) : 0),
        empty_(address_in(block.rank ^ (lane_index() & (plan_.cluster.width - 1)),
                          block.barriers.empty)) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int work = blockIdx.x; work < plan_.works(); work += plan_.blocks) {
      const linear::Tile tile = plan_.tile(work, block_.params.output);
      Sums totals = {};
      int segment = block_.first_segment;
      left_ = block_.end_step - block_.first_step;
      if (left_ > 0) {
        multiply_tile([&](Sums &sums) {
          pin(sums);
          if (block_.splits()) {
            send_part(tile, segment++, sums);
          } else {
            add(totals, sums);
            pin(totals);
          }
        });
      }
      if (block_.splits()) {
        finish_parts(tile);
        return;
      }
      finish(tile, totals);
    }
  }

private:
  static constexpr int kSums = Block::kRows / 2; // of a thread
  static constexpr int kGroup = linear::kGroup;
  static constexpr int kChunk = 16; // channels, of which a lane has four for each of its tokens
  static constexpr int kChunks = Block::kRows / kChunk;
  using Sums = float[kSums];

  // Which of a thread's sums is value i of its upper (0) or lower (1) token.
  __device__ static constexpr int sum_of(int lower, int i) { return i / 2 * 4 + lower * 2 + i % 2; }

  template <int kCount>
  __device__ static void add(float (&totals)[kCount], const float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals[i] = __fadd_rn(totals[i], sums[i]);
    }
  }

  // Calls `retire` with the sums of each segment in turn. With registers for a second set, the next
  // segment's MMAs run meanwhile.
  template <class Retire> __device__ __forceinline__ void multiply_tile(Retire retire) {
    if constexpr (Block::kWidens) {
      read_tokens();
    }
    Sums sums = {};
    if constexpr (Block::kRows <= (Block::kWidens ? 96 : 128)) {
      Sums others = {};
#pragma unroll 1
      for (bool first = true;; first = false) {
        multiply_segment(sums, [&] {
          if (!first) {
            retire(others);
          }
        });
        if (left_ == 0) {
          wait_for_mmas<0>();
          retire(sums);
          break;
        }
        multiply_segment(others, [&] { retire(sums); });
        if (left_ == 0) {
          wait_for_mmas<0>();
          retire(others);
          break;
        }
      }
    } else {
#pragma unroll 1
      while (left_ > 0) {
        multiply_segment(sums, [] {});
        wait_for_mmas<0>();
        retire(sums);
      }
    }
  }

  // `meanwhile` is called once earlier segments are done, while MMAs of this one run.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply_segment(Sums &sums, Meanwhile meanwhile) {
    int steps = min(plan_.segment_steps, left_);
    run_step(sums, false, meanwhile);
#pragma unroll 1
    while (--steps > 0) {
      run_step(sums, true, [] {});
    }
  }

  template <class Meanwhile>
  requires(!Block::kWidens) __device__ __forceinline__
      void run_step(Sums &sums, bool adds, Meanwhile meanwhile) {
    const int slot = cursor_.slot;
    const Operand stage = Operand(block_.ring) + slot * Block::kStageBytes;
    const Operand tokens = stage + block_.warp / Block::kGroupWarps * kMmaRows * kLinearRowBytes;
    block_.barriers.full[slot].wait(cursor_.phase);
    begin_mmas();
    multiply_step<Block::kType>(sums, tokens, stage + Block::kWeights, adds);
    commit_mmas();
    cursor_.advance(plan_.stages);
    --left_;
    wait_for_mmas<1>();
    release_before(slot);
    meanwhile();
  }

  // Half of a step's MMAs run while the tokens of the other half are widened.
  template <class Meanwhile>
  requires(Block::kWidens) __device__ __forceinline__
      void run_step(Sums &sums, bool adds, Meanwhile meanwhile) {
    constexpr int kAtOnce = kLinearRowBytes / kMmaBytes / 2;
    const int slot = cursor_.slot;
    const Operand weights = Operand(block_.ring) + Block::kWeights + slot * Block::kStageBytes;
#pragma unroll
    for (int first = 0; first < 2 * kAtOnce; first += kAtOnce) {
      uint32_t pairs[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const uint2 values = linear::operand<linear::Operands::e4m3>(tokens_[i % 2], first + i / 2);
        pairs[i / 2][i % 2] = opaque(values.x); // or it would be put off until after begin_mmas
        pairs[i / 2][i % 2 + 2] = opaque(values.y);
      }
      if (first == 0) {
        block_.barriers.widened[slot].wait(cursor_.phase);
      }
      begin_mmas();
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        mma_held<DType::f16>(sums, pairs[i - first], (weights + i * kMmaBytes).descriptor(),
                             adds || i > 0);
      }
      commit_mmas();
      if (first == 0) {
        wait_for_mmas<1>();
        release_before(slot);
      }
    }
    cursor_.advance(plan_.stages);
    if (--left_ > 0) {
      read_tokens();
    }
    meanwhile();
    wait_for_mmas<1>();
  }

  // Releases the stage of the step before this one.
  __device__ void release_before(int slot) {
    arrive_in_cluster_if(released_++ < releases_, empty_ + spent_ * sizeof(Barrier));
    spent_ = slot;
  }

  __device__ void read_tokens() {
    const char *own = block_.ring + cursor_.slot * Block::kStageBytes +
                      2 * kGroup * block_.warp * Block::kStepBytes + Block::own_piece();
    block_.barriers.full[cursor_.slot].wait(cursor_.phase);
    tokens_[0] = *reinterpret_cast<const uint4 *>(own);
    tokens_[1] = *reinterpret_cast<const uint4 *>(own + kGroup * Block::kStepBytes);
  }

  __device__ static int token_in(const linear::Tile &tile, int group) {
    return tile.first_token + group * kGroup + linear::row_in_group();
  }

  __device__ __forceinline__ void finish(const linear::Tile &tile, const Sums &totals) const {
#pragma unroll 1
    for (int lower = 0; lower < 2; ++lower) {
      const auto take = [&]<int kCount>(float(&values)[kCount], int first) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] = lower == 0 ? totals[sum_of(0, first + i)] : totals[sum_of(1, first + i)];
        }
      };
      const int token = token_in(tile, 2 * block_.warp + lower);
      if (block_.params.up.present()) {
        float gates[kSums / 4], ups[kSums / 4];
        take(gates, 0);
        take(ups, kSums / 4);
        epilogue_.finish(token, tile.first_channel, gates, ups);
      } else {
        float values[kSums / 2];
        take(values, 0);
        epilogue_.finish(token, tile.first_channel, values);
      }
    }
  }

  // The blocks that split a tile finish its groups of tokens in turn. Each segment's part goes to
  // that block as soon as it is done, and lies behind the ring as [group][segment][chunk][lane].
  __device__ float4 *parts_of(int group, int segment) const {
    const int own_group = group >> (31 - __clz(plan_.cluster.splits));
    return reinterpret_cast<float4 *>(block_.ring + plan_.stages * Block::kStageBytes) +
           (own_group * plan_.segments + segment) * kChunks * kWarpSize + lane_index();
  }

  __device__ __forceinline__ void send_part(const linear::Tile &tile, int segment,
                                            const Sums &sums) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int group = 2 * block_.warp + lower;
      const int owner = group & (plan_.cluster.splits - 1);
      const uint32_t to = address_in(owner, parts_of(group, segment));
      const uint32_t barrier = address_in(owner, &block_.barriers.parts);
      if (group * kGroup < tile.tokens) {
#pragma unroll
        for (int i = 0; i < kSums / 2; i += 4) {
          const float4 part{sums[sum_of(lower, i)], sums[sum_of(lower, i + 1)],
                            sums[sum_of(lower, i + 2)], sums[sum_of(lower, i + 3)]};
          send_to(to + i * kWarpSize * sizeof(float), part, barrier);
        }
      }
    }
  }

  __device__ __forceinline__ void finish_parts(const linear::Tile &tile) const {
    const int splits = plan_.cluster.splits;
    const int groups = ceil_div(ceil_div(tile.tokens, kGroup) - block_.rank, splits);
    if (threadIdx.x == 0) {
      block_.barriers.parts.arrive_expecting(groups * plan_.segments * kGroup * Block::kRows *
                                             sizeof(float));
    }
    block_.barriers.parts.wait(0);
    const bool gated = block_.params.up.present();
    const int chunks = gated ? kChunks / 2 : kChunks;
#pragma unroll 1
    for (int item = block_.warp; item < groups * chunks; item += Block::kMmaWarps) {
      const int own_group = gated ? item / (kChunks / 2) : item / kChunks;
      const int chunk = item - own_group * chunks;
      const int group = own_group * splits + block_.rank;
      const auto sum_up = [&](float(&totals)[4], int of_chunk) {
        const float4 *parts = parts_of(group, 0) + of_chunk * kWarpSize;
#pragma unroll
        for (int segment = 0; segment < linear::kMostSegments; ++segment) {
          const float4 part =
              segment < plan_.segments ? parts[segment * kChunks * kWarpSize] : float4{};
          add(totals, {part.x, part.y, part.z, part.w});
        }
      };
      const int token = token_in(tile, group);
      float values[4] = {};
      sum_up(values, chunk);
      if (gated) {
        float ups[4] = {};
        sum_up(ups, chunk + chunks);
        epilogue_.finish(token, tile.first_channel + chunk * kChunk, values, ups);
      } else {
        epilogue_.finish(token, tile.first_channel + chunk * kChunk, values);
      }
    }
  }

  const Block &block_;
  const LinearPlan &plan_;
  LinearEpilogue<Block::kWidens> epilogue_;
  unsigned releases_;       // that this lane makes in all
  unsigned released_ = ~0U; // the first step has none before it
  uint32_t empty_;          // the barriers at which it makes them
  RingCursor cursor_;
  int spent_ = 0;
  int left_ = 0;         // steps of the tile
  uint4 tokens_[2] = {}; // of e4m3: the lane's pieces of the next step
};

} // namespace moekern::cuda::sm90
