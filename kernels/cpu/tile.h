// The innermost loop of the expert GEMM: the dot products of 4 weight rows with 1 to 3 input rows.
//
// Vectors run along K, the way both operands lie in memory, so nothing is transposed.
//
// Order of additions. K is cut into segments of 512 channels (128 with e4m3). In a segment each
// vector lane adds its own products in ascending order, and a fixed tree adds the lanes. Segments,
// times their scales with e4m3, are added in ascending order. Nothing here depends on the number of
// rows or on where the weights are read from, which is why a token's bits never do.
//
// An instruction set `Isa` supplies:
//   Vector, kLanes         a vector of floats, and its length, which divides kStep
//   load(step, part)       vector `part` of the kStep elements at `step`, widened. Which element
//                          goes to which lane may depend on the format, as both operands share it
//   kE4m3Gain              the power of two by which load() multiplies e4m3 values
//   multiply_add(a, b, c)  a * b + c
//   add_lanes(vectors)     the sums of the lanes of four vectors, as a Quad
#pragma once

#include "kernels/cpu/formats.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/scratch.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

namespace moekern::cpu {

using Quad [[gnu::vector_size(16)]] = float;

constexpr int kStep = 16;    // channels per turn of the loop; every K is a multiple
constexpr int kTileRows = 3; // 12 sums, 3 inputs and a weight fill 16 registers

template <class T> constexpr bool kScaled = std::is_same_v<T, E4m3>;

// Rows of weights, where the caller keeps them.
template <class T> struct StoredPanel {
  const T *data;
  int64_t stride;

  const T *at(int row, int channel) const { return data + row * stride + channel; }
};

// Rows widened to fp32 and interleaved step by step, so that they are read as one stream.
struct Widened {
  float *data;
  int rows;

  float *at(int row, int channel) const {
    return data + int64_t{channel} * rows + int64_t{row} * kStep;
  }
};

template <class T> struct Tile {
  float *inputs;                    // laid out as Widened
  float *sums;                      // added to; rows are kSumStride apart
  int depth;                        // channels
  const float *const *input_scales; // e4m3: the scales of each input row
  const float *weight_scales;       // e4m3: the scales of the panel's rows
  int first_scale;                  // e4m3: the index in both of the first segment's
  StoredPanel<T> upcoming;          // weights to fetch into the cache meanwhile
};

template <class Isa, class T>
void widen_step(const T *step, float *destination, float factor = 1.0F) {
  for (int part = 0; part < kStep / Isa::kLanes; ++part) {
    const typename Isa::Vector values = Isa::load(step, part) * factor;
    std::memcpy(destination + part * Isa::kLanes, &values, sizeof values);
  }
}

// Fetches the first `Fetched` rows of `tile.upcoming`.
template <class Isa, int InputRows, int Fetched, class T, class Panel>
void multiply_tile(const Panel &panel, const Tile<T> &tile) {
  using Vector = typename Isa::Vector;
  constexpr int kSegment = kScaled<T> ? kScaleBlock : kPanelDepth;
  const Widened inputs{tile.inputs, InputRows};

  for (int first = 0; first < tile.depth; first += kSegment) {
    std::array<std::array<Vector, kPanelRows>, InputRows> lanes{};
    const int end = std::min(tile.depth, first + kSegment);
    int channel = first;
    do {
#pragma GCC unroll 4
      for (int n = 0; n < Fetched; ++n) {
        __builtin_prefetch(tile.upcoming.at(n, channel), 0, 2);
      }
#pragma GCC unroll 4
      for (int part = 0; part < kStep / Isa::kLanes; ++part) {
#pragma GCC unroll 4
        for (int n = 0; n < kPanelRows; ++n) {
          const Vector weights = Isa::load(panel.at(n, channel), part);
#pragma GCC unroll 4
          for (int m = 0; m < InputRows; ++m) {
            lanes[m][n] =
                Isa::multiply_add(weights, Isa::load(inputs.at(m, channel), part), lanes[m][n]);
          }
        }
      }
      channel += kStep;
    } while (channel < end);

#pragma GCC unroll 4
    for (int m = 0; m < InputRows; ++m) {
      Quad segment = Isa::add_lanes(lanes[m]);
      if constexpr (kScaled<T>) {
        const int index = tile.first_scale + first / kScaleBlock;
        segment *= tile.input_scales[m][index] * tile.weight_scales[index];
      }
      Quad sums;
      std::memcpy(&sums, tile.sums + m * kSumStride, sizeof sums);
      sums += segment;
      std::memcpy(tile.sums + m * kSumStride, &sums, sizeof sums);
    }
  }
}

} // namespace moekern::cpu
