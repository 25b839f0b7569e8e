#include "kernels/cuda/plan.h"

#include <algorithm>
#include <limits>

namespace moekern::cuda {
namespace {

constexpr int kCacheLine = 128;
constexpr int64_t kUsableL2Bytes = 32 << 20;

int64_t output_bytes(int routes, int channels) {
  return int64_t{routes} * channels * size_of(DType::bf16);
}

} // namespace

RouterPlan plan_router(int experts, int groups) {
  constexpr int kLanes = 32;
  if (groups > kLanes) {
    return {.run = std::numeric_limits<int>::max()};
  }
  int lane_shift = 0;
  while (groups << (lane_shift + 1) <= kLanes) {
    ++lane_shift;
  }
  return {experts / groups, lane_shift, ceil_div(experts / groups, 1 << lane_shift)};
}

SortPlan plan_sort(int routes, int cells) {
  constexpr int kPartsPerSpan = 8;
  constexpr int kMostBlocks = kPartsPerSpan * kMostSpans;
  constexpr int kLongestLoneSpan = 8192; // counting this many costs less than a meeting
  routes = std::max(routes, 1);
  const int part = round_up(ceil_div(routes, kMostBlocks), kSortThreads);
  const int span = routes <= kLongestLoneSpan ? kLongestLoneSpan : kPartsPerSpan * part;
  const int padding_blocks = std::min(cells / kSortThreads, kMostBlocks);
  return {part, span, ceil_div(routes, span), std::max(ceil_div(routes, part), padding_blocks)};
}

GemmPlan plan_gemm(int routes, int experts, int channels, int columns, int sms) {
  constexpr int kTallestBand = 16; // about as tall as it is wide, on some 130 SMs
  constexpr int kMostRoutesToGuess = 1024;
  const int routes_per_expert = routes / experts;
  GemmPlan plan;
  // From here on enough experts have two tiles.
  plan.paired = sms >= 2 && routes_per_expert >= kTileRoutes * 3 / 4;
  plan.band = std::clamp(2 * routes_per_expert / kTileRoutes, 1, kTallestBand);
  // In an L2 full of outputs, such weights would be evicted before their second half is read.
  plan.evict_first = output_bytes(routes, channels) <= kUsableL2Bytes;
  // Enough experts must be active, and L2 must have room to spare.
  plan.guesses_weights = routes >= experts / 8 && routes <= kMostRoutesToGuess;
  const int64_t tiles = int64_t{most_tiles(routes, experts)} * columns;
  plan.blocks = static_cast<int>(std::clamp<int64_t>(tiles, 1, sms));
  if (plan.paired) {
    plan.blocks = std::max(plan.blocks / 2, 1) * 2;
  }
  return plan;
}

CombinePlan plan_combine(int tokens, int top_k, int channels) {
  constexpr int64_t kNotWorthDiscarding = 1 << 20;
  const int64_t bytes = output_bytes(tokens * top_k, channels);
  return {.loads_many = top_k > 2 && bytes <= kUsableL2Bytes,
          .discards = bytes > kNotWorthDiscarding && bytes <= 2 * kUsableL2Bytes};
}

int next_chunk(int tokens, int top_k, int experts) {
  constexpr int kRoutesThatReachAll = 3; // per expert: 95% of them are then active
  const int excess = tokens - kMostChunkTokens;
  if (excess <= 0) {
    return tokens;
  }
  // A last chunk that reads all weights again hides that best behind half of the arithmetic.
  const bool halves = excess <= kMostChunkTokens && excess * top_k >= kRoutesThatReachAll * experts;
  return halves ? ceil_div(tokens, 2) : kMostChunkTokens;
}

int *carve_span_counts(ScratchCarver &carver, int experts) {
  return carver.take<int>(static_cast<size_t>(kMostSpans) * experts);
}

TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts) {
  const int tiles = most_tiles(routes, experts);
  return {carver.take<Tile>(tiles), carver.take<int>(tiles), carver.take<int>(1),
          carver.take<int>(1)};
}

LayerScratch carve_layer(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k) {
  const int routes = tokens * top_k;
  LayerScratch scratch{};
  scratch.ids = carver.take_rows(DType::i32, tokens, top_k);
  scratch.weights = carver.take_rows(DType::f32, tokens, top_k);
  if (shape.weights == DType::e4m3) {
    scratch.input = carver.take_rows(DType::e4m3, tokens, shape.hidden);
    scratch.input_scales =
        carver.take_rows(DType::f32, tokens, ceil_div(shape.hidden, kScaleBlock));
    scratch.activation_scales =
        carver.take_rows(DType::f32, ceil_div(shape.width, kScaleBlock), routes);
  }
  scratch.activations = carver.take_rows(shape.weights, routes, shape.width);
  scratch.outputs =
      carver.take_rows(DType::bf16, routes, shape.hidden, kCacheLine / size_of(DType::bf16));
  scratch.sorted_routes = carver.take<int>(routes);
  scratch.positions = carver.take<int>(routes);
  scratch.span_counts = carve_span_counts(carver, shape.experts);
  scratch.queue = carve_tile_queue(carver, routes, shape.experts);
  return scratch;
}

} // namespace moekern::cuda
