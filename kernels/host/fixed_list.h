#pragma once

#include <array>
#include <memory>
#include <type_traits>

namespace moekern {

// A list that never allocates, and whose spare room costs no time: it is left uninitialised.
template <class T, size_t kCapacity>
requires std::is_trivially_copyable_v<T>
class FixedList {
public:
  FixedList() {}

  void push_back(const T &item) { std::construct_at(&items_.at(size_++), item); }
  const T *begin() const { return items_.data(); }
  const T *end() const { return begin() + size_; }

private:
  size_t size_ = 0;
  union {
    std::array<T, kCapacity> items_;
  };
};

} // namespace moekern
