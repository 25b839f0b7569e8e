// Copies blocks to shared memory, and dequantises them there with the decoders that the CPU uses.
// Each weight is rounded once from fp32, and reaches the MMA slot that it has when plain.
#pragma once

#include "kernels/cuda/experts/job.h"
#include "kernels/cuda/formats/blocks.h"
#include "kernels/cuda/formats/fp8.cuh"

namespace moekern::cuda {

template <Layout kLayout>
constexpr IntegerBlocks kBlocksOf = blocks_of(LayoutTraits<kLayout>::kRow);

// Calls visit<layout>() for one that is read as blocks.
template <int kFirst = static_cast<int>(layouts::kFirstOfBlocks), int kEnd = kLayouts, class Visit>
__device__ __forceinline__ void visit_blocks(Layout layout, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle) {
    visit.template operator()<static_cast<Layout>(kFirst)>();
  } else if (static_cast<int>(layout) < kMiddle) {
    visit_blocks<kFirst, kMiddle>(layout, visit);
  } else {
    visit_blocks<kMiddle, kEnd>(layout, visit);
  }
}

// Calls visit<kF16, kE4m3>() with the arguments for StepCodes::dequantize.
template <class Visit>
__device__ __forceinline__ void visit_rounding(bool f16, Layout layout, Visit visit) {
  if (layout == layouts::kMxfp8) {
    f16 ? visit.template operator()<true, true>() : visit.template operator()<false, true>();
  } else {
    f16 ? visit.template operator()<true, false>() : visit.template operator()<false, false>();
  }
}

__device__ inline unsigned skew_of(const char *address) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(address)) % kBlockPieceBytes;
}

// One of the 16-byte copies of a chunk. It is the same for every chunk and panel of a matrix.
struct ChunkPiece {
  static constexpr int kAbsent = INT16_MAX;

  unsigned distance; // from the first piece in global memory, in pieces
  int byte;          // where it starts in its row's chunk, if the first row has no skew

  ChunkPiece() = default;
  // `offset` is its place in the panel's shared memory.
  __device__ ChunkPiece(const Chunks &chunks, unsigned row_stride, int offset) {
    const unsigned row = __float2int_rz(static_cast<float>(offset + 1) *
                                        approximate_reciprocal(static_cast<float>(chunks.pitch)));
    const unsigned place = offset - row * chunks.pitch;
    const unsigned skews = row * (row_stride % kBlockPieceBytes);
    distance = row * (row_stride / kBlockPieceBytes) + (skews + place) / kBlockPieceBytes;
    byte = row < packing::kPanelRows ? static_cast<int>(place - skews % kBlockPieceBytes) : kAbsent;
  }

  __device__ const char *source(const char *first) const {
    return address_now(first, distance, kBlockPieceBytes);
  }
};

// A chunk of a panel in global memory.
struct PanelChunk {
  const char *first; // piece
  int row_end;       // these count as ChunkPiece::byte does
  int end;           // of the pieces that are wanted

  // If rows end inside a step, they are ragged, and zeros must fill it.
  __device__ PanelChunk(const Chunks &chunks, const char *panel, int begin, int row_bytes,
                        bool is_ragged) {
    const int skew = static_cast<int>(skew_of(panel + begin));
    first = panel + (begin - skew);
    row_end = row_bytes - begin + skew;
    end = is_ragged ? chunks.bytes + skew : min(chunks.bytes + skew, row_end);
  }

  __device__ bool wants(const ChunkPiece &piece) const { return piece.byte < end; }
  // Whether some piece reaches past its row, and so has fewer than 16 bytes to copy.
  __device__ bool is_cut() const { return end + kBlockPieceBytes > row_end; }
  __device__ int bytes_of(const ChunkPiece &piece) const {
    return min(max(row_end - piece.byte, 0), kBlockPieceBytes);
  }
};

constexpr float kByteBias = 256.0F;

// kByteBias plus a byte. A dot product moves that into the mantissa, and spares the integer pipe.
__device__ inline float biased_byte(uint32_t word, int index) {
  constexpr uint32_t kBias = std::bit_cast<uint32_t>(kByteBias);
  constexpr uint32_t kOne = std::bit_cast<uint32_t>(kByteBias + 1) - kBias;
  const uint32_t factors = kOne << index % 2 * 16;
  return __uint_as_float(index < 2 ? __dp2a_lo(factors, word, kBias)
                                   : __dp2a_hi(factors, word, kBias));
}

