// What the fused decode kernel brings into shared memory: weights by TMA, activations through
// registers.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/grid_barrier.cuh"
#include "kernels/cuda/experts/sm90/decode_fused/shared.cuh"

namespace moekern::cuda::sm90 {

// Run by one warp. Lane l serves subtile l / 4 of a stack, and step l % 4 of its scales.
template <DType kType, class Params> class SubtileLoader {
public:
  __device__ SubtileLoader(const Params &params, DecodeShared &shared)
      : params_(params), plan_(params.plan), shared_(shared) {}

  __device__ void run() {
    const auto claim = [&] { return lane_index() == 0 ? claim_job(params_.counters->first) : 0; };
    for (int share = uniform(claim()); share < plan_.shares;) {
      visit_part_of<Params>(plan_, share, [&](auto part) { load_share(part, share); });
      await_routing();
      share = uniform(seen_ >= plan_.shares ? seen_ : claim());
    }
    await_routing();
    post(kNoMoreShares);

    if (plan_.shares_before_down > 0) {
      shared_.down_may_load.wait(0);
    }
    const OwnRuns runs(plan_);
    for_each_part<Params>(plan_.part_count, [&](auto index) {
      const PartPlan &part = plan_.parts[index];
      for (int place = 0; place < runs.places(part); place += kStackSubtiles) {
        load_stack(index, locate(index, kDownMatrix, runs.subtile(part, place + own_subtile()),
                                 part.activations));
      }
    });
    wait_for_copies();
  }

private:
  // All of a lane's way to its subtile that does not depend on the expert.
  struct Source {
    Subtile subtile;
    const CUtensorMap *map;
    const char *scales;
    int64_t scale_expert_stride; // bytes
    DType scale_dtype;
    int last_scale;
    int steps;
    int window;
    int ring;
  };

  __device__ static int own_subtile() { return lane_index() / kStageSteps; }

  __device__ void await_routing() {
    if (!routed_) {
      routed_ = true;
      sync_threads(kRouted, (plan_.tokens() + 1) * kWarpSize);
      // By now every share is usually claimed, and knowing so saves a round trip under load.
      seen_ = load_relaxed(&params_.counters->first.claimed);
    }
  }

  __device__ void post(int share) {
    if (lane_index() == 0) {
      shared_.shares[posts_ % kShareSlots] = share;
      shared_.posted[posts_ % kShareSlots].arrive();
    }
    ++posts_;
  }

  // The subtiles of a pair are neighbours, which puts both sums of a channel in one thread.
  __device__ __forceinline__ void load_share(int index, int share) {
    const PartPlan &part = plan_.parts[index];
    const PairRange range(part, share);
    for (int first = range.first; first < range.end; first += kStackSubtiles / 2) {
      Subtile subtile = range.subtile(part, first + own_subtile() / 2);
      if constexpr (kDecodesRecipes<Params>) {
        subtile.row += own_subtile() % 2 * (part.pair_rows - kSubtileRows);
      }
      const Source source = locate(index, own_subtile() % 2, subtile, part.input);
      if (first == range.first) {
        if (index == kRoutedPart) {
          await_routing();
        }
        post(share);
      }
      load_stack(index, source);
    }
  }

  // Opaque, so that it is worked out here, while the routing is still under way.
  __device__ __forceinline__ Source locate(int part, int matrix, const Subtile &subtile,
                                           const OperandPlan &operand) const {
    const int ring = opaque(plan_.ring_stages);
    Source source{.subtile = {opaque(subtile.route), opaque(subtile.row)},
                  .map = opaque(&params_.maps[part].of[matrix]),
                  .steps = opaque(operand.steps()),
                  .window = opaque(min(operand.window, ring)),
                  .ring = ring};
    if constexpr (kType == DType::e4m3) {
      const Weights &weights = params_.banks[part].weights[matrix];
      source.scale_dtype = kDecodesFormats<Params> ? weights.scales.dtype : DType::f32;
      const int size = size_of(source.scale_dtype);
      source.scales = opaque(static_cast<const char *>(weights.scales.data) +
                             weights.first_scale(0, subtile.row) * size);
      source.scale_expert_stride = opaque(weights.scales.expert_stride * size);
      source.last_scale = opaque((operand.channels / kScaleBlock - 1) * weights.scale_col_stride);
    }
    return source;
  }

  __device__ __forceinline__ void load_stack(int part, const Source &source) {
    const auto &[subtile, map, first_scale, scale_expert_stride, scale_dtype, last_scale, steps,
                 window, ring] = source;
    const int own_step = lane_index() % kStageSteps;
    const int expert = shared_.expert_of(part, subtile.route);
    const bool copies = expert >= 0 && own_step == 0;
    const int bytes = __popc(__ballot_sync(kAllLanes, copies)) * kSubtileBytes;
    const char *scales = first_scale + expert * scale_expert_stride;
#pragma unroll 1
    for (int step = 0; step < steps; step += kStageSteps) {
      for (; in_flight_ >= window; --in_flight_, oldest_.advance(ring)) {
        shared_.full[oldest_.slot].wait(oldest_.phase);
      }
      Barrier &full = shared_.full[next_.slot];
      shared_.empty[next_.slot].wait(next_.phase - 1);
      __syncwarp();
      if (copies) {
        load_subtile(shared_.stage(next_.slot) + own_subtile() * kSubtileBytes, *map,
                     {subtile.row, step, expert}, full, cache_policy(true));
      }
      __syncwarp();
      if constexpr (kType == DType::e4m3) {
        fetch_scale_if<kDecodesFormats<Params>>(
            expert >= 0, &shared_.weight_scales[next_.slot][own_subtile()][own_step],
            scales + min(step + own_step, last_scale) * size_of(scale_dtype), scale_dtype);
        full.arrive_after_copies();
      }
      if (lane_index() == 0) {
        full.arrive_expecting(bytes);
      }
      next_.advance(ring);
      ++in_flight_;
    }
  }

  const Params &params_;
  const DecodePlan &plan_;
  DecodeShared &shared_;
  bool routed_ = false;
  int seen_ = 0; // shares that were claimed once it was
  unsigned posts_ = 0;
  int in_flight_ = 0;
  RingCursor next_;
  RingCursor oldest_;
};

// Eight values of a row, as they come from global memory.
template <class Value> struct Item {
  uint4 parts[sizeof(Value) / 2];

  __device__ void load_if(bool wanted, const Value *values) {
#pragma unroll
    for (int i = 0; i < int{sizeof(Value)} / 2; ++i) {
      parts[i] = load_fresh_if(wanted, values + i * 4);
    }
  }
  __device__ uint2 quantize(Half half, const ScaleRule &rule, float &scale) const {
    if constexpr (sizeof(Value) == 2) {
      return quantize_block(parts[0], half, rule, scale);
    } else {
      return quantize_block(as_floats(parts[0]), as_floats(parts[1]), rule, scale);
    }
  }
};

// Finds each token's largest magnitude. Whole warps call it, `threads` in all, and then meet.
__device__ inline void measure_tokens(DecodeShared &shared, const Rows &input, int thread,
                                      int threads) {
  const Half half = half_of(input.dtype);
#pragma unroll 1
  for (int first = thread - lane_index(); first * 8 < input.cols; first += threads) {
    const int channel = (first + lane_index()) * 8;
    uint4 loaded[kMostDecodeTokens];
#pragma unroll
    for (int token = 0; token < kMostDecodeTokens; ++token) {
      loaded[token] = load_fresh_if(token < input.rows && channel < input.cols,
                                    input.row<uint16_t>(token) + channel);
    }
#pragma unroll
    for (int token = 0; token < kMostDecodeTokens && token < input.rows; ++token) {
      const auto [x, y, z, w] = loaded[token];
      const float own = largest_magnitude(half.unpack(x, y), largest_magnitude(half.unpack(z, w)));
      const int bits = __reduce_max_sync(kAllLanes, __float_as_int(own));
      if (lane_index() == 0) {
        atomicMax(reinterpret_cast<int *>(&shared.largest[token]), bits);
      }
    }
  }
}

// How the rows of an operand are quantised.
struct OperandRule {
  Half half;
  ScaleRule rule;
  const float *largest = nullptr; // of each row, if that has one scale

