// One task of the expert GEMM for int8 and GGUF weights, with integer dot products.
//
// A vector has a row of weights in each lane, so nothing is ever added across lanes. Such a panel
// of rows is decoded 256 columns at a time, and each row of integer_inputs.h then multiplies that.
//
// Order of additions. A group's products are exact. Times their scale, and followed by their
// minimum's share, groups are added in ascending order over the 128 columns of an input's scale.
// Those sums, times that scale, are added in ascending order.
//
// Beyond what tile.h lists, an instruction set supplies:
//   Words, Integers, Bytes     vectors of uint32_t, int32_t and uint8_t
//   transposed(rows, stride)   16 bytes of each of kLanes rows, as four Words
//   widen_low_halves(words)    of f16 values
//   select_each(table, words)  the table's entry for each byte
//   dot_limit(largest)         the bound on codes that dot() is to be built for
//   kSignedCodes<limit>        whether dot() takes codes less their zero
//   dot<limit, words>(sums, codes, inputs)
//                              adds the products of up to kDotWords<limit> Words of codes
#pragma once

#include "kernels/cpu/gemm/fetch.h"
#include "kernels/cpu/gemm/integer_inputs.h"
#include "kernels/cpu/vectors.h"

#include <cstring>

namespace moekern::cpu {

// A panel's weights in one chunk of columns.
template <class Isa> struct DecodedChunk {
  std::array<typename Isa::Words, kChunkCols / 4> codes;
  std::array<typename Isa::Vector, kChunkGroups> scales, minimums;
};

template <class Isa> typename Isa::Words less_zero(typename Isa::Words codes, uint8_t zero) {
  return std::bit_cast<typename Isa::Words>(std::bit_cast<typename Isa::Bytes>(codes) - zero);
}

// Where a panel's chunk lies.
struct PanelSource {
  const Matrix &matrix;
  int expert;
  int first_row;
  int first_col;
  int cols;

  const uint8_t *row() const {
    return static_cast<const uint8_t *>(matrix.data) + expert * matrix.expert_stride +
           first_row * matrix.row_stride;
  }
};

template <class Isa>
RowFetcher<Isa> fetcher_for(const PanelSource &source, const IntegerBlocks &blocks,
                            int rows_ahead) {
  const Matrix &matrix = source.matrix;
  return {source.row(), matrix.row_stride, ptrdiff_t{matrix.cols} / blocks.cols * blocks.bytes,
          rows_ahead};
}

template <class Isa>
using DecodeChunk = void (*)(const PanelSource &, RowFetcher<Isa> &, DecodedChunk<Isa> &);

// The `block` of formats/integer_blocks.h.
template <class Isa, Layout kLayout> class BlockDecoder {
public:
  using Words = typename Isa::Words;
  using Vector = typename Isa::Vector;
  static constexpr IntegerBlocks kBlocks = LayoutTraits<kLayout>::kRow.blocks;

  [[gnu::noinline, gnu::flatten]] static void
  decode(const PanelSource &source, RowFetcher<Isa> &fetcher, DecodedChunk<Isa> &chunk) {
    BlockDecoder block(source, fetcher, chunk);
    for (const int cols = source.cols; block.col_ < cols; block.col_ += kBlocks.cols) {
      block.fetcher_.fetch(Isa::kLanes * kBlocks.bytes);
      LayoutTraits<kLayout>::decode(block);
      block.data_ += kBlocks.bytes;
    }
    fetcher = block.fetcher_;
  }

  std::array<Words, 4> words(int offset) const { return Isa::transposed(data_ + offset, stride_); }
  static Vector half(Words word) { return Isa::widen_low_halves(word); }
  static Vector number(Words word) {
    return __builtin_convertvector(std::bit_cast<typename Isa::Integers>(word), Vector);
  }
  static Vector power_of_two(Words word) {
    return std::bit_cast<Vector>(word < 2U ? (word + 1U) << 21U : (word - 1U) << 23U);
  }
  static Words look_up(const CodeTable &table, Words codes) {
    return Isa::select_each(table, codes);
  }
  uint32_t sign_bits() const { return sign_bits_; }

  Vector given_scale() {
    const Matrix &matrix = source_.matrix;
    if (const int col = source_.first_col + col_; col_ == 0 || col % matrix.group == 0) {
      for (int lane = 0; lane < Isa::kLanes; ++lane) {
        const int64_t row = matrix.scales.index(source_.expert, source_.first_row + lane);
        given_scale_[lane] = value_at(matrix.scales, row + col / matrix.group);
      }
    }
    return given_scale_;
  }

  void set_codes(int col, Words codes) {
    if constexpr (Isa::template kSignedCodes<Isa::dot_limit(kBlocks.largest)>) {
      codes = less_zero<Isa>(codes, kBlocks.zero);
    }
    chunk_.codes[col_ / 4 + col / 4] = codes;
  }
  void set_scale(int group, Vector scale) { chunk_.scales[col_ / kBlocks.group + group] = scale; }
  void set_minimum(int group, Vector minimum) {
    chunk_.minimums[col_ / kBlocks.group + group] = minimum;
  }

private:
  BlockDecoder(const PanelSource &source, const RowFetcher<Isa> &fetcher, DecodedChunk<Isa> &chunk)
      : source_(source), fetcher_(fetcher), chunk_(chunk),
        data_(source.row() + ptrdiff_t{source.first_col} / kBlocks.cols * kBlocks.bytes),
        stride_(source.matrix.row_stride),
        sign_bits_(source.matrix.format.zero_points ? 0 : 0x80808080U) {}

  Vector given_scale_{};
  const PanelSource &source_;
  RowFetcher<Isa> fetcher_;
  DecodedChunk<Isa> &chunk_;
  const uint8_t *data_;
  ptrdiff_t stride_;
  uint32_t sign_bits_;
  int col_ = 0; // of the block, in the chunk
};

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

