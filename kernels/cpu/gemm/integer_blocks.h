// One task of the expert GEMM for int8 and GGUF weights, with integer dot products.
//
// A vector has a row of weights in each lane, so nothing is ever added across lanes. Such a panel
// of rows is decoded 256 columns at a time, and each row of integer_inputs.h then multiplies that.
// The rows of a single route may multiply the codes as they are decoded.
//
// Order of additions. A group's products are exact. Times their scale, and followed by their
// minimum's share, groups are added in ascending order over the 128 columns of an input's scale.
// Those sums, times that scale, are added in ascending order.
//
// Beyond what block_decoder.h lists, an instruction set supplies:
//   dot<limit, words>(sums, codes, inputs)
//                              adds the products of up to kDotWords<limit> Words of codes
//   kDotsInRegisters           whether a single route is faster that way
#pragma once

#include "kernels/cpu/gemm/block_decoder.h"
#include "kernels/cpu/gemm/integer_inputs.h"
#include "kernels/cpu/vectors.h"

#include <cstring>
#include <utility>

namespace moekern::cpu {

// The rows of integers that multiply a decoded chunk, and the sums that they add to.
struct ChunkRows {
  const InputChunk *inputs;
  int count;
  int terms; // so many rows share their sums
  int cols;
  int zero; // of the weights
  float *sums;
};

template <class Isa, int kGroup, bool kMinimums, int kLimit> struct IntegerTile {
  using Vector = typename Isa::Vector;
  using Integers = typename Isa::Integers;

  // What a group's dot products start from, so that they are those of the codes less their zero.
  static Integers first_dots(const InputChunk &input, ptrdiff_t group) {
    constexpr bool kOffset = !kMinimums && !Isa::template kSignedCodes<kLimit>;
    return Integers{} + (kOffset ? input.sums[group] : 0);
  }

  static Vector add_group(Vector sums, Integers dots, const Vector &scale, const Vector &minimum,
                          int32_t input_sum) {
    sums = Isa::multiply_add(__builtin_convertvector(dots, Vector), scale, sums);
    if constexpr (kMinimums) {
      sums = Isa::multiply_add(std::bit_cast<float>(input_sum) - Vector{}, minimum, sums);
    }
    return sums;
  }

  static void add_span(Vector span_sums, float scale, float *address) {
    Vector sums;
    std::memcpy(&sums, address, sizeof sums);
    sums = Isa::multiply_add(span_sums, scale - Vector{}, sums);
    std::memcpy(address, &sums, sizeof sums);
  }

  static void add_span(Vector span_sums, const ChunkRows &rows, int row, int span) {
    add_span(span_sums, rows.inputs[row].scales[span],
             rows.sums + ptrdiff_t{rows.terms == 1 ? row : row / 2} * kSumStride);
  }

  // The rows take turns, so that no dot product waits for the one before it.
  template <int kRows>
  static std::array<Integers, kRows> dots_of(const typename Isa::Words *codes,
                                             const InputChunk *inputs, ptrdiff_t group) {
    constexpr int kWords = std::min(Isa::template kDotWords<kLimit>, kGroup / 4);
    const int8_t *values = opaque(&inputs->codes[group * kGroup]);
    std::array<Integers, kRows> dots;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      dots[row] = first_dots(inputs[row], group);
    }
#pragma GCC unroll 8
    for (ptrdiff_t word = 0; word < kGroup / 4; word += kWords) {
#pragma GCC unroll 8
      for (size_t row = 0; row < kRows; ++row) {
        dots[row] = Isa::template dot<kLimit, kWords>(dots[row], codes + word,
                                                      values + row * sizeof(InputChunk) + 4 * word);
      }
    }
    return dots;
  }

