#include "draw.h"

#include <catch2/catch_test_macros.hpp>

#include <vector>

namespace moekern::cuda {
namespace {

constexpr int kTokensThatCount = 16'384;
constexpr uintptr_t kLine = 128;

// What the layer asks for.
size_t scratch_bytes(const LayerShape &shape, int tokens, int top_k) {
  ScratchCarver carver;
  carve_layer(carver, shape, std::min(tokens, kMostChunkTokens), top_k);
  return carver.bytes_needed();
}

struct Piece {
  uintptr_t start;
  size_t bytes;
};

// Each piece, as long as the kernels take it to be.
std::vector<Piece> pieces_of(const LayerScratch &scratch, const LayerShape &shape, int tokens,
                             int top_k) {
  std::vector<Piece> pieces;
  const auto add = [&]<class T>(const T *data, size_t count) {
    pieces.push_back({reinterpret_cast<uintptr_t>(data), count * sizeof(T)});
  };
  const auto add_rows = [&](const Rows &view, DType dtype, int rows, int cols) {
    REQUIRE(view.dtype == dtype);
    REQUIRE(view.rows == rows);
    REQUIRE(view.cols == cols);
    REQUIRE(view.stride >= cols);
    add(view.row<char>(0), rows * view.stride * size_of(dtype));
  };
  const int routes = tokens * top_k;
  add_rows(scratch.ids, DType::i32, tokens, top_k);
  add_rows(scratch.weights, DType::f32, tokens, top_k);
  if (shape.weights == DType::e4m3) {
    add_rows(scratch.input, DType::e4m3, tokens, shape.hidden);
    add_rows(scratch.input_scales, DType::f32, tokens, ceil_div(shape.hidden, kScaleBlock));
    add_rows(scratch.activation_scales, DType::f32, ceil_div(shape.width, kScaleBlock), routes);
  }
  add_rows(scratch.activations, shape.weights, routes, shape.width);
  add_rows(scratch.outputs, DType::bf16, routes, shape.hidden);
  add(scratch.sorted_routes, routes);
  add(scratch.positions, routes);
  add(scratch.span_counts, static_cast<size_t>(plan_sort(routes, 0).spans) * shape.experts);
  add(scratch.queue.tiles, most_tiles(routes, shape.experts));
  add(scratch.queue.finished, most_tiles(routes, shape.experts));
  add(scratch.queue.tile_count, 1);
  add(scratch.queue.next_ticket, 1);
  return pieces;
}

// Calls `check` with seeded shapes, token counts and top-k.
template <class Check> void for_many_layers(Check check) {
  Draw draw;
  for (int round = 0; round < 3000; ++round) {
    const LayerShape shape = draw.shape();
    const int tokens = draw.size(MOEKERN_MAX_TOKENS);
    const int top_k = draw.size(MOEKERN_MAX_TOP_K);
    CAPTURE(shape.weights, shape.experts, shape.hidden, shape.width, tokens, top_k);
    check(shape, tokens, top_k);
  }
}

TEST_CASE("scratch pieces are aligned, disjoint and within what was asked for") {
  // Carving touches no memory, so only the start has to be real.
  alignas(ScratchCarver::kAlignment) static char memory[ScratchCarver::kAlignment];
  Draw draw;
  for_many_layers([&](const LayerShape &shape, int tokens, int top_k) {
    char *start = memory + (draw.below(sizeof(memory)) & ~15); // as aligned as the header asks
    const int chunk = next_chunk(tokens, top_k, shape.experts);
    ScratchCarver carver(start);
    const LayerScratch scratch = carve_layer(carver, shape, chunk, top_k);
    // Combine discards whole lines, which must not hold part of another row.
    REQUIRE(scratch.outputs.stride * size_of(DType::bf16) % kLine == 0);

    std::vector<Piece> pieces = pieces_of(scratch, shape, chunk, top_k);
    std::ranges::sort(pieces, {}, &Piece::start);
    auto end = reinterpret_cast<uintptr_t>(start);
    for (const Piece &piece : pieces) {
      REQUIRE(piece.start % kLine == 0);
      REQUIRE(piece.start >= end);
      end = piece.start + piece.bytes;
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
  STATIC_REQUIRE(kMostChunkTokens <= kTokensThatCount);
  for_many_layers([](const LayerShape &shape, int tokens, int top_k) {
    int chunks = 0;
    for (int left = tokens; left > 0; ++chunks) {
      const int chunk = next_chunk(left, top_k, shape.experts);
      REQUIRE(chunk >= 1);
      REQUIRE(chunk <= std::min(left, kMostChunkTokens));
      left -= chunk;
    }
    REQUIRE(chunks == ceil_div(tokens, kMostChunkTokens));
  });
}

TEST_CASE("a token past a whole chunk does not make all weights be read twice") {
  REQUIRE(next_chunk(kMostChunkTokens + 1, 8, 128) == kMostChunkTokens);
}

void check_budget(const LayerShape &shape, int tokens, int top_k) {
  const size_t counted = std::min(tokens, kTokensThatCount);
  const size_t hidden = shape.hidden;
  const size_t width = shape.width;
  const size_t budget =
      counted * top_k * (2 * hidden + 2 * width) + counted * 2 * hidden + (size_t{64} << 20);
  REQUIRE(scratch_bytes(shape, tokens, top_k) <= budget);
}

TEST_CASE("scratch keeps to its budget, which stops growing at 16,384 tokens") {
  for_many_layers(check_budget);
  // Narrow rows waste the most on padding.
  for (const DType weights : {DType::bf16, DType::e4m3}) {
    check_budget({weights, MOEKERN_MAX_EXPERTS, MOEKERN_WIDTH_MULTIPLE, MOEKERN_WIDTH_MULTIPLE},
                 MOEKERN_MAX_TOKENS, MOEKERN_MAX_TOP_K);
  }
}

} // namespace
} // namespace moekern::cuda
