// The innermost loop of the expert GEMM: the dot products of 4 weight rows with 1 to 3 input rows.
//
// Vectors run along K, the way both operands lie in memory, so nothing is transposed.
//
// Order of additions. K is cut into segments of 512 channels, and with e4m3 inputs also where the
// scales change. In a segment each vector lane adds its own products in ascending order, and a
// fixed tree adds the lanes. Segments, times their scales with e4m3, are added in ascending order.
// Nothing here depends on the number of rows or on where the weights are read from, which is why a
// token's bits never do.
//
// An instruction set `Isa` supplies:
//   Vector, kLanes         a vector of floats, and its length, which divides kStep
//   load(step, part)       vector `part` of the kStep elements at `step`, widened. Which element
//                          goes to which lane may depend on the format, as both operands share it
//   kE4m3Gain              the power of two by which load() multiplies e4m3 values
//   multiply_add(a, b, c)  a * b + c
//   add_lanes(vectors)     the sums of the lanes of four vectors, as a Quad
#pragma once

#include "kernels/cpu/dtypes.h"
#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

namespace moekern::cpu {

using Quad [[gnu::vector_size(16)]] = float;

constexpr int kStep = 16;    // channels per turn of the loop
constexpr int kTileRows = 3; // 12 sums, 3 inputs and a weight fill 16 registers
// So many tiles take long enough to hide the fetch of a micropanel; later ones save the
// instructions.
constexpr int kFetchingTiles = 8;

// The channels of an instruction set's step. With twice as many, a lane holds a pair of bf16
// values, which load() leaves as they are and multiply_add() takes the dot product of.
template <class Isa> constexpr int kStepOf = kStep;

template <class T> constexpr bool kScaled = std::is_same_v<T, E4m3>;

// Rows of weights, where the caller keeps them.
template <class T> struct StoredMicropanel {
  const T *data;
  ptrdiff_t stride;

  const T *row(int index) const { return data + index * stride; }
  template <class Isa> void advance() { data += kStepOf<Isa>; }
};

// Rows widened to fp32 and interleaved step by step, so that they are read as one stream.
struct Widened {
  float *data;
  ptrdiff_t rows;

  float *row(ptrdiff_t index) const { return data + index * kStep; }
  template <class Isa = void> void advance() { data += rows * kStep; }
};

// Brings later weights into the cache, a little at each step. It gives hints, which never fault.
struct Fetcher {
  const char *data;
  ptrdiff_t stride;
  ptrdiff_t bytes_per_step;

