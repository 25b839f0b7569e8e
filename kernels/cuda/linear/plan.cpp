#include "kernels/cuda/linear/plan.h"

#include <cmath>

namespace moekern::cuda::linear {
namespace {

constexpr int64_t kMostPrefetchedBytes = 20 << 20; // two calls' worth fit in L2

// The cost model, in cycles.
constexpr float kBlockCycles = 1500.0F;       // to start and to finish
constexpr float kLaunchCycles = 8.0F;         // for each block
constexpr float kLoneBytesPerCycle = 80.0F;   // from L2 to one SM
constexpr float kSharedBytesPerCycle = 36.0F; // to each, when all load

// Few tokens are worth spreading over blocks too, when there are few channels to spread.
constexpr int kMostSpreadTokens = 8;

constexpr int kMostStagedTokens = 32; // of 16 bits, which are staged too
constexpr int kMostStagedWeightBytes = 168 * 1024;

int matrices_of(const LinearCall &call) { return call.up.present() ? 2 : 1; }

// Of gate and up together.
int64_t channel_bytes(const LinearCall &call) {
  return int64_t{call.matrix.cols} * size_of(call.matrix.dtype) * matrices_of(call);
}

bool suits(const Variant &variant, const LinearCall &call) {
  const bool whole_ktiles = call.input.cols * size_of(call.input.dtype) % kKtileBytes == 0;
  const bool may_stage = in_halves(operands_of(call))
                             ? call.output.rows <= kMostStagedTokens
                             : is_settled(call) && call.output.rows <= variant.tokens;
  return variant.takes(operands_of(call)) &&
         (variant.algorithm == Algorithm::gathered) != all_in_pieces(call) &&
         (variant.algorithm != Algorithm::staged || (whole_ktiles && may_stage));
}

// How much longer a K tile takes than one of bf16.
float ktile_weight(Operands operands) {
  return size_of(weights_of(operands)) == 2 ? 1.0F : operands == Operands::f32_by_f16 ? 5.0F : 2.5F;
}

float cycles_of(const LinearCall &call, const Plan &plan, int sms) {
  const auto waves = static_cast<float>(ceil_div(plan.blocks, sms));
  // Most settled weights that are staged are there before they are needed, if a decoding step's
  // kernels overlap. Larger batches do not count on that.
  const bool early =
      plan.staged_pitch > 0 && is_settled(call) && call.output.rows <= kMostSpreadTokens;
  const int64_t weight_bytes = plan.channels * channel_bytes(call) / (early ? 4 : 1);
  const auto block_bytes = static_cast<float>(weight_bytes + int64_t{plan.tokens} * plan.row_bytes);
  const float loading = block_bytes * std::max(waves / kLoneBytesPerCycle,
                                               plan.blocks / (kSharedBytesPerCycle * sms));
  const float multiplying = waves * ktile_weight(operands_of(call)) *
                            kVariants.at(plan.variant).ktile_cycles *
                            ceil_div(plan.row_bytes, kKtileBytes);
  // The two overlap, but never wholly.
  return waves * kBlockCycles + plan.blocks * kLaunchCycles +
         std::sqrt(loading * loading + multiplying * multiplying);
}

// The narrowest tiles that need no more waves than the widest.
int spread_channels(int channels, int most, int token_tiles, int sms) {
  const int waves = ceil_div(ceil_div(channels, most) * token_tiles, sms);
  return ceil_div(channels, waves * sms / token_tiles);
}

// With tiles of `channels` by `tokens`, which fit the variant.
Plan plan_tiles(const LinearCall &call, int variant, int channels, int tokens, int sms) {
  const int channel_tiles = ceil_div(call.output.cols, channels);
  const int token_tiles = ceil_div(call.output.rows, tokens);
  const int row_bytes = call.input.cols * size_of(call.input.dtype);
  const int64_t tile_bytes = std::max<int64_t>(channels * channel_bytes(call), 1);
  const auto prefetched_tiles =
      static_cast<int>(std::min<int64_t>(channel_tiles, kMostPrefetchedBytes / tile_bytes));
  const int prefetch_step =
      prefetched_tiles < channel_tiles ? 1 : std::clamp(sms / channel_tiles, 1, token_tiles);
  // Rows that are read at once take different banks: two by lanes, or eight by load_matrices.
  const bool stages = kVariants.at(variant).algorithm == Algorithm::staged;
  const bool halves = in_halves(operands_of(call));
  const int lines = round_up(call.matrix.cols * size_of(call.matrix.dtype), 2 * kKtileBytes);
  const int staged_pitch = stages ? lines + (halves ? kPieceBytes : kKtileBytes) : 0;
  const int token_pitch = stages && halves ? lines + kKtileBytes : 0;
  return {.variant = variant,
          .channels = channels,
          .tokens = tokens,
          .channel_tiles = channel_tiles,
          .blocks = channel_tiles * token_tiles,
          .row_bytes = row_bytes,
          .segment_bytes = segment_bytes(row_bytes, size_of(call.matrix.dtype)),
          .staged_pitch = staged_pitch,
          .staged_bytes = staged_pitch * channels * matrices_of(call) + token_pitch * tokens,
          .token_pitch = token_pitch,
          .prefetching_blocks = prefetched_tiles * prefetch_step,
          .prefetch_step = prefetch_step};
}

bool fits(const Plan &plan, const LinearCall &call, int sms) {
  const Variant &variant = kVariants.at(plan.variant);
  const int rows = plan.channels * matrices_of(call);
  // Where tokens are staged, a block has its SM to itself, so a second wave would overlap nothing.
  return (plan.token_pitch == 0 || plan.blocks <= sms) && plan.staged_bytes <= kMostStagedBytes &&
         rows * plan.staged_pitch <= kMostStagedWeightBytes &&
         (variant.algorithm != Algorithm::joint || rows + plan.tokens <= variant.rows);
}

} // namespace

Plan plan_call(const LinearCall &call, int sms, bool roomy) {
  Plan best;
  for (int index = 0; index < static_cast<int>(kVariants.size()); ++index) {
    const Variant &variant = kVariants.at(index);
    if (!suits(variant, call) || (variant.algorithm == Algorithm::staged && !roomy)) {
      continue;
    }
    const int most_tokens = std::min(variant.tokens, call.output.rows);
    const bool spreads = variant.tokens <= kMostSpreadTokens && call.output.rows < sms;
    for (int tokens = most_tokens; tokens >= (spreads ? 1 : most_tokens); tokens /= 2) {
      const int most = std::min(variant.rows / matrices_of(call), call.output.cols);
      const int spread =
          spread_channels(call.output.cols, most, ceil_div(call.output.rows, tokens), sms);
      for (const int channels : {spread, std::max(most / 2, spread), most}) {
        Plan plan = plan_tiles(call, index, channels, tokens, sms);
        plan.cycles = cycles_of(call, plan, sms);
        if (plan.cycles < best.cycles && fits(plan, call, sms)) {
          best = plan;
        }
      }
    }
  }
  return best;
}

} // namespace moekern::cuda::linear
