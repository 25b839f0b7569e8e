// The layouts that the GPU dequantises: each family below adds its own, as dequantizer.cuh says.
#pragma once

#include "kernels/cuda/formats/block_panels.cuh"
#include "kernels/cuda/formats/fp4.cuh"
#include "kernels/cuda/formats/fp8.cuh"
#include "kernels/cuda/formats/int4.cuh"
#include "kernels/cuda/formats/lossless.cuh"

namespace moekern::cuda {

template <Layout kLayout> constexpr bool kHasDequantizers = requires {
  sizeof(Dequantizers<kLayout>);
};

constexpr uint32_t kDequantizedLayouts =
    []<uint8_t... kIndex>(std::integer_sequence<uint8_t, kIndex...>) {
  return ((uint32_t{kHasDequantizers<Layout{kIndex}>} << kIndex) | ...);
}
(std::make_integer_sequence<uint8_t, kLayouts>());

static_assert((kDequantizedLayouts & layouts_where([](const LayoutRow &row) {
                 return !row.packed();
               })) == 1U << static_cast<unsigned>(layouts::kE4m3),
              "of the layouts that are not packed, the kernels can load e4m3 alone");

// Those that run in f16 too.
constexpr uint32_t kLossyLayouts =
    kDequantizedLayouts & ~(1U << static_cast<unsigned>(layouts::kLossless));

// Calls `visit` with the format's dequantiser. The host refuses a layout that has none, so the last
// needs no test.
template <bool kF16, bool kConverts, uint32_t kLeft = kF16 ? kLossyLayouts : kDequantizedLayouts,
          class Visit>
__device__ __forceinline__ void visit_dequantizer(const Format &format, Visit visit) {
  constexpr auto kLayout = static_cast<Layout>(std::countr_zero(kLeft));
  if constexpr (constexpr uint32_t kRest = kLeft & (kLeft - 1); kRest != 0) {
    if (format.layout != kLayout) {
      return visit_dequantizer<kF16, kConverts, kRest>(format, visit);
    }
  }
  Dequantizers<kLayout>::template choose<kF16, kConverts>(format, visit);
}

// Calls `visit` with the format, in which the compiler then knows where each record lies. That
// takes a fifth off a loop that has few tokens.
template <class Dequantizer, class Visit>
__device__ __forceinline__ void visit_known_format(const Format &given, Visit visit) {
  const Format format = Dequantizer::known(given);
  if constexpr (!Dequantizer::known({.coarse = true}).coarse) {
    visit(format); // dead copies of the loop would slow the compiler
  } else if (!format.coarse) {
    visit(Format{format.layout, false, format.zero_points, format.f16_scales});
  } else if (format.zero_points && format.f16_scales) {
    visit(Format{format.layout, true, true, true});
  } else if (format.zero_points) {
    visit(Format{format.layout, true, true, false});
  } else {
    visit(Format{format.layout, true, false, format.f16_scales});
  }
}

} // namespace moekern::cuda
