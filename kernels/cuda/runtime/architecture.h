// What differs between the architectures that kernels are compiled for. One is named by its
// number, such as 80: that of the code, which for PTX is not that of the GPU that runs it.
#pragma once

namespace moekern::cuda {

constexpr int kOldestArchitecture = 80;
constexpr int kHopper = 90;

// Of the code being compiled. The host asks Kernels::architecture instead.
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

// Of one block.
constexpr int kMostSharedBytes = 227 * 1024;    // on Hopper
constexpr int kPortableSharedBytes = 99 * 1024; // on any GPU

// What an H100 keeps of the data that all its SMs read.
constexpr long kUsableL2Bytes = 32 << 20;

// What the first coordinate of an unswizzled TMA box counts, as a side has at most 256 elements.
constexpr int box_element_bytes(int box_bytes) { return box_bytes <= 1024 ? 4 : 8; }

// If not, every kernel keeps within kPortableSharedBytes.
constexpr bool is_roomy(int architecture) { return architecture == kHopper; }

// Whether an SM has room for twice kPortableSharedBytes.
constexpr bool fits_two_portable_blocks(int architecture) {
  return architecture >= kHopper && architecture < 120;
}

// Whether memory brings an SM so many bytes that dequantising them sets the pace, and there are
// uniform registers for longer loops. Elsewhere shorter code is worth more.
constexpr bool unrolls_blocks(int architecture) {
  return architecture >= kHopper && architecture < 120;
}

constexpr bool has_dependent_launch(int architecture) { return architecture >= kHopper; }

constexpr bool converts_e4m3(int architecture) { return architecture >= 89; }

// Between these, mma.sync takes e4m3 too, but only widens it anew for each MMA.
constexpr bool multiplies_e4m3(int architecture) {
  return architecture == 89 || architecture >= 120;
}

} // namespace moekern::cuda
