// Takes the dot products of integer_blocks.h on AMX, 16 rows at a time. They are exact, and are
// scaled as there, so the bits are the same whichever way a row goes.
#pragma once

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/gemm/integer_blocks.h"

namespace moekern::cpu {

// Fewer rows are faster with vectors.
constexpr int kFewestTileRows = 8;

template <class Isa, int kGroup, bool kMinimums> struct IntegerTiles {
  using Vectors = IntegerTile<Isa, kGroup, kMinimums, Isa::dot_limit(255)>;
  using Dots = std::array<typename Isa::Integers, amx::kTileRows>;
  static constexpr int kSpanGroups = kScaleBlock / kGroup;

  // Two sets of sums, inputs and weights take turns.
  static constexpr std::array<amx::Shape, 8> kShapes{
      {{}, {}, {.bytes = kGroup}, {.bytes = kGroup}, {kGroup / 4}, {kGroup / 4}, {}, {}}};

  template <int kSet>
  static void start_group(const DecodedChunk<Isa> &chunk, const InputChunk *inputs,
                          ptrdiff_t group) {
    amx::clear<kSet>();
    amx::load<2 + kSet>(&inputs->codes[group * kGroup], sizeof(InputChunk));
    amx::load<4 + kSet>(&chunk.codes[group * (kGroup / 4)]);
    amx::multiply_int8<kSet, 2 + kSet, 4 + kSet>();
  }

  static void multiply_rows(const DecodedChunk<Isa> &chunk, const ChunkRows &rows, int first_row,
                            int count) {
    const InputChunk *inputs = rows.inputs + first_row;
    const int groups = rows.cols / kGroup;
    std::array<Dots, 2> dots;
    std::array<typename Isa::Vector, amx::kTileRows> sums{};
    // While a group is scaled, the next is stored and the one after that multiplied.
    start_group<0>(chunk, inputs, 0);
    if (groups > 1) {
      start_group<1>(chunk, inputs, 1);
    }
    amx::store<0>(dots.data());
    for (int group = 0; group < groups; ++group) {
      if (group + 2 < groups) {
        group % 2 == 0 ? start_group<0>(chunk, inputs, group + 2)
                       : start_group<1>(chunk, inputs, group + 2);
      }
      if (group + 1 < groups) {
        group % 2 == 0 ? amx::store<1>(&dots[1]) : amx::store<0>(dots.data());
      }
#pragma GCC unroll 16
      for (int row = 0; row < amx::kTileRows; ++row) {
        sums[row] = Vectors::add_group(sums[row], dots[group % 2][row], chunk.scales[group],
                                       chunk.minimums[group], inputs[row].sums[group]);
      }
      if ((group + 1) % kSpanGroups == 0 || group + 1 == groups) {
#pragma GCC unroll 16
        for (int row = 0; row < amx::kTileRows; ++row) {
          if (row < count) {
            Vectors::add_span(sums[row], rows, first_row + row, group / kSpanGroups);
          }
          sums[row] = typename Isa::Vector{};
        }
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] static void multiply(DecodedChunk<Isa> &chunk,
                                                       const ChunkRows rows) {
    const int left = rows.count % amx::kTileRows;
    const int tiled = left < kFewestTileRows ? rows.count - left : rows.count;
    Vectors::multiply_from(chunk, rows, tiled);
    for (int word = 0; rows.zero != 0 && word < rows.cols / 4; ++word) {
      chunk.codes[word] = less_zero<Isa>(chunk.codes[word], rows.zero);
    }
    for (int row = 0; row < tiled; row += amx::kTileRows) {
      multiply_rows(chunk, rows, row, tiled - row);
    }
  }
};

template <class Isa, Layout kLayout>
[[gnu::flatten]] void multiply_integer_tiles(const GemmCall &call, const Task &task,
                                             const TaskMemory &memory) {
  if (task.rows * integer_terms(call.matrix) < kFewestTileRows) {
    return multiply_integer_blocks<Isa, kLayout>(call, task, memory);
  }
  constexpr IntegerBlocks kBlocks = LayoutTraits<kLayout>::kRow.blocks;
  using Tiles = IntegerTiles<Isa, kBlocks.group, kBlocks.minimums>;
  const amx::Tiles tiles(Tiles::kShapes);
  multiply_panels<Isa>(call, task, memory,
                       {kBlocks, ChunkDecoder<Isa, kLayout>::decode, Tiles::multiply});
}

} // namespace moekern::cpu
