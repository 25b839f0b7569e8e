// The kernels for any processor. The compiler maps vectors of four floats to what it has.
#include "kernels/cpu/multiply.h"

namespace moekern::cpu {
namespace {

constexpr auto kE4m3Values = [] {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) {
    values[code] = widen(static_cast<E4m3>(code));
  }
  return values;
}();

struct Portable {
  using Vector = Quad;
  static constexpr int kLanes = 4;
  static constexpr float kE4m3Gain = 1.0F;

  static Vector load(const float *step, int part) {
    Vector values;
    std::memcpy(&values, step + ptrdiff_t{part} * kLanes, sizeof values);
    return values;
  }

  // Of each eight elements, those in the low halves of 32-bit words, then those in the high ones.
  static Vector load(const Bf16 *step, int part) {
    using Words [[gnu::vector_size(16)]] = uint32_t;
    Words pairs;
    std::memcpy(&pairs, step + ptrdiff_t{part / 2} * 2 * kLanes, sizeof pairs);
    return std::bit_cast<Vector>(part % 2 == 0 ? pairs << 16U : pairs & 0xFFFF0000U);
  }

  static Vector load(const E4m3 *step, int part) {
    const auto value = [&](int lane) {
      return kE4m3Values[static_cast<size_t>(step[part * kLanes + lane])];
    };
    return Vector{value(0), value(1), value(2), value(3)};
  }

  static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

  static Quad add_lanes(const std::array<Vector, kPanelRows> &vectors) {
    const auto lane = [&](int index) {
      return Quad{vectors[0][index], vectors[1][index], vectors[2][index], vectors[3][index]};
    };
    return (lane(0) + lane(1)) + (lane(2) + lane(3));
  }
};

} // namespace

const Kernels kPortableKernels{"portable", multiply<Portable>, quantize_row, combine_token};

} // namespace moekern::cpu
