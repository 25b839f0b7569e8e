// Decodes int8 and GGUF weights in panels: a vector has a row of weights in each lane.
//
// Beyond what tile.h lists, an instruction set supplies:
//   Words, Integers, Bytes     vectors of uint32_t, int32_t and uint8_t
//   transposed(rows, stride)   16 bytes of each of kLanes rows, as four Words
//   widen_low_halves(words)    of f16 values
//   select_each(table, words)  the table's entry for each byte
//   dot_limit(largest)         the bound on codes that its dot products are to be built for
//   kSignedCodes<limit>        whether those take codes less their zero
#pragma once

#include "kernels/cpu/dtypes.h"
#include "kernels/cpu/gemm/fetch.h"
#include "kernels/cpu/kernels.h"

namespace moekern::cpu {

// A panel's weights in one chunk of columns.
template <class Isa> struct DecodedChunk {
  std::array<typename Isa::Words, kChunkCols / 4> codes;
  std::array<typename Isa::Vector, kChunkGroups> scales, minimums;
};

template <class Isa> typename Isa::Words less_zero(typename Isa::Words codes, uint8_t zero) {
  return std::bit_cast<typename Isa::Words>(std::bit_cast<typename Isa::Bytes>(codes) - zero);
}

// Where some columns of a panel lie.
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

// Starts at this place among a task's rows, where up's follow the gate's and then come those of the
// next task.
template <class Isa>
RowFetcher<Isa> fetcher_at(const GemmCall &call, const Task &task, const IntegerBlocks &blocks,
                           int place) {
  const bool in_up = call.up.present() && place / task.columns == 1;
  const Matrix &matrix = in_up ? call.up : call.matrix;
  const int row = place - (call.up.present() && place >= task.columns ? task.columns : 0);
  return {PanelSource{matrix, task.expert, task.first_column, 0, 0}.row(), matrix.row_stride,
          ptrdiff_t{matrix.cols} / blocks.cols * blocks.bytes, row};
}

// No earlier task has asked for the first rows, unless this one follows it.
template <class Isa>
void fetch_first_rows(const GemmCall &call, const Task &task, const IntegerBlocks &blocks,
                      int rows) {
  RowFetcher<Isa> fetcher = fetcher_at<Isa>(call, task, blocks, 0);
  for (int row = 0; row < rows && !task.repeats_routes; ++row) {
    fetcher.fetch(call.matrix.cols / blocks.cols * blocks.bytes);
  }
}

// The `block` of formats/integer_blocks.h, but for where its codes and scales go.
template <class Isa, Layout kLayout> class BlockReader {
public:
  using Words = typename Isa::Words;
  using Vector = typename Isa::Vector;
  static constexpr IntegerBlocks kBlocks = LayoutTraits<kLayout>::kRow.blocks;
  static constexpr int kLimit = Isa::dot_limit(kBlocks.largest);

  std::array<Words, 4> words(int offset) {
    fetch(kBlocks.bytes < 32 ? kBlocks.bytes : 16);
    return Isa::transposed(data_ + offset, stride_);
  }
  std::array<Words, 4> codes(int offset) { return words(offset); }
  static Words bits_of_columns(Words word, int col) { return word >> col & 15U; }
  static Vector half(Words word) { return Isa::widen_low_halves(word); }
  static Vector times_byte(Vector scale, Words word, int index, uint8_t zero) {
    const Words factor = byte_of(word, index) - zero;
    return scale * __builtin_convertvector(std::bit_cast<typename Isa::Integers>(factor), Vector);
  }
  static Vector power_of_two(Words word) {
    return std::bit_cast<Vector>(word < 2U ? (word + 1U) << 21U : (word - 1U) << 23U);
  }
  template <CodeTable kTable> static Words look_up(Words codes) {
    return Isa::select_each(kTable, codes);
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

protected:
  BlockReader(const PanelSource &source, const RowFetcher<Isa> &fetcher)
      : fetcher_(fetcher), source_(source),
        data_(source.row() + ptrdiff_t{source.first_col} / kBlocks.cols * kBlocks.bytes),
        stride_(source.matrix.row_stride),
        sign_bits_(source.matrix.format.zero_points ? 0 : 0x80808080U) {}

  static Words for_dots(Words codes) {
    return Isa::template kSignedCodes<kLimit> ? less_zero<Isa>(codes, kBlocks.zero) : codes;
  }

  void advance() {
    fetch(kBlocks.bytes);
    unfetched_ = kBlocks.bytes;
    data_ += kBlocks.bytes;
    col_ += kBlocks.cols;
  }

  RowFetcher<Isa> fetcher_;
  unsigned col_ = 0; // of the block, among the source's

private:
  // A little with each load: a burst of hints would stall them.
  void fetch(int row_bytes) {
    row_bytes = std::min(row_bytes, unfetched_);
    unfetched_ -= row_bytes;
    if (row_bytes > 0) {
      fetcher_.fetch(Isa::kLanes * row_bytes);
    }
  }

  const PanelSource &source_;
  const uint8_t *data_;
  ptrdiff_t stride_;
  uint32_t sign_bits_;
  int unfetched_ = kBlocks.bytes; // of each row's block
  Vector given_scale_{};
};

template <class Isa>
using DecodeChunk = void (*)(const PanelSource &, RowFetcher<Isa> &, DecodedChunk<Isa> &);

template <class Isa, Layout kLayout> class ChunkDecoder : public BlockReader<Isa, kLayout> {
public:
  using Reader = BlockReader<Isa, kLayout>;

  [[gnu::noinline, gnu::flatten]] static void
  decode(const PanelSource &source, RowFetcher<Isa> &fetcher, DecodedChunk<Isa> &chunk) {
    ChunkDecoder block(source, fetcher, chunk);
    for (const unsigned cols = source.cols; block.col_ < cols; block.advance()) {
      LayoutTraits<kLayout>::decode(block);
    }
    fetcher = block.fetcher_;
  }

  void set_codes(int col, typename Isa::Words codes) {
    chunk_.codes[size_t{this->col_} / 4 + col / 4] = Reader::for_dots(codes);
  }
  void set_scale(int group, typename Isa::Vector scale) { chunk_.scales[place_of(group)] = scale; }
  void set_minimum(int group, typename Isa::Vector minimum) {
    chunk_.minimums[place_of(group)] = minimum;
  }

private:
  ChunkDecoder(const PanelSource &source, const RowFetcher<Isa> &fetcher, DecodedChunk<Isa> &chunk)
      : Reader(source, fetcher), chunk_(chunk) {}

  size_t place_of(int group) const { return size_t{this->col_} / Reader::kBlocks.group + group; }

  DecodedChunk<Isa> &chunk_;
};

} // namespace moekern::cpu
