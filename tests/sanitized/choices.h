// Turns the fuzzer's bytes into choices. Once they run out, each choice is its first option.
#pragma once

#include "descriptors.h"

#include <cstdint>
#include <span>
#include <string_view>

namespace sanitized {

class Choices {
public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {
    // Large sizes are slow, and a fuzzer would breed them for their higher counts. So it is a hash
    // that allows them, which keeps their share of the runs fixed.
    const size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char *>(bytes.data()), bytes.size()});
    large_left_ = hash % 32 == 0 ? 2 : 0;
    giant_left_ = hash % 4096 == 1;
  }

  size_t below(size_t count) {
    return count <= 1 ? 0 : (count > 256 ? next() << 8U | next() : next()) % count;
  }
  size_t from(size_t low, size_t high) { return low + below(high - low + 1); }
  bool one_in(size_t count) { return below(count) == count - 1; }
  bool flip() { return one_in(2); }
  template <class T> T pick(std::initializer_list<T> options) {
    return options.begin()[below(options.size())];
  }
  int up_to(int last) { return static_cast<int>(from(0, last)); }

  size_t divisor_of(size_t whole) {
    size_t divisor = from(1, std::min<size_t>(whole, 8));
    while (whole % divisor != 0) {
      --divisor;
    }
    return divisor;
  }

  // `usual` for the most part, now and then one of `large`, and seldom `giant`.
  size_t size(size_t usual, Shape large, size_t giant) {
    if (vast) {
      return pick({usual, pick(large), giant, giant});
    }
    if (giant_left_ && one_in(3)) {
      giant_left_ = false;
      return giant;
    }
    if (large_left_ > 0 && one_in(3)) {
      --large_left_;
      return pick(large);
    }
    return usual;
  }

  void keep_small() {
    large_left_ = 0;
    giant_left_ = false;
  }

  // The large ones end inside a second block of scales, or of a kernel's panels, tiles or chunks.
  size_t width() { return size(one_in(4) ? 32 : 16, {48, 144, 272, 528}, MOEKERN_MAX_WIDTH); }
  size_t any_width() { return size(from(1, 20), {33, 129, 513}, MOEKERN_MAX_WIDTH); }
  size_t experts() { return size(from(1, 4), {8, 33}, MOEKERN_MAX_EXPERTS); }
  size_t top_k() { return size(from(1, 2), {3, 8}, MOEKERN_MAX_TOP_K); }
  size_t tokens() {
    return size(pick<size_t>({1, 2, 1, 3, 2, 4, 0}), {10, 28, 100},
                vast ? MOEKERN_MAX_TOKENS : 2049);
  }

  int half() { return pick({kBf16, kF16}); }
  int real() { return pick({kBf16, kF16, kF32}); }
  int index() { return pick({kI32, kI64, kU32}); }

  // Any number of sizes may be at their limits, so calls may plan work but must not do it.
  bool vast = false;

private:
  size_t next() { return read_ < bytes_.size() ? bytes_[read_++] : 0; }

  std::span<const uint8_t> bytes_;
  size_t read_ = 0;
  int large_left_;
  bool giant_left_;
};

} // namespace sanitized
