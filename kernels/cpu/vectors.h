// Helpers for loops over the compiler's own vectors. Static, like the functions of rowwise.h.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

namespace moekern::cpu {

// Hides where a pointer comes from. GCC then reaches what lies near it by offsets, where it would
// keep a register for each address and spill them.
template <class T> static T *opaque(T *pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The elements of one half of both vectors in turn.
template <size_t kHalf, class T> static T interleave(T a, T b) {
  constexpr size_t kCount = sizeof a / sizeof a[0];
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return __builtin_shufflevector(a, b, ((kHalf * kCount + kIndex) / 2 + kIndex % 2 * kCount)...);
  }
  (std::make_index_sequence<kCount>());
}

// Of vectors of four elements.
template <class Vector>
static std::array<Vector, 4> transposed_quads(const std::array<Vector, 4> &rows) {
  const Vector even[] = {interleave<0>(rows[0], rows[2]), interleave<1>(rows[0], rows[2])};
  const Vector odd[] = {interleave<0>(rows[1], rows[3]), interleave<1>(rows[1], rows[3])};
  return {interleave<0>(even[0], odd[0]), interleave<1>(even[0], odd[0]),
          interleave<0>(even[1], odd[1]), interleave<1>(even[1], odd[1])};
}

} // namespace moekern::cpu