  template <int kRows>
  static void multiply_rows(const DecodedChunk<Isa> &chunk, const ChunkRows &rows, int first_row) {
    const InputChunk *inputs = rows.inputs + first_row;
    for (int first = 0; first < rows.cols; first += kScaleBlock) {
      std::array<Vector, kRows> sums{};
      const ptrdiff_t end = std::min(first + kScaleBlock, rows.cols) / kGroup;
      for (ptrdiff_t group = first / kGroup; group < end; ++group) {
        const auto dots = dots_of<kRows>(opaque(&chunk.codes[group * (kGroup / 4)]), inputs, group);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          sums[row] = add_group(sums[row], dots[row], chunk.scales[group], chunk.minimums[group],
                                inputs[row].sums[group]);
        }
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        add_span(sums[row], rows, first_row + row, first / kScaleBlock);
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] static void multiply_from(const DecodedChunk<Isa> &chunk,
                                                            const ChunkRows rows, int row) {
    for (; Isa::kLanes == 16 && row + 8 <= rows.count; row += 8) { // it has 32 registers
      multiply_rows<8>(chunk, rows, row);
    }
    for (; row + 4 <= rows.count; row += 4) {
      multiply_rows<4>(chunk, rows, row);
    }
    if (row + 2 <= rows.count) {
      multiply_rows<2>(chunk, rows, row);
      row += 2;
    }
    if (row < rows.count) {
      multiply_rows<1>(chunk, rows, row);
    }
  }

  static void multiply(DecodedChunk<Isa> &chunk, ChunkRows rows) { multiply_from(chunk, rows, 0); }
};

// Multiplies a whole panel by the kRows rows of one route, with the codes in registers.
template <class Isa, Layout kLayout, int kRows>
class RouteDecoder : public BlockReader<Isa, kLayout> {
public:
  using Reader = BlockReader<Isa, kLayout>;
  using Reader::kBlocks;
  using Vector = typename Isa::Vector;

  [[gnu::noinline, gnu::flatten]] static void
  multiply(const PanelSource &source, const RowFetcher<Isa> &fetcher, ChunkRows rows) {
    RouteDecoder block(source, fetcher);
    std::array<Vector, kRows> sums{};
    for (const unsigned cols = source.cols; block.col_ < cols; block.advance()) {
      const unsigned first = block.col_ % kChunkCols / kBlocks.cols * kBlocks.cols;
      const InputChunk *inputs = rows.inputs + block.col_ / kChunkCols * kRows;
      block.start(inputs, first);
      LayoutTraits<kLayout>::decode(block);
#pragma GCC unroll 16
      for (int group = 0; group < kGroups; ++group) {
        const unsigned col = first + group * kBlocks.group;
        const bool ends_span = (col + kBlocks.group) % kScaleBlock == 0 ||
                               (kGroups == 1 && block.col_ + kBlocks.cols == cols);
#pragma GCC unroll 2
        for (int row = 0; row < kRows; ++row) {
          sums[row] =
              Tile::add_group(sums[row], block.dots_[group][row], block.scales_[group],
                              block.minimums_[group], inputs[row].sums[col / kBlocks.group]);
        }
#pragma GCC unroll 2
        for (int row = 0; ends_span && row < kRows; ++row) {
          Tile::add_span(std::exchange(sums[row], Vector{}), inputs[row].scales[col / kScaleBlock],
                         rows.sums);
        }
      }
    }
  }

  void set_codes(int col, typename Isa::Words codes) {
    codes = Reader::for_dots(codes);
#pragma GCC unroll 2
    for (size_t row = 0; row < kRows; ++row) {
      auto &dots = dots_[col / kBlocks.group][row];
      dots = Isa::template dot<Reader::kLimit, 1>(dots, &codes,
                                                  values_ + row * sizeof(InputChunk) + col);
    }
  }
  void set_scale(int group, Vector scale) { scales_[group] = scale; }
  void set_minimum(int group, Vector minimum) { minimums_[group] = minimum; }

private:
  using Tile = IntegerTile<Isa, kBlocks.group, kBlocks.minimums, Reader::kLimit>;
  static constexpr int kGroups = kBlocks.cols / kBlocks.group;

