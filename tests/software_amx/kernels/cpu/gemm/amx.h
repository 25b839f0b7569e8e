// AMX's instructions in software, after Intel's manual. With -iquote tests/software_amx this takes
// the place of the library's header, so that any processor with AVX-512 runs the kernels for AMX,
// and sanitizers see what the tiles touch. It traps where the instructions would.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <xmmintrin.h>

namespace moekern::cpu::amx {

constexpr int kTileRows = 16;
constexpr int kTileBytes = 64;

struct Shape {
  int rows = kTileRows;
  int bytes = kTileBytes;
};

inline bool obtain() { return true; }

using Row [[gnu::vector_size(kTileBytes)]] = int32_t;

struct Register {
  std::array<Row, kTileRows> rows{};
  Shape shape{0, 0};
};

inline thread_local std::array<Register, 8> registers;

class Tiles {
public:
  explicit Tiles(const std::array<Shape, 8> &shapes) {
    for (size_t tile = 0; tile < shapes.size(); ++tile) {
      registers[tile].shape = shapes[tile];
    }
  }
  ~Tiles() { registers.fill({}); }
  Tiles(const Tiles &) = delete;
  Tiles &operator=(const Tiles &) = delete;
  Tiles(Tiles &&) = delete;
  Tiles &operator=(Tiles &&) = delete;
};

template <int kTile> void clear() { registers[kTile].rows = {}; }

template <int kTile> [[gnu::noinline]] void load(const void *rows, ptrdiff_t stride = kTileBytes) {
  Register &tile = registers[kTile];
  for (int row = 0; row < tile.shape.rows; ++row) {
    std::memcpy(&tile.rows[row], static_cast<const char *>(rows) + row * stride, tile.shape.bytes);
  }
}

template <int kTile> [[gnu::noinline]] void store(void *rows) {
  const Register &tile = registers[kTile];
  for (ptrdiff_t row = 0; row < tile.shape.rows; ++row) {
    std::memcpy(static_cast<char *>(rows) + row * kTileBytes, &tile.rows[row], tile.shape.bytes);
  }
}

inline void check_shapes(Shape sums, Shape left, Shape right) {
  if (sums.rows == 0 || sums.rows != left.rows || sums.bytes != right.bytes ||
      left.bytes != 4 * right.rows) {
    __builtin_trap();
  }
}

[[gnu::noinline]] static inline void add_bf16_products(Register &sums, const Register &left,
                                                       const Register &right) {
  using Floats [[gnu::vector_size(kTileBytes)]] = float;
  for (int m = 0; m < sums.shape.rows; ++m) {
    Floats even{};
    Floats odd{};
    for (int k = 0; k < right.shape.rows; ++k) {
      even +=
          std::bit_cast<float>(left.rows[m][k] << 16) * std::bit_cast<Floats>(right.rows[k] << 16);
      odd += std::bit_cast<float>(left.rows[m][k] & -0x10000) *
             std::bit_cast<Floats>(right.rows[k] & -0x10000);
    }
    sums.rows[m] = std::bit_cast<Row>(std::bit_cast<Floats>(sums.rows[m]) + (even + odd));
  }
}

template <int kSums, int kLeft, int kRight> [[gnu::noinline]] void multiply_bf16() {
  check_shapes(registers[kSums].shape, registers[kLeft].shape, registers[kRight].shape);
  constexpr unsigned kSubnormalsAreZero = 0x8040;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kSubnormalsAreZero);
  add_bf16_products(registers[kSums], registers[kLeft], registers[kRight]);
  _mm_setcsr(mode);
}

template <int kSums, int kLeft, int kRight> [[gnu::noinline]] void multiply_int8() {
  check_shapes(registers[kSums].shape, registers[kLeft].shape, registers[kRight].shape);
  for (int m = 0; m < registers[kSums].shape.rows; ++m) {
    for (int k = 0; k < registers[kRight].shape.rows; ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        registers[kSums].rows[m] += (registers[kLeft].rows[m][k] << shift >> 24) *
                                    (registers[kRight].rows[k] << shift >> 24);
      }
    }
  }
}

} // namespace moekern::cpu::amx
