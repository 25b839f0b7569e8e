#include "kernels/cuda/layer/plan.h"

#include <algorithm>
#include <span>

namespace moekern::cuda {
namespace {

constexpr int kCacheLine = 128;
constexpr int64_t kUsableL2Bytes = 32 << 20;

int64_t output_bytes(int routes, int channels) {
  return int64_t{routes} * channels * size_of(DType::bf16);
}

// For banks that are never given the same route.
void carve_activations(ScratchCarver &carver, std::span<const BankShape> banks, int routes,
                       DType half, std::span<BankScratch> scratch) {
  int row_bytes = 0;
  int blocks = 0;
  for (const BankShape &bank : banks) {
    row_bytes = std::max(row_bytes, bank.width * operand_bytes(bank.mainloop));
    blocks = std::max(blocks, bank.scale_blocks());
  }
  const Rows scales = carver.take_rows(DType::f32, blocks, routes);
  void *data = carver.take<std::byte>(static_cast<size_t>(routes) * row_bytes);
  for (size_t index = 0; index < banks.size() && banks[index].present(); ++index) {
    const BankShape &bank = banks[index];
    const DType dtype = bank.quantizes() ? DType::e4m3 : half;
    scratch[index].activations = {data, dtype, routes, bank.width,
                                  row_bytes / operand_bytes(bank.mainloop)};
    if (bank.quantizes()) {
      scratch[index].activation_scales = scales.slice(0, bank.scale_blocks());
    }
  }
}

} // namespace

SortPlan plan_sort(int routes, int cells) {
  constexpr int kPartsPerSpan = 8;
  constexpr int kMostBlocks = kPartsPerSpan * kMostSpans;
  constexpr int kLongestLoneSpan = 8192; // counting this many costs less than a grid barrier
  routes = std::max(routes, 1);
  const int part = round_up(ceil_div(routes, kMostBlocks), kSortThreads);
  const int span = routes <= kLongestLoneSpan ? kLongestLoneSpan : kPartsPerSpan * part;
  const int padding_blocks = std::min(cells / kSortThreads, kMostBlocks);
  return {part, span, ceil_div(routes, span), std::max(ceil_div(routes, part), padding_blocks)};
}

// Enough experts must be active, and L2 must have room to spare.
bool guesses_weights(int routes, int experts) {
  constexpr int kMostRoutesToGuess = 1024;
  return routes >= experts / 8 && routes <= kMostRoutesToGuess;
}

int plan_raster_group(int routes, int experts) {
  constexpr int kTallestGroup = 16; // about as tall as it is wide, on some 130 SMs
  return std::clamp(2 * (routes / experts) / kTileRoutes, 1, kTallestGroup);
}

GemmPlan plan_gemm(Mainloop mainloop, int routes, int experts, int channels, int columns, int sms,
                   int most_routes) {
  const int routes_per_expert = routes / experts;
  GemmPlan plan;
  // From here on enough experts have two tiles. Dequantised weights are too few bytes to share.
  plan.paired =
      mainloop != Mainloop::dequantize && sms >= 2 && routes_per_expert >= kTileRoutes * 3 / 4;
  // In an L2 full of outputs, such weights would be evicted before their second half is read.
  plan.evict_first = output_bytes(routes, channels) <= kUsableL2Bytes;
  const int64_t tiles = int64_t{most_tiles(std::max(routes, most_routes), experts)} * columns;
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

TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts, int shared_routes) {
  const int shared_tiles = tiles_for(shared_routes);
  const int tiles = shared_tiles + most_tiles(routes, experts);
  const auto after_shared = [&](auto *list) {
    return list != nullptr ? list + shared_tiles : list;
  };
  return {.tiles = after_shared(carver.take<Tile>(tiles)),
          .finished = after_shared(carver.take<int>(tiles)),
          .bounds = carver.take<int>(kMostBanks + 1),
          .next_work = carver.take<int>(TileQueue::kLaunches),
          .bank_ends = {experts},
          .shared_routes = shared_routes};
}

RoutingScratch carve_routing(ScratchCarver &carver, const LayerShape &shape, int tokens,
                             int top_k) {
  return {shape.router_outputs > 0 ? carver.take_rows(DType::f32, tokens, shape.router_outputs)
                                   : Rows{},
          carver.take_rows(DType::i32, tokens, top_k), carver.take_rows(DType::f32, tokens, top_k),
          carver.take<float>(shape.banks[kSharedBank].present() ? tokens : 0)};
}

LayerScratch carve_layer(ScratchCarver &carver, const LayerShape &shape, int tokens, int top_k,
                         DType half) {
  const int routes = tokens * top_k;
  const int shared_routes = shape.banks[kSharedBank].present() ? tokens : 0;
  LayerScratch scratch{};
  for (int index = 0; index < kMostBanks; ++index) {
    const BankShape &bank = shape.banks[index];
    BankScratch &own = scratch.banks[index];
    if (bank.quantizes() && bank.input_of == index) {
      own.input = carver.take_rows(DType::e4m3, tokens, shape.hidden);
      own.input_scales =
          carver.take_rows(DType::f32, tokens, scales_per_row(bank.quantization, shape.hidden));
    } else if (bank.quantizes()) {
      own = scratch.banks[bank.input_of];
    }
  }
  const std::span banks(shape.banks);
  carve_activations(carver, banks.first(kSharedBank), routes, half, scratch.banks);
  carve_activations(carver, banks.last(1), shared_routes, half, std::span(scratch.banks).last(1));
  scratch.outputs =
      carver.take_rows(half, routes + shared_routes, shape.hidden, kCacheLine / size_of(half));
  scratch.sorted_routes = carver.take<int>(routes);
  scratch.positions = carver.take<int>(routes);
  scratch.span_counts = carve_span_counts(carver, shape.experts);
  scratch.queue = carve_tile_queue(carver, routes, shape.experts, shared_routes);
  for (int index = 0, end = 0; index < kSharedBank && banks[index].present(); ++index) {
    end += banks[index].experts;
    scratch.queue.bank_ends[index] = end;
  }
  return scratch;
}

} // namespace moekern::cuda
