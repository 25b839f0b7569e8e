// The kernels for NEON with dot products. avx2.cpp says why they are flattened.
#include "kernels/cpu/isa/quads.h"

#include <arm_neon.h>

namespace moekern::cpu {
namespace {

struct Neon : Quads<Neon> {
  using Quads::load;

  static Vector load(const F16 *step, int part) {
    const auto *halves = reinterpret_cast<const uint16_t *>(step) + ptrdiff_t{part} * kLanes;
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
  }

  static Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

  static Vector widen_low_halves(Words words) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
  }

  static StepBytes select(const StepBytes &table, const StepBytes &codes) {
    return std::bit_cast<StepBytes>(vqtbl1q_u8(vld1q_u8(table.data()), vld1q_u8(codes.data())));
  }

  template <int kLimit> static constexpr int kDotWords = 4;

  template <int kLimit, int kWords>
  static Integers dot(Integers sums, const Words *codes, const int8_t *inputs) {
    const int8x16_t values = vld1q_s8(inputs);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(codes[0]), values, 0);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(codes[1]), values, 1);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(codes[2]), values, 2);
    return vdotq_laneq_s32(sums, vreinterpretq_s8_u32(codes[3]), values, 3);
  }
};

} // namespace

const Kernels kNeonKernels = kernels_for<Neon>("neon");

} // namespace moekern::cpu
