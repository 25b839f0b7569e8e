#pragma once

#include <cstdint>

namespace moekern::cuda {

// Division by one multiplication, where the GPU's own takes some twenty instructions. Exact while
// dividend * divisor is at most 2^31.
class Divider {
public:
  constexpr Divider() = default;
  constexpr explicit Divider(int divisor)
      : multiplier_(((1U << kShift) - 1) / static_cast<uint32_t>(divisor) + 1) {}

  constexpr bool present() const { return multiplier_ != 0; }
  constexpr int operator()(int dividend) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * multiplier_ >> kShift);
  }

private:
  static constexpr int kShift = 31;
  uint32_t multiplier_ = 0;
};

} // namespace moekern::cuda
