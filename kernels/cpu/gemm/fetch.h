// Brings the rows of weights that come next into the cache, while earlier ones are multiplied.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moekern::cpu {

// It goes through whole rows in turn, which is the order that memory serves best. It gives hints,
// which never fault, and so may run past the matrix. Isa only keeps the copies apart.
template <class Isa> class RowFetcher {
public:
  static constexpr int kLineBytes = 64;

  RowFetcher() = default;
  // It starts so many rows after `row`.
  RowFetcher(const void *row, ptrdiff_t stride, ptrdiff_t row_bytes, int rows_ahead)
      : next_(reinterpret_cast<uintptr_t>(row) + rows_ahead * stride), stride_(stride),
        row_bytes_(row_bytes), row_end_(stride == row_bytes ? UINTPTR_MAX : next_ + row_bytes) {}

  void fetch(int bytes) {
    for (int done = 0; done < bytes; done += kLineBytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
      __builtin_prefetch(reinterpret_cast<const void *>(next_ + done), 0, 2);
    }
    next_ += bytes;
    if (next_ >= row_end_) {
      next_ = row_end_ - row_bytes_ + stride_;
      row_end_ += stride_;
    }
  }

private:
  uintptr_t next_ = 0;
  ptrdiff_t stride_ = 0;
  ptrdiff_t row_bytes_ = 0;
  uintptr_t row_end_ = 0;
};

} // namespace moekern::cpu