  __device__ ScaleRule of(int row) const {
    ScaleRule own = rule;
    if (largest != nullptr) {
      own.value = rule.scale(largest[row]);
      own.is_static = true;
    }
    return own;
  }
};

// Lays out rows of 16 bits or f32 as the MMAs' operand, quantised for e4m3 weights. Whole warps
// call it, `threads` in all.
template <DType kType, class Value>
__device__ void fill_operand(DecodeShared &shared, const OperandPlan &operand, const Value *source,
                             int64_t stride, const OperandRule &rule, int thread, int threads) {
  constexpr int kInFlight = 8 / sizeof(Value);
  const int items_per_row = operand.steps() * kStepBytes / size_of(kType) / 8;
  const int items = operand.rows * items_per_row;
  char *destination = shared.at(operand.offset);
#pragma unroll 1
  for (int base = thread; base < items; base += kInFlight * threads) {
    Item<Value> loaded[kInFlight];
    int rows[kInFlight];
    int columns[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int item = base + i * threads;
      rows[i] = operand.row_of_item(item);
      columns[i] = item - rows[i] * items_per_row;
      loaded[i].load_if(item < items && columns[i] * 8 < operand.channels,
                        source + rows[i] * stride + columns[i] * 8);
    }
#pragma unroll
    for (int i = 0; i < kInFlight && base + i * threads < items; ++i) {
      const unsigned column = columns[i];
      if constexpr (kType == DType::e4m3) {
        float scale;
        *reinterpret_cast<uint2 *>(destination + (column / 2 * operand.pitch + rows[i]) * 16 +
                                   column % 2 * 8) =
            loaded[i].quantize(rule.half, rule.of(rows[i]), scale);
        if (column % (kScaleBlock / 8) == 0) {
          shared.scales(operand)[(base + i * threads) / (kScaleBlock / 8)] = scale;
        }
      } else {
        *reinterpret_cast<uint4 *>(destination + (column * operand.pitch + rows[i]) * 16) =
            loaded[i].parts[0];
      }
    }
  }
  fence_async_shared();
}

// The same for input that is e4m3 already, with its scales or a static one.
__device__ inline void copy_operand(DecodeShared &shared, const OperandPlan &operand,
                                    const DecodeJob &job, const float *scale, int thread,
                                    int threads) {
  constexpr int kStepChunks = kStepBytes / 16;
  const int chunks_per_row = operand.steps() * kStepChunks;
#pragma unroll 1
  for (int chunk = thread; chunk < operand.rows * chunks_per_row; chunk += threads) {
    const int row = operand.row_of_item(2 * chunk);
    const int column = chunk - row * chunks_per_row;
    const bool inside = column * 16 < operand.channels;
    copy_16_if(true,
               shared_address(shared.at(operand.offset)) + (column * operand.pitch + row) * 16,
               job.input.row<char>(row) + (inside ? column * 16 : 0), inside ? 16 : 0);
    copy_4_if(column % kStepChunks == 0, shared.scales(operand) + chunk / kStepChunks,
              scale != nullptr ? scale
                               : job.input_scales.row<float>(row) +
                                     min(column / kStepChunks, job.input_scales.cols - 1));
  }
  wait_for_copies();
  fence_async_shared();
}

} // namespace moekern::cuda::sm90
