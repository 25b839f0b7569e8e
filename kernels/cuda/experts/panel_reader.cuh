// A warp's way along 16 rows of dequantised weights in shared memory, and their product with a few
// tokens. For those mma.sync costs fewer cycles than wgmma, and gives the same bits.
#pragma once

#include "kernels/cuda/formats/dequantize.cuh"

#include <type_traits>

namespace moekern::cuda {

template <bool kConverts, uint32_t kLayouts = kDequantizedLayouts, class Visit>
__device__ __forceinline__ void visit_dequantizer(const Format &format, bool f16, Visit visit) {
  if (f16) {
    visit_dequantizer<true, kConverts>(format, visit);
  } else {
    visit_dequantizer<false, kConverts, kLayouts>(format, visit);
  }
}

// `read` takes each step in turn, and `dequantize` then gives its slices. The sums, in the order of
// an MMA's, go through `prepare` before a step's slices are added, and through `finish` at the end.
template <class Dequantizer, bool = kIsPacked<Dequantizer>> class PanelReader {
public:
  __device__ void read(const Format &format, int step, const char *record, const char *values) {
    has_record_ = packing::has_record(format, step);
    if (has_record_) {
      if constexpr (kConverts) {
        scales_ = Dequantizer::read(format, record + lane_ / 4 * 4, scales_);
      } else if constexpr (is_block_panels(Dequantizer::known({}).layout)) {
        scales_ = Dequantizer::read(record, lane_);
      } else {
        scales_ = Dequantizer::read(format, record + lane_ / 4 * 4);
      }
    }
    words_ = *reinterpret_cast<const uint4 *>(values + lane_ * 16);
  }

  __device__ Fragment dequantize(int slice) const {
    const uint32_t words[] = {words_.x, words_.y, words_.z, words_.w};
    return Dequantizer::dequantize(words[slice], scales_, slice);
  }

  template <int kCount> __device__ void prepare(float (&sums)[kCount]) const {
    if constexpr (kConverts) {
      if (has_record_) {
        multiply_rows(sums, scales_.conversions[0], scales_.conversions[1]);
      }
    }
  }

  template <int kCount> __device__ void finish(float (&sums)[kCount]) const {
    if constexpr (kConverts) {
      multiply_rows(sums, scales_.units[0] * Dequantizer::kMakeUp,
                    scales_.units[1] * Dequantizer::kMakeUp);
    } else if constexpr (Dequantizer::kMakeUp != 1.0F) {
      multiply_rows(sums, Dequantizer::kMakeUp, Dequantizer::kMakeUp);
    }
  }

private:
  static constexpr bool kConverts = std::is_same_v<Dequantizer, Int4Unscaled>;

  bool has_record_ = false;
  typename Dequantizer::Scales scales_ = {};
  uint4 words_;
  unsigned lane_ = opaque(threadIdx.x) % kWarpSize;
};

// A step of lossless weights is read whole from `record`, as the values follow that. The reader
// must first be told of its expert's overflow area, or weights that need it are NaN.
template <> class PanelReader<Lossless> {
public:
  __device__ void use_overflow(const packing::Overflow &overflow) { overflow_ = overflow; }

  __device__ __forceinline__ void read(const Format &, int, const char *record,
                                       const char * = nullptr) {
    bytes_ = Lossless::read(record, lane_, overflow_);
  }

  __device__ Fragment dequantize(int slice) const { return Lossless::dequantize(bytes_, slice); }

  __device__ void prepare(const float *) const {}
  __device__ void finish(const float *) const {}

private:
  packing::Overflow overflow_;
  packing::LaneBytes bytes_;
  unsigned lane_ = opaque(threadIdx.x) % kWarpSize;
};

// e4m3, in swizzled rows of one step or two.
template <class Dequantizer> class PanelReader<Dequantizer, false> {
public:
  template <int kRowBytes> __device__ void read(const char *rows, int step, float scale) {
    rows_ = rows + lane_ / 4 * kRowBytes + lane_ % 4 * 2;
    lower_ = 8 * kRowBytes;
    swizzle_ = lane_ / 4 * kRowBytes / 128 ^ step * packing::kSlices;
    scale_ = scale;
  }

  __device__ Fragment dequantize(int slice) const {
    const auto of_row = [&](int offset) {
      const auto *values =
          reinterpret_cast<const uint16_t *>(rows_ + offset + (slice ^ swizzle_) * 16);
      return Dequantizer::dequantize(__byte_perm(values[0], values[4], 0x5410), scale_);
    };
    const uint2 upper = of_row(0);
    const uint2 lower = of_row(lower_);
    return {{upper.x, lower.x, upper.y, lower.y}};
  }

  __device__ void prepare(const float *) const {}
  __device__ void finish(const float *) const {}

private:
  const char *rows_ = nullptr;
  int lower_ = 0;
  unsigned swizzle_ = 0;
  float scale_ = 0.0F;
  unsigned lane_ = opaque(threadIdx.x) % kWarpSize;
};

// One step of eight tokens: two load_matrices, of its first and its last 64 bytes.
struct TokenGroup {
  uint4 halves[2];

  __device__ uint2 operator[](int slice) const {
    const uint4 &words = halves[slice / 2];
    return slice % 2 == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w};
  }
};

template <bool kF16>
__device__ void add_slice(float (&sums)[4], const Fragment &weights, const uint2 &tokens) {
  const auto &[pairs] = weights;
  cuda::mma<kF16>(sums, {pairs[0], pairs[2]}, {pairs[1], pairs[3]}, tokens);
}

} // namespace moekern::cuda
