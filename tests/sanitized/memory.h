// The caller's memory. Each block is an allocation of its exact size, and the padding of a tensor
// is poisoned, so that ASan sees a stray access.
#pragma once

#include "choices.h"

#include <cstring>
#include <vector>

namespace sanitized {

// What a tensor holds.
struct Fill {
  enum Kind {
    reals,  // moderate or wild
    ids,    // below `bound`, and perhaps some wild ones
    cycle,  // every id below `bound`, in each row
    counts, // finite and not negative, of any magnitude
  } kind = reals;
  size_t bound = 0;
};

constexpr Fill ids_below(size_t bound) { return {Fill::ids, bound}; }

// An address that is not NULL, and where any access is an error.
void *forbidden();

// The bytes from a view's first element to the end of its last, or SIZE_MAX if there is no such
// number.
size_t span_of(const moekern_tensor &view);

class Memory {
public:
  explicit Memory(Choices &choices) : choices_(choices) {}
  Memory(const Memory &) = delete;
  Memory &operator=(const Memory &) = delete;
  ~Memory();

  std::byte *block(size_t bytes);
  template <class T> T *array(const T *values, size_t count) {
    return static_cast<T *>(std::memcpy(block(count * sizeof(T)), values, count * sizeof(T)));
  }
  template <class T> T *copy(const T &value) { return array(&value, 1); }

  // A valid view, dense or padded.
  moekern_tensor tensor(int dtype, Shape shape, Fill fill = {});

  // What a caller may pass for any `bytes`, even absurd ones. That is a block if it is small. Else
  // it is NULL, or if no machine has so much memory, forbidden().
  std::byte *block_or_none(size_t bytes);
  // Likewise for any view. Few elements that lie far apart get real memory too.
  std::byte *house(const moekern_tensor &view);

  uint64_t checksum() const;
  void clear();

private:
  void pad(moekern_tensor &view);
  void fill_integers(const moekern_tensor &view, Fill fill);
  std::byte *reserve(size_t bytes);

  Choices &choices_;
  std::vector<std::span<std::byte>> blocks_;
  size_t reserved_ = 0;
};

} // namespace sanitized
