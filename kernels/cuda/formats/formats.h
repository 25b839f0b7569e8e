// The host's view of the kernels that change a tensor's format.
#pragma once

#include "kernels/calls.h"
#include "kernels/cuda/runtime/launch.h"

namespace moekern::cuda {

// Any one kernel. All but Hopper's own are built for the same architectures.
const void *sample_kernel();

void load_quantize_kernel(Kernels &kernels);
void launch_quantize(const QuantizeCall &call, const Stream &stream);

void load_convert_kernels(Kernels &kernels);
void launch_convert(const ConvertCall &call, const Stream &stream);

void load_repack_kernels(Kernels &kernels);
void launch_repack(const RepackCall &call, const Stream &stream);

// How the packing kernels write.
struct StoreWord {
  constexpr void operator()(void *address, uint32_t word) const {
    *static_cast<uint32_t *>(address) = word;
  }
};

// Of four-bit weights.
void load_pack_kernel(Kernels &kernels);
void launch_pack(const PackCall &call, const Stream &stream);

void load_lossless_pack_kernels(Kernels &kernels);
void launch_lossless_pack(const PackCall &call, const Stream &stream);
// Of any packed weights, as Backend::measure.
void launch_measure(const PackCall &call, int64_t *bytes, const Stream &stream);

// Whether the expert GEMMs can turn it into 16 bits.
bool has_dequantizer(Layout layout);

} // namespace moekern::cuda
