#pragma once

#include "kernels/calls.h"

#include <cstddef>
#include <cstdint>

namespace moekern::cpu {

constexpr size_t kCacheLine = 64;

// Cuts scratch memory into pieces that start on cache lines. Without memory it only measures, so
// one function both sizes a layout and makes it.
class Scratch {
public:
  Scratch() = default;
  explicit Scratch(void *memory)
      : memory_(static_cast<std::byte *>(memory)),
        used_(-reinterpret_cast<uintptr_t>(memory) % kCacheLine) {}

  template <class T> T *take(size_t count) {
    void *piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return static_cast<T *>(piece);
  }

  Rows take_rows(DType dtype, int rows, int cols) {
    return {take<std::byte>(static_cast<size_t>(rows) * cols * size_of(dtype)), dtype, rows, cols,
            cols};
  }

  // Enough for the pieces taken so far, wherever the memory starts.
  size_t bytes_needed() const { return used_ + kCacheLine; }

private:
  std::byte *memory_ = nullptr;
  size_t used_ = 0;
};

} // namespace moekern::cpu
