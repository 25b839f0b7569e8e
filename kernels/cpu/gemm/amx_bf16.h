// One task of the expert GEMM in bf16, on AMX.
//
// Two tiles of 16 rows of weights meet one or two tiles of 16 routes. One operand must have a row
// in each word of its tiles' rows, so the inputs are transposed. A sum stays in its tile for all of
// K, so it depends on nothing but its own row and route. Subnormal numbers count as zero.
#pragma once

#include "kernels/cpu/gemm/amx_weights.h"

namespace moekern::cpu {

// `Weights` is one of amx_weights.h. `Isa` also supplies transpose(16 Words, destination).
template <class Isa, class Weights> class TileMultiplication {
public:
  template <class... Arguments>
  [[gnu::noinline, gnu::flatten]] static void run(const GemmCall &call, const Task &task,
                                                  const TaskMemory &memory,
                                                  const Arguments &...others) {
    const TileMultiplication self(call, task, memory);
    if (!task.repeats_routes) {
      self.keep_inputs();
    }
    const amx::Tiles tiles({});
    Weights weights(call, task, memory, others...);
    for (ptrdiff_t half = 0; half < (call.up.present() ? 2 : 1); ++half) {
      for (int column = 0; column < task.columns; column += 2 * kTileSide) {
        const int rows = std::min(2 * kTileSide, task.columns - column);
        weights.start(half == 0 ? call.matrix : call.up, column, rows);
        for (int route = 0; route < task.rows; route += 2 * kTileSide) {
          self.multiply(weights, rows > kTileSide, route,
                        memory.sums + half * kTaskColumns + column);
        }
      }
    }
  }

private:
  using Words = typename Isa::Words;
  using Square = std::array<Words, kTileSide>;

  TileMultiplication(const GemmCall &call, const Task &task, const TaskMemory &memory)
      : call_(call), task_(task), memory_(memory), cols_(call.matrix.cols) {}

  // The tiles of the 16 routes from this one on.
  Square *inputs(int route) const {
    return reinterpret_cast<Square *>(memory_.kept_inputs) +
           ptrdiff_t{route} / kTileSide * ceil_div(cols_, kTileCols);
  }

  void keep_inputs() const {
    for (int first = 0; first < task_.rows; first += kTileSide) {
      const int count = std::min(kTileSide, task_.rows - first);
      std::array<const Bf16 *, kTileSide> rows{};
      for (int row = 0; row < count; ++row) {
        rows[row] = call_.input.row<const Bf16>(task_.routes[first + row] / call_.routes_per_row);
      }
      Square *tile = inputs(first);
      for (int col = 0; col < cols_; col += kTileCols, ++tile) {
        Square square;
#pragma GCC unroll 16
        for (int row = 0; row < kTileSide; ++row) {
          square[row] = row < count ? padded_step<Isa>(rows[row] + col, cols_ - col) : Words{};
        }
        Isa::transpose(square, tile->data());
      }
    }
  }

  template <int kTile> void store_sums(int route, float *sums) const {
    auto *stored = reinterpret_cast<Words *>(memory_.own_micropanel);
    amx::store<kTile>(stored);
    Square square;
#pragma GCC unroll 16
    for (int row = 0; row < kTileSide; ++row) {
      square[Weights::row_at(row)] = stored[row];
    }
    Isa::transpose(Square(square), square.data());
    const int count = task_.rows - route;
#pragma GCC unroll 16
    for (ptrdiff_t row = 0; row < kTileSide; ++row) {
      if (row < count) {
        std::memcpy(sums + (route + row) * kSumStride, &square[row], sizeof(Words));
      }
    }
  }

  // With up to 32 routes from `route` on.
  void multiply(Weights &weights, bool more_weights, int route, float *sums) const {
    const bool more_routes = task_.rows > route + kTileSide;
    const Square *first_inputs = inputs(route);
    const Square *second_inputs = inputs(route + (more_routes ? kTileSide : 0));
    amx::clear<0>();
    amx::clear<1>();
    amx::clear<2>();
    amx::clear<3>();
    for (int col = 0; col < cols_; col += kTileCols) {
      if (route == 0 && col % Weights::kDepth == 0) {
        weights.prepare(col);
      }
      weights.template load<4>(0, col);
      amx::load<6>(first_inputs++);
      amx::multiply_bf16<0, 4, 6>();
      weights.template load<5>(more_weights ? kTileSide : 0, col);
      amx::multiply_bf16<1, 5, 6>();
      if (more_routes) {
        amx::load<7>(second_inputs++);
        amx::multiply_bf16<2, 4, 7>();
        amx::multiply_bf16<3, 5, 7>();
      }
    }
    store_sums<0>(route, sums);
    if (more_weights) {
      store_sums<1>(route, sums + kTileSide);
    }
    if (more_routes) {
      store_sums<2>(route + kTileSide, sums);
    }
    if (more_routes && more_weights) {
      store_sums<3>(route + kTileSide, sums + kTileSide);
    }
  }

  const GemmCall &call_;
  const Task &task_;
  const TaskMemory &memory_;
  int cols_;
};

} // namespace moekern::cpu
