// The pairs of weights and activations that the CPU runs, for one instruction set.
#pragma once

#include "kernels/cpu/gemm/block_panels.h"
#include "kernels/cpu/gemm/expand.h"
#include "kernels/cpu/gemm/integer_blocks.h"
#include "kernels/cpu/gemm/lossless.h"
#include "kernels/cpu/gemm/multiply.h"

namespace moekern::cpu {

// Null for plain weights.
template <class Isa, Layout kLayout, class T> constexpr Dequantize<T> dequantizer_of() {
  if constexpr (kLayout == layouts::kPlain) {
    return nullptr;
  } else if constexpr (kLayout == layouts::kLossless) {
    return restore_lossless<Isa>;
  } else if constexpr (is_block_panels(kLayout)) {
    return dequantize_block_panels<Isa, kLayout, T>;
  } else {
    return dequantize<Isa, kLayout, T>;
  }
}

template <class Isa, Layout kLayout>
void multiply_floats(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  if constexpr (kLayout == layouts::kPlain) {
    visit_float(call.matrix.dtype, [&]<class T>(T) { multiply_as<Isa, T>(call, task, memory); });
  } else if (kLayout == layouts::kLossless || call.input.dtype == DType::bf16) {
    multiply_as<Isa, Bf16>(call, task, memory, dequantizer_of<Isa, kLayout, Bf16>());
  } else if constexpr (kLayout != layouts::kLossless) {
    multiply_as<Isa, F16>(call, task, memory, dequantizer_of<Isa, kLayout, F16>());
  }
}

template <class Isa>
void multiply_e4m3(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  multiply_as<Isa, E4m3>(call, task, memory);
}

template <class Isa, Layout kLayout>
void multiply_expanded(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  multiply_as<Isa, E4m3, float>(call, task, memory, expand<Isa, kLayout>);
}

// Calls visit<layout>() for each.
template <class Visit> constexpr void for_each_layout(Visit visit) {
  [&]<uint8_t... kIndex>(std::integer_sequence<uint8_t, kIndex...>) {
    (visit.template operator()<Layout{kIndex}>(), ...);
  }
  (std::make_integer_sequence<uint8_t, kLayouts>());
}

// A layout runs with unquantised activations by what its traits say, unless it is packed for
// others.
template <class Isa> consteval Kernels kernels_for(const char *name) {
  Kernels kernels{name, false, {}, finish_task, quantize_row, combine_token};
  for_each_layout([&]<Layout kLayout>() {
    if constexpr (is_expanded(kLayout)) {
      kernels.entry(kLayout, ActivationType::e4m3) = multiply_expanded<Isa, kLayout>;
    } else if constexpr (LayoutTraits<kLayout>::kRow.blocks.present()) {
      kernels.entry(kLayout, ActivationType::floats) = multiply_integer_blocks<Isa, kLayout>;
    } else {
      kernels.entry(kLayout, ActivationType::floats) = multiply_floats<Isa, kLayout>;
    }
  });
  kernels.entry(layouts::kE4m3, ActivationType::e4m3) = multiply_e4m3<Isa>;
  return kernels;
}

} // namespace moekern::cpu
