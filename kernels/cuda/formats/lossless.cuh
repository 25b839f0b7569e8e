// The dequantiser of lossless weights. It has steps of its own, which PanelReader reads.
#pragma once

#include "kernels/cuda/formats/dequantizer.cuh"

#include <type_traits>

namespace moekern::cuda {

struct Lossless {
  static constexpr bool kF16 = false;
  static constexpr float kMakeUp = 1.0F;

  struct Scales {}; // it is packed, but has none

  __device__ static constexpr Format known(const Format &) { return {layouts::kLossless}; }

  // The whole warp calls it, with a step in shared memory that may hold anything.
  __device__ __forceinline__ static packing::LaneBytes read(const char *step, unsigned lane,
                                                            const packing::Overflow &overflow) {
    using namespace packing;
    const auto load = [](const char *address) {
      const uint4 words = *reinterpret_cast<const uint4 *>(address);
      return Words{words.x, words.y, words.z, words.w};
    };
    const Words slots = load(step + kSlotsOffset);
    const uint32_t bases =
        __byte_perm(reinterpret_cast<const uint16_t *>(step)[lane / 4], 0, 0x1100);
    const Words codes = load(step + plane_offset(0, lane));
    LaneBytes bytes{
        .low = {load(step + plane_offset(1, lane)), load(step + plane_offset(2, lane))}};
#pragma unroll
    for (int word = 0; word < 2 * kSlices; ++word) {
      bytes.high[word % 2][word / 2] = high_bytes(codes[word / 2], bases, word % 2);
    }
    if (__builtin_expect(slots[0] != 0, 0)) {
      mend(bytes, opaque(lane), slots, overflow, load);
      __syncwarp();
    }
    return bytes;
  }

  __device__ static Fragment dequantize(const packing::LaneBytes &bytes, int slice) {
    return make_fragment([&](int pair) {
      return __byte_perm(bytes.low[pair / 2][slice], bytes.high[pair / 2][slice],
                         pair % 2 == 0 ? 0x5140 : 0x7362);
    });
  }
};

template <class Dequantizer> constexpr bool kIsLossless = std::is_same_v<Dequantizer, Lossless>;

template <> struct Dequantizers<layouts::kLossless> {
  template <bool kF16, bool, class Visit>
  __device__ __forceinline__ static void choose(const Format &, Visit visit) {
    static_assert(!kF16);
    visit(Lossless());
  }
};

} // namespace moekern::cuda
