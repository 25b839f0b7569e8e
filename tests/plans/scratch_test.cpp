#include "draw.h"
#include "kernels/cuda/layer/scratch.h"
#include "kernels/cuda/sort/plan.h"

#include <catch2/catch_test_macros.hpp>

#include <map>

namespace moekern::cuda {
namespace {

constexpr int kTokensThatCount = 16'384;
constexpr uintptr_t kLine = 128;

auto bytes_of_chunk(const LayerShape &shape, int top_k) {
  return [&shape, top_k](int tokens) {
    ScratchCarver carver;
    carve_routing(carver, shape, tokens, top_k);
    carve_layer(carver, shape, tokens, top_k);
    return carver.bytes_needed();
  };
}

// What the layer asks for.
size_t scratch_bytes(const LayerShape &shape, int tokens, int top_k) {
  return scratch_for_chunks(tokens, shape, top_k, bytes_of_chunk(shape, top_k));
}

int most_in_chunk(const LayerShape &shape, int tokens, int top_k) {
  return largest_chunk(tokens, shape, top_k, bytes_of_chunk(shape, top_k));
}

int first_chunk(const LayerShape &shape, int tokens, int top_k) {
  return next_chunk(tokens, most_in_chunk(shape, tokens, top_k), top_k, shape.experts);
}

// The length in bytes of the piece at each address. Banks may share one.
class Pieces {
public:
  template <class T> void add(const T *data, size_t count, bool may_repeat = false) {
    if (count > 0) {
      size_t &bytes = lengths[reinterpret_cast<uintptr_t>(data)];
      REQUIRE((bytes == 0 || may_repeat));
      bytes = std::max(bytes, count * sizeof(T));
    }
  }
  void add_rows(const Rows &view, DType dtype, int rows, int cols, bool may_repeat = false) {
    REQUIRE(view.dtype == dtype);
    REQUIRE(view.rows == rows);
    REQUIRE(view.cols == cols);
    REQUIRE(view.stride >= cols);
    add(view.row<char>(0), rows * view.stride * size_of(dtype), may_repeat);
  }

