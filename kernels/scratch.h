#pragma once

#include "kernels/calls.h"

#include <cstddef>
#include <cstdint>

namespace moekern {

// Cuts scratch memory into aligned pieces. Without memory it only measures, so one function both
// sizes a layout and makes it.
template <size_t kBytes> class BasicScratch {
public:
  static constexpr size_t kAlignment = kBytes;

  BasicScratch() = default;
  explicit BasicScratch(void *memory)
      : memory_(static_cast<std::byte *>(memory)),
        used_(-reinterpret_cast<uintptr_t>(memory) % kAlignment) {}

  template <class T> T *take(size_t count) {
    void *piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(T), kAlignment);
    return static_cast<T *>(piece);
  }

  // Each row is padded to a multiple of `row_multiple` elements.
  Rows take_rows(DType dtype, int rows, int cols, int row_multiple = 1) {
    const int stride = round_up(cols, row_multiple);
    return {take<std::byte>(static_cast<size_t>(rows) * stride * size_of(dtype)), dtype, rows, cols,
            stride};
  }

  // Enough for the pieces taken so far, wherever the memory starts.
  size_t bytes_needed() const { return used_ + kAlignment; }

private:
  std::byte *memory_ = nullptr;
  size_t used_ = 0;
};

} // namespace moekern
