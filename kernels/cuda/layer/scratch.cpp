#include "kernels/cuda/layer/scratch.h"

#include "kernels/cuda/sort/plan.h"

#include <algorithm>
#include <span>

namespace moekern::cuda {
namespace {

constexpr int kCacheLine = 128;

// For banks that are never given the same route.
void carve_activations(ScratchCarver &carver, std::span<const BankShape> banks, int routes,
                       DType half, bool quantized, std::span<BankScratch> scratch) {
  const auto dtype_for = [&](const BankShape &bank) {
    return quantized ? dtype_of(bank.input(kDown), half) : bank.unquantized(half);
  };
  int row_bytes = 0;
  int blocks = 0;
  for (const BankShape &bank : banks) {
    row_bytes = std::max(row_bytes, bank.width * size_of(dtype_for(bank)));
    blocks = std::max(blocks, quantized ? bank.scale_blocks() : 0);
  }
  const Rows scales = carver.take_rows(DType::f32, blocks, routes);
  void *data = carver.take<std::byte>(static_cast<size_t>(routes) * row_bytes);
  for (size_t index = 0; index < banks.size() && banks[index].present(); ++index) {
    const BankShape &bank = banks[index];
    const DType dtype = dtype_for(bank);
    scratch[index].activations = {data, dtype, routes, bank.width, row_bytes / size_of(dtype)};
    if (dtype == DType::e4m3) {
      scratch[index].activation_scales = scales.slice(0, bank.scale_blocks());
    }
  }
}

// What the two passes write: each bank's activations, and down's outputs.
void carve_passes(ScratchCarver &carver, const LayerShape &shape, int routes, int shared_routes,
                  DType half, bool quantized, LayerScratch &scratch) {
  const std::span banks(shape.banks);
  carve_activations(carver, banks.first(kSharedBank), routes, half, quantized, scratch.banks);
  carve_activations(carver, banks.last(1), shared_routes, half, quantized,
                    std::span(scratch.banks).last(1));
  scratch.outputs =
      carver.take_rows(half, routes + shared_routes, shape.hidden, kCacheLine / size_of(half));
}

LayerScratch carve_inputs(ScratchCarver &carver, const LayerShape &shape, int tokens, DType half) {
  LayerScratch scratch{};
  for (int index = 0; index < kMostBanks; ++index) {
    const BankShape &bank = shape.banks[index];
    BankScratch &own = scratch.banks[index];
    if (bank.quantizes() && bank.input_of == index) {
      own.input = carver.take_rows(dtype_of(bank.input(kGateUp), half), tokens, shape.hidden);
      own.input_scales =
          carver.take_rows(DType::f32, tokens, scales_per_row(bank.quantization, shape.hidden));
    } else if (bank.quantizes()) {
      own = scratch.banks[bank.input_of];
    }
  }
  return scratch;
}

} // namespace

TileQueue carve_tile_queue(ScratchCarver &carver, int routes, int experts, int shared_routes) {
  const int shared_tiles = tiles_for(shared_routes);
  const int tiles = shared_tiles + most_tiles(routes, experts);
  const auto after_shared = [&](auto *list) {
    return list != nullptr ? list + shared_tiles : list;
  };
  return {.tiles = after_shared(carver.take<Tile>(tiles)),
          .finished = after_shared(carver.take<int>(tiles)),
          .bounds = carver.take<int>(kMostBanks + 1),
          .next_work = carver.take<int>(TileQueue::kMostLaunches),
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
  LayerScratch scratch = carve_inputs(carver, shape, tokens, half);
  carve_passes(carver, shape, routes, shared_routes, half, true, scratch);
  scratch.sorted_routes = carver.take<int>(routes);
  scratch.positions = carver.take<int>(routes);
  scratch.span_counts = carve_span_counts(carver, shape.experts);
  scratch.queue = carve_tile_queue(carver, routes, shape.experts, shared_routes);
  for (int index = 0, end = 0; index < kSharedBank && shape.banks[index].present(); ++index) {
    end += shape.banks[index].experts;
    scratch.queue.bank_ends[index] = end;
  }
  return scratch;
}

LayerScratch carve_decode(ScratchCarver &carver, const LayerShape &shape, int tokens, int routes,
                          DType half) {
  const int shared_routes = shape.banks[kSharedBank].present() ? tokens : 0;
  LayerScratch scratch = carve_inputs(carver, shape, tokens, half);
  scratch.positions = carver.take<int>(routes);
  carve_passes(carver, shape, routes, shared_routes, half, false, scratch);
  return scratch;
}

} // namespace moekern::cuda