  using Reader::Reader;

  void start(const InputChunk *inputs, unsigned first) {
    values_ = opaque(&inputs->codes[first]);
#pragma GCC unroll 16
    for (int group = 0; group < kGroups; ++group) {
      for (int row = 0; row < kRows; ++row) {
        dots_[group][row] = Tile::first_dots(inputs[row], first / kBlocks.group + group);
      }
    }
  }

  const int8_t *values_ = nullptr;
  std::array<std::array<typename Isa::Integers, kRows>, kGroups> dots_;
  std::array<Vector, kGroups> scales_, minimums_;
};

// What sets one layout's multiplication apart.
template <class Isa> struct IntegerKernels {
  IntegerBlocks blocks;
  DecodeChunk<Isa> decode;
  void (*multiply)(DecodedChunk<Isa> &, ChunkRows);
  // In place of those two.
  void (*multiply_route)(const PanelSource &, const RowFetcher<Isa> &, ChunkRows) = nullptr;
};

template <class Isa>
[[gnu::noinline, gnu::flatten]] void multiply_panels(const GemmCall &call, const Task &task,
                                                     const TaskMemory &memory,
                                                     const IntegerKernels<Isa> &kernels) {
  static_assert(sizeof(DecodedChunk<Isa>) <= kOwnMicropanelBytes);
  auto &chunk = *reinterpret_cast<DecodedChunk<Isa> *>(memory.own_micropanel);
  auto *inputs = reinterpret_cast<InputChunk *>(memory.kept_inputs);
  constexpr int kRowsAhead = 16;
  fetch_first_rows<Isa>(call, task, kernels.blocks, kRowsAhead);
  if (!task.repeats_routes) {
    round_inputs(call, task, kernels.blocks, inputs);
  }
  clear_sums(call, task, memory.sums);
  const int terms = integer_terms(call.matrix);
  const int count = task.rows * terms;
  const int cols = call.matrix.cols;
  for (int half = 0; half < (call.up.present() ? 2 : 1); ++half) {
    const Matrix &matrix = half == 0 ? call.matrix : call.up;
    for (int column = 0; column < task.columns; column += Isa::kLanes) {
      PanelSource source{matrix, task.expert, task.first_column + column, 0, 0};
      RowFetcher<Isa> fetcher =
          fetcher_at<Isa>(call, task, kernels.blocks, half * task.columns + column + kRowsAhead);
      ChunkRows rows{inputs,
                     count,
                     terms,
                     0,
                     kernels.blocks.zero,
                     memory.sums + ptrdiff_t{half} * kTaskColumns + column};
      if (kernels.multiply_route != nullptr) {
        source.cols = cols;
        kernels.multiply_route(source, fetcher, rows);
        continue;
      }
      for (; source.first_col < cols; source.first_col += kChunkCols, rows.inputs += count) {
        rows.cols = source.cols = std::min(kChunkCols, cols - source.first_col);
        kernels.decode(source, fetcher, chunk);
        kernels.multiply(chunk, rows);
      }
    }
  }
}

template <class Isa, Layout kLayout>
void multiply_integer_blocks(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  constexpr IntegerBlocks kBlocks = LayoutTraits<kLayout>::kRow.blocks;
  using Tile = IntegerTile<Isa, kBlocks.group, kBlocks.minimums, Isa::dot_limit(kBlocks.largest)>;
  IntegerKernels<Isa> kernels{kBlocks, ChunkDecoder<Isa, kLayout>::decode, Tile::multiply};
  if constexpr (Isa::kDotsInRegisters) {
    if (task.rows == 1) {
      kernels.multiply_route = call.matrix.eight_bit_inputs
                                   ? RouteDecoder<Isa, kLayout, 1>::multiply
                                   : RouteDecoder<Isa, kLayout, 2>::multiply;
    }
  }
  multiply_panels<Isa>(call, task, memory, kernels);
}

} // namespace moekern::cpu