  std::map<uintptr_t, size_t> lengths;
};

void add_bank(Pieces &pieces, const LayerScratch &scratch, const LayerShape &shape, int index,
              int tokens, int routes) {
  const BankShape &bank = shape.banks.at(index);
  const BankScratch &own = scratch.banks.at(index);
  const bool routed = index != kSharedBank;
  if (bank.quantizes()) {
    const bool borrows = bank.input_of != index;
    REQUIRE(own.input.data == scratch.banks.at(bank.input_of).input.data);
    pieces.add_rows(own.input, DType::e4m3, tokens, shape.hidden, borrows);
    pieces.add_rows(own.input_scales, DType::f32, tokens, ceil_div(shape.hidden, kScaleBlock),
                    borrows);
  }
  const bool scaled =
      bank.mainloops[kDown] == Mainloop::e4m3 || bank.mainloops[kDown] == Mainloop::expand;
  if (scaled) {
    pieces.add_rows(own.activation_scales, DType::f32,
                    ceil_div(bank.first_channel + bank.width, kScaleBlock), routes, routed);
  }
  const DType dtype = scaled ? DType::e4m3 : DType::bf16;
  pieces.add_rows(own.activations, dtype, routes, bank.width, routed);
  if (routed) { // a route's row is in one place, whatever its bank
    const Rows &first = scratch.banks[0].activations;
    REQUIRE(own.activations.stride * size_of(dtype) == first.stride * size_of(first.dtype));
  }
}

// Each piece, as long as the kernels take it to be.
Pieces pieces_of(const RoutingScratch &routing, const LayerScratch &scratch,
                 const LayerShape &shape, int tokens, int top_k) {
  Pieces pieces;
  const int routes = tokens * top_k;
  const int shared_routes = shape.banks[kSharedBank].present() ? tokens : 0;
  if (shape.router_outputs > 0) {
    pieces.add_rows(routing.logits, DType::f32, tokens, shape.router_outputs);
  }
  pieces.add_rows(routing.ids, DType::i32, tokens, top_k);
  pieces.add_rows(routing.weights, DType::f32, tokens, top_k);
  pieces.add(routing.shared_weights, shared_routes);
  for (int index = 0; index < kMostBanks; ++index) {
    if (shape.banks.at(index).present()) {
      add_bank(pieces, scratch, shape, index, tokens, index == kSharedBank ? tokens : routes);
    }
  }
  pieces.add_rows(scratch.outputs, DType::bf16, routes + shared_routes, shape.hidden);
  pieces.add(scratch.sorted_routes, routes);
  pieces.add(scratch.positions, routes);
  pieces.add(scratch.span_counts, static_cast<size_t>(plan_sort(routes, 0).spans) * shape.experts);
  const int shared_tiles = tiles_for(shared_routes);
  pieces.add(scratch.queue.tiles - shared_tiles, shared_tiles + most_tiles(routes, shape.experts));
  pieces.add(scratch.queue.finished - shared_tiles,
             shared_tiles + most_tiles(routes, shape.experts));
  pieces.add(scratch.queue.bounds, kMostBanks + 1);
  pieces.add(scratch.queue.next_work, TileQueue::kMostLaunches);
  return pieces;
}

// Calls `check` with seeded shapes, token counts and top-k.
template <class Check> void for_many_layers(Check check, bool recipes = true) {
  Draw draw;
  for (int round = 0; round < 3000; ++round) {
    const LayerShape shape = recipes ? draw.shape_with_recipes() : draw.shape();
    const int tokens = draw.size(MOEKERN_MAX_TOKENS);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    CAPTURE(round, shape.experts, shape.hidden, tokens, top_k);
    check(shape, tokens, top_k);
  }
}

TEST_CASE("scratch pieces are aligned, disjoint and within what was asked for") {
  // Carving touches no memory, so only the start has to be real.
  alignas(ScratchCarver::kAlignment) static char memory[ScratchCarver::kAlignment];
  Draw draw;
  for_many_layers([&](const LayerShape &shape, int tokens, int top_k) {
    char *start = memory + (draw.below(sizeof(memory)) & ~15); // as aligned as the header asks
    const int chunk = first_chunk(shape, tokens, top_k);
    ScratchCarver carver(start);
    const RoutingScratch routing = carve_routing(carver, shape, chunk, top_k);
    const LayerScratch scratch = carve_layer(carver, shape, chunk, top_k);
    // Combine discards whole lines, which must not hold part of another row.
    REQUIRE(scratch.outputs.stride * size_of(DType::bf16) % kLine == 0);

    const Pieces pieces = pieces_of(routing, scratch, shape, chunk, top_k);
    auto end = reinterpret_cast<uintptr_t>(start);
    for (const auto &[first, bytes] : pieces.lengths) {
      REQUIRE(first % kLine == 0);
      REQUIRE(first >= end);
      end = first + bytes;
    }
    REQUIRE(end - reinterpret_cast<uintptr_t>(start) <= scratch_bytes(shape, tokens, top_k));
  });
}

TEST_CASE("scratch for a batch suffices for any smaller one") {
  Draw draw;
  for_many_layers([&](const LayerShape &shape, int tokens, int top_k) {
    const size_t bytes = scratch_bytes(shape, tokens, top_k);
    REQUIRE(scratch_bytes(shape, std::max(tokens - 1, 1), top_k) <= bytes);
    REQUIRE(scratch_bytes(shape, tokens, std::max(top_k - 1, 1)) <= bytes);
    REQUIRE(scratch_bytes(shape, draw.size(tokens), draw.size(top_k)) <= bytes);
  });
}

TEST_CASE("a large batch runs in the fewest chunks that scratch holds") {
  for_many_layers([](const LayerShape &shape, int tokens, int top_k) {
    const int most = most_in_chunk(shape, MOEKERN_MAX_TOKENS, top_k);
    REQUIRE((most >= kTokensThatCount && most <= kMostChunkTokens));
    int chunks = 0;
    for (int left = tokens; left > 0; ++chunks) {
      const int chunk = first_chunk(shape, left, top_k);
      REQUIRE(chunk >= 1);
      REQUIRE(chunk <= std::min(left, most));
      left -= chunk;
    }
    REQUIRE(chunks == ceil_div(tokens, most));
  });
}

TEST_CASE("a batch just past 16,384 tokens is one chunk") {
  struct Model {
    Mainloop mainloop;
    int hidden, width, experts, top_k;
  };
  for (const auto [mainloop, hidden, width, experts, top_k] :
       {Model{Mainloop::e4m3, 7168, 256, 256, 8}, Model{Mainloop::e4m3, 2048, 512, 256, 8},
        Model{Mainloop::plain, 2048, 768, 128, 8}, Model{Mainloop::plain, 4096, 14336, 8, 2}}) {
    CAPTURE(hidden, width);
    const LayerShape shape{hidden, experts, 0, {BankShape{{mainloop, mainloop}, experts, width}}};
    for (const int tokens : {16'385, 16'479, 18'000}) {
      CHECK(first_chunk(shape, tokens, top_k) == tokens);
    }
  }
}

TEST_CASE("a token past a whole chunk does not make all weights be read twice") {
  REQUIRE(next_chunk(kMostChunkTokens + 1, kMostChunkTokens, 8, 128) == kMostChunkTokens);
}

void check_budget(const LayerShape &shape, int tokens, int top_k) {
  const size_t counted = std::min(tokens, kTokensThatCount);
  const size_t hidden = shape.hidden;
  const size_t width = shape.banks[0].width;
  const size_t budget =
      counted * top_k * (2 * hidden + 2 * width) + counted * 2 * hidden + (size_t{64} << 20);
  REQUIRE(scratch_bytes(shape, tokens, top_k) <= budget);
}

TEST_CASE("scratch keeps to its budget, which stops growing at 16,384 tokens") {
  for_many_layers(check_budget, false);
  // Narrow rows waste the most on padding.
  for (const Mainloop mainloop : {Mainloop::plain, Mainloop::e4m3}) {
    const BankShape bank{{mainloop, mainloop}, MOEKERN_MAX_EXPERTS, MOEKERN_WIDTH_MULTIPLE};
    check_budget({MOEKERN_WIDTH_MULTIPLE, MOEKERN_MAX_EXPERTS, 0, {bank}}, MOEKERN_MAX_TOKENS,
                 MOEKERN_MAX_TOP_K);
  }
}

} // namespace
} // namespace moekern::cuda
