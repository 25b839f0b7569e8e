// The pairs of weights and activations that the CPU runs, for one instruction set.
#pragma once

#include "kernels/cpu/gemm/expand.h"
#include "kernels/cpu/gemm/lossless.h"
#include "kernels/cpu/gemm/multiply.h"

namespace moekern::cpu {

template <class Isa, Layout kLayout>
void multiply_floats(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  if constexpr (kLayout == layouts::kPlain) {
    visit_float(call.matrix.dtype, [&]<class T>(T) { multiply_as<Isa, T>(call, task, memory); });
  } else if constexpr (kLayout == layouts::kLossless) {
    multiply_as<Isa, Bf16>(call, task, memory, restore_lossless<Isa>);
  } else if (call.input.dtype == DType::bf16) {
    multiply_as<Isa, Bf16>(call, task, memory, dequantize<Isa, kLayout, Bf16>);
  } else {
    multiply_as<Isa, F16>(call, task, memory, dequantize<Isa, kLayout, F16>);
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

// A layout runs with unquantised activations by what its traits say, unless it is packed for
// others.
template <class Isa> consteval Kernels kernels_for(const char *name) {
  MultiplyTable table{};
  const auto entry = [&](Layout weights, ActivationType activations) -> Multiply & {
    return table[static_cast<size_t>(weights)][static_cast<size_t>(activations)];
  };
  const auto add = [&]<Layout kLayout>() {
    if constexpr (is_expanded(kLayout)) {
      entry(kLayout, ActivationType::e4m3) = multiply_expanded<Isa, kLayout>;
    } else {
      entry(kLayout, ActivationType::floats) = multiply_floats<Isa, kLayout>;
    }
  };
  [&]<uint8_t... kIndex>(std::integer_sequence<uint8_t, kIndex...>) {
    (add.template operator()<Layout{kIndex}>(), ...);
  }
  (std::make_integer_sequence<uint8_t, kLayouts>());
  entry(layouts::kE4m3, ActivationType::e4m3) = multiply_e4m3<Isa>;
  return {name, table, finish_task, quantize_row, combine_token};
}

} // namespace moekern::cpu