  void advance() {
#pragma GCC unroll 4
    for (int row = 0; row < kMicropanelRows; ++row) {
      __builtin_prefetch(data + row * stride, 0, 2);
    }
    data += bytes_per_step;
  }
};

// What multiply_tile() works on. It leaves this at the next tile of rows.
struct Tile {
  float *inputs;                    // laid out as Widened
  float *sums;                      // added to; rows are kSumStride apart
  int depth;                        // channels, in whole steps
  const float *const *input_scales; // e4m3: the scales of each input row
  const float *weight_scales;       // e4m3: the scales of the micropanel's rows
  int first_channel;                // e4m3: counted from the start of the first block of scales
  int input_scale_stride;           // e4m3: 1, or 0 if a row has one scale
  Fetcher fetcher;
};

template <class Isa, class T>
void widen_step(const T *step, float *destination, float factor = 1.0F) {
  std::array<typename Isa::Vector, kStep / Isa::kLanes> parts;
  for (size_t part = 0; part < parts.size(); ++part) {
    parts[part] = factor == 1.0F ? Isa::load(step, part) : Isa::load(step, part) * factor;
  }
  // Only now, since a store in between would keep the parts from sharing their decoding.
  for (size_t part = 0; part < parts.size(); ++part) {
    std::memcpy(destination + part * Isa::kLanes, &parts[part], sizeof parts[part]);
  }
}

template <class Isa, int InputRows, class Micropanel, class Lanes>
void multiply_step(const Micropanel &micropanel, const Widened &inputs, Lanes &lanes) {
#pragma GCC unroll 4
  for (int part = 0; part < kStep / Isa::kLanes; ++part) {
#pragma GCC unroll 4
    for (int n = 0; n < kMicropanelRows; ++n) {
      const typename Isa::Vector weights = Isa::load(micropanel.row(n), part);
#pragma GCC unroll 4
      for (int m = 0; m < InputRows; ++m) {
        lanes[m][n] = Isa::multiply_add(weights, Isa::load(inputs.row(m), part), lanes[m][n]);
      }
    }
  }
}

template <class Isa, int InputRows, bool Scaled, bool Fetching, class Micropanel>
void multiply_tile(Micropanel micropanel, Tile &tile) {
  Widened inputs{tile.inputs, InputRows};
  int first = 0;
  do {
    const unsigned channel = tile.first_channel + first;
    const int channels =
        Scaled ? std::min<int>(kScaleBlock - channel % kScaleBlock, tile.depth - first)
               : tile.depth;
    const float *end = inputs.data + ptrdiff_t{channels} / (kStepOf<Isa> / kStep) * InputRows;
    std::array<std::array<typename Isa::Vector, kMicropanelRows>, InputRows> lanes{};
    do {
      multiply_step<Isa, InputRows>(micropanel, inputs, lanes);
      micropanel.template advance<Isa>();
      inputs.advance();
      if constexpr (Fetching) {
        tile.fetcher.advance();
      }
    } while (inputs.data != end);

#pragma GCC unroll 4
    for (ptrdiff_t m = 0; m < InputRows; ++m) {
      Quad segment = Isa::add_lanes(lanes[m]);
      if constexpr (Scaled) {
        const ptrdiff_t index = channel / kScaleBlock;
        segment *=
            tile.input_scales[m][index * tile.input_scale_stride] * tile.weight_scales[index];
      }
      Quad sums;
      std::memcpy(&sums, tile.sums + m * kSumStride, sizeof sums);
      sums += segment;
      std::memcpy(tile.sums + m * kSumStride, &sums, sizeof sums);
    }
    first += channels;
  } while (first < tile.depth);

  tile.inputs = inputs.data;
  tile.sums += ptrdiff_t{InputRows} * kSumStride;
  tile.input_scales += InputRows;
}

template <class Isa, bool Scaled, class Micropanel>
void multiply_rows(const Micropanel &micropanel, Tile tile, int rows) {
  for (int index = 0; index < rows / kTileRows; ++index) {
    if (index < kFetchingTiles) {
      multiply_tile<Isa, kTileRows, Scaled, true>(micropanel, tile);
    } else {
      multiply_tile<Isa, kTileRows, Scaled, false>(micropanel, tile);
    }
  }
  if (rows % kTileRows == 2) {
    multiply_tile<Isa, 2, Scaled, true>(micropanel, tile);
  } else if (rows % kTileRows == 1) {
    multiply_tile<Isa, 1, Scaled, true>(micropanel, tile);
  }
}

// Multiplies a micropanel by all the input rows. A few read it where it lies; more share a widened
// copy. Out of line, so that the tiles have the registers to themselves.
template <class Isa, bool Scaled, class T>
[[gnu::noinline, gnu::flatten]] void multiply_micropanel(StoredMicropanel<T> stored,
                                                         const Tile &tile, int rows,
                                                         float *micropanel_memory) {
  constexpr int kFewRows = std::is_same_v<T, float> ? 3 * kTileRows : kTileRows;
  if (rows <= kFewRows) {
    multiply_rows<Isa, Scaled>(stored, tile, rows);
    return;
  }
  Widened widened{micropanel_memory, kMicropanelRows};
  for (int channel = 0; channel < tile.depth; channel += kStepOf<Isa>) {
    for (int n = 0; n < kMicropanelRows; ++n) {
      widen_step<Isa>(stored.row(n), widened.row(n));
    }
    stored.template advance<Isa>();
    widened.advance();
  }
  multiply_rows<Isa, Scaled>(Widened{micropanel_memory, kMicropanelRows}, tile, rows);
}

} // namespace moekern::cpu