// A lane's part of one step of a panel, for its upper and its lower row. A word has the codes of
// the lane's four columns in a slice.
struct StepCodes {
  uint32_t codes[2][packing::kSlices];
  float scales[2][packing::kSlices];
  float offsets[2][packing::kSlices]; // what a code of -kByteBias would stand for

  template <bool kF16, bool kE4m3> __device__ __forceinline__ Fragment dequantize(int slice) const {
    uint2 rows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = codes[row][slice];
      const float scale = scales[row][slice];
      const auto weight = [&](int index) {
        return __fmaf_rn(biased_byte(word, index), scale, offsets[row][slice]);
      };
      rows[row] = kE4m3 ? E4m3<kF16>::dequantize(word, scale)
                        : uint2{Half{kF16}.pack(weight(0), weight(1)),
                                Half{kF16}.pack(weight(2), weight(3))};
    }
    return {{rows[0].x, rows[1].x, rows[0].y, rows[1].y}};
  }
};

// Loads that the compiler may merge or drop. The address must depend on the wait for their stage.
template <int kBytes> __device__ uint32_t read_shared(uint32_t address) {
  uint32_t value;
  if constexpr (kBytes == 1) {
    asm("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address));
    __builtin_assume(value <= UINT8_MAX);
  } else if constexpr (kBytes == 2) {
    asm("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address));
    __builtin_assume(value <= UINT16_MAX);
  } else {
    asm("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address));
  }
  return value;
}

// The `block` of formats/integer_blocks.h, for one row. It keeps what falls into the step that
// starts at its column kFirstCol, and the rest of the decoder is dead code.
template <Layout kLayout, int kFirstCol> struct LaneBlock {
  using Words = std::array<uint32_t, 4>;
  static constexpr int kAlignment = kBlocksOf<kLayout>.alignment();
  static constexpr int kGroup = kBlocksOf<kLayout>.group;
  static constexpr int kZero = kBlocksOf<kLayout>.zero;

  StepCodes &step;
  int row; // 0 or 1
  uint32_t address;
  unsigned own_col; // the first of the lane's in a slice
  float scale_apart;
  uint32_t signs;

  __device__ Words words(int offset) const {
    Words words;
    if (kAlignment == 16 && offset % 16 == 0) {
      asm("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
          : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
          : "r"(address + offset));
      return words;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t at = address + offset + 4 * i;
      words[i] =
          kAlignment >= 4 && offset % 4 == 0 ? read_shared<4>(at) : pair(at) | pair(at + 2) << 16U;
    }
    return words;
  }

  __device__ Words codes(int offset) const {
    const uint32_t at = address + own_col + offset;
    return {__byte_perm(pair(at), pair(at + 8), 0x5410)};
  }

  __device__ uint32_t bits_of_columns(uint32_t word, int col) const {
    const uint32_t own = word >> own_col >> col;
    return (own & 3U) | (own >> 6U & 12U);
  }

  __device__ static float half(uint32_t word) { return Half{true}.low(word); }
  __device__ static float times_byte(float scale, uint32_t word, int index, uint8_t zero) {
    return __fmaf_rn(biased_byte(word, index), scale, __fmul_rn(scale, -(kByteBias + zero)));
  }
  __device__ static float power_of_two(uint32_t word) {
    return __uint_as_float(word < 2U ? (word + 1U) << 21U : (word - 1U) << 23U);
  }
  __device__ float given_scale() const { return scale_apart; }
  __device__ uint32_t sign_bits() const { return signs; }

  template <CodeTable kTable> __device__ static uint32_t look_up(uint32_t codes) {
    constexpr auto kWords = std::bit_cast<Words>(kTable);
    const uint32_t nibbles = __byte_perm(codes | codes >> 4U, 0, 0x4420);
    return __byte_perm(__byte_perm(kWords[0], kWords[1], nibbles),
                       __byte_perm(kWords[2], kWords[3], nibbles),
                       (nibbles >> 1U & 0x4444U) | 0x3210U);
  }

  __device__ void set_codes(int col, uint32_t word) {
    for_slices(col, 1, [&](int slice) { step.codes[row][slice] = word; });
  }
  __device__ void set_scale(int group, float scale) {
    for_slices(group * kGroup, kGroup, [&](int slice) {
      step.scales[row][slice] = scale;
      step.offsets[row][slice] = __fmul_rn(scale, -(kByteBias + kZero));
    });
  }
  __device__ void set_minimum(int group, float minimum) {
    for_slices(group * kGroup, kGroup, [&](int slice) {
      step.offsets[row][slice] = __fmaf_rn(step.scales[row][slice], -kByteBias, minimum);
    });
  }

private:
  __device__ static uint32_t pair(uint32_t at) {
    return kAlignment > 1 ? read_shared<2>(at) : read_shared<1>(at) | read_shared<1>(at + 1) << 8U;
  }

  // Of the step's, those that start among these columns.
  template <class Visit> __device__ static void for_slices(int col, int cols, Visit visit) {
#pragma unroll
    for (int slice = 0; slice < packing::kSlices; ++slice) {
      if (const int start = kFirstCol + slice * packing::kSliceCols;
          start >= col && start < col + cols) {
        visit(slice);
      }
    }
  }
};

// A lane's way along a panel. Its upper row is lane / 4, and its lower row the eighth after that.
class BlockReader {
public:
  __device__ BlockReader(const Weights &weights, int expert, int first_row, int cols, unsigned lane)
      : weights_(weights), cols_(cols), own_row_(lane / 4), own_col_(lane % 4 * 2), expert_(expert),
        first_row_(first_row), skew_(skew_of(weights.data + expert * weights.expert_stride)) {}

  // Chunk `index` of the panel lies at `address`.
  template <Layout kLayout>
  __device__ __forceinline__ void open(const Chunks &chunks, int index, uint32_t address) {
    constexpr int kAlignment = kBlocksOf<kLayout>.alignment();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned distance = (own_row_ + (kAlignment == 1 ? 8 * row : 0)) * weights_.row_stride;
      const unsigned skew =
          (skew_ + index * chunks.bytes) % kBlockPieceBytes + distance % kBlockPieceBytes;
      rows_[row] = address + (own_row_ + 8 * row) * chunks.pitch +
                   (kAlignment < kBlockPieceBytes ? skew : 0);
    }
    first_col_ = index * chunks.steps * packing::kStepCols;
  }

  // Of the open chunk.
  template <Layout kLayout> __device__ __forceinline__ StepCodes read(int step) const {
    using packing::kStepCols;
    constexpr int kCols = kBlocksOf<kLayout>.cols;
    StepCodes codes;
    if constexpr (kCols < kStepCols) {
      // The four lanes that share two rows each fetch one of their four scales.
      const float scale =
          kScalesApart<kLayout>
              ? scale_at(own_col_ / 2 % 2, first_col_ + step * kStepCols + own_col_ / 4 * kCols)
              : 0;
      decode<kLayout, 0>(codes, 2 * step, scale);
      decode<kLayout, -kCols>(codes, 2 * step + 1, scale);
    } else if (step < 2) {
      step == 0 ? decode<kLayout, 0>(codes, 0) : decode<kLayout, kStepCols>(codes, 0);
    } else {
      step == 2 ? decode<kLayout, 2 * kStepCols>(codes, 0)
                : decode<kLayout, 3 * kStepCols>(codes, 0);
    }
    return codes;
  }

private:
  template <Layout kLayout>
  static constexpr bool kScalesApart = kLayout == layouts::kInt8 || kLayout == layouts::kMxfp8;

  template <Layout kLayout, int kFirstCol>
  __device__ __forceinline__ void decode(StepCodes &codes, int index, float own_scale = 0) const {
    constexpr int kBytes = kBlocksOf<kLayout>.bytes;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      LaneBlock<kLayout, kFirstCol> block{
          codes,
          row,
          rows_[row] + index * kBytes,
          own_col_,
          kScalesApart<kLayout>
              ? __shfl_sync(kAllLanes, own_scale, (kFirstCol < 0 ? 2 : 0) + row, 4)
              : 0,
          weights_.groups.is_unsigned ? 0 : 0x80808080U};
      if constexpr (kLayout == layouts::kMxfp8) {
        block.set_scale(0, block.given_scale());
        block.set_codes(0, block.codes(0)[0]);
        block.set_codes(16, block.codes(16)[0]);
      } else {
        LayoutTraits<kLayout>::decode(block);
      }
    }
  }

  __device__ float scale_at(int row, unsigned col) const {
    const Table &scales = weights_.scales;
    const int64_t index = scales.index(expert_, first_row_ + own_row_ + 8 * row) +
                          min(col, cols_ - 1) / 32 / weights_.groups.blocks;
    const float scale = load_value(scales.data, scales.dtype, index);
    // Without its last two bits, the scale gives an exact offset, and so zeros stay zeros.
    return col < cols_ ? __uint_as_float(__float_as_uint(scale) & ~3U) : 0.0F;
  }

  const Weights &weights_;
  unsigned cols_;
  unsigned own_row_, own_col_;
  int expert_, first_row_;
  unsigned skew_; // of the matrix
  uint32_t rows_[2] = {};
  int first_col_ = 0;
};

} // namespace moekern::cuda