  // `dots` are of the codes less their zero.
  static Vector add_group(Vector sums, Integers dots, const DecodedChunk<Isa> &chunk,
                          ptrdiff_t group, const InputChunk &input) {
    sums = Isa::multiply_add(__builtin_convertvector(dots, Vector), chunk.scales[group], sums);
    if constexpr (kMinimums) {
      const Vector total = std::bit_cast<float>(input.sums[group]) - Vector{};
      sums = Isa::multiply_add(total, chunk.minimums[group], sums);
    }
    return sums;
  }

  static void add_span(Vector span_sums, const ChunkRows &rows, int row, int span) {
    float *address = rows.sums + ptrdiff_t{rows.terms == 1 ? row : row / 2} * kSumStride;
    Vector sums;
    std::memcpy(&sums, address, sizeof sums);
    sums = Isa::multiply_add(span_sums, rows.inputs[row].scales[span] - Vector{}, sums);
    std::memcpy(address, &sums, sizeof sums);
  }

  // The rows take turns, so that no dot product waits for the one before it.
  template <int kRows>
  static std::array<Integers, kRows> dots_of(const typename Isa::Words *codes,
                                             const InputChunk *inputs, ptrdiff_t group) {
    constexpr bool kOffset = !kMinimums && !Isa::template kSignedCodes<kLimit>;
    constexpr int kWords = std::min(Isa::template kDotWords<kLimit>, kGroup / 4);
    const int8_t *values = opaque(&inputs->codes[group * kGroup]);
    std::array<Integers, kRows> dots;
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      dots[row] = Integers{} + (kOffset ? inputs[row].sums[group] : 0);
    }
#pragma GCC unroll 8
    for (ptrdiff_t word = 0; word < kGroup / 4; word += kWords) {
#pragma GCC unroll 4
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
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums[row] = add_group(sums[row], dots[row], chunk, group, inputs[row]);
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        add_span(sums[row], rows, first_row + row, first / kScaleBlock);
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] static void multiply_from(const DecodedChunk<Isa> &chunk,
                                                            const ChunkRows rows, int row) {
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

// What sets one layout's multiplication apart.
template <class Isa> struct IntegerKernels {
  IntegerBlocks blocks;
  DecodeChunk<Isa> decode;
  void (*multiply)(DecodedChunk<Isa> &, ChunkRows);
};

template <class Isa>
[[gnu::noinline, gnu::flatten]] void multiply_panels(const GemmCall &call, const Task &task,
                                                     const TaskMemory &memory,
                                                     const IntegerKernels<Isa> &kernels) {
  static_assert(sizeof(DecodedChunk<Isa>) <= kOwnMicropanelBytes);
  auto &chunk = *reinterpret_cast<DecodedChunk<Isa> *>(memory.own_micropanel);
  auto *inputs = reinterpret_cast<InputChunk *>(memory.kept_inputs);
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
      RowFetcher<Isa> fetcher = fetcher_for<Isa>(source, kernels.blocks, Isa::kLanes);
      ChunkRows rows{inputs,
                     count,
                     terms,
                     0,
                     kernels.blocks.zero,
                     memory.sums + ptrdiff_t{half} * kTaskColumns + column};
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
  multiply_panels<Isa>(call, task, memory,
                       {kBlocks, BlockDecoder<Isa, kLayout>::decode, Tile::multiply});
}

} // namespace moekern::cpu
