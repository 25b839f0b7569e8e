// Turns int8 and GGUF weights into the layouts of block_panels.h, on the CPU and the GPU alike.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/formats/packing.h"

#include <cmath>

namespace moekern::packing {

// One step of one row. Past the row's end its scales are zero.
struct DecodedStep {
  uint32_t codes[kStepCols / 4] = {}; // a byte each
  float scales[kSlices] = {};
  float minimums[kSlices] = {};
};

// The `block` of integer_blocks.h. It keeps what falls into the step.
template <int kGroup> struct StepBlock {
  using Words = std::array<uint32_t, 4>;

  DecodedStep &step;
  const uint8_t *bytes;
  int first_col; // of a short block in the step
  int wanted;    // of a long block's steps
  float scale_apart;
  uint32_t signs;

  constexpr Words words(int offset) const {
    Words words{};
    MOEKERN_UNROLL
    for (int i = 0; i < 16; ++i) {
      words[i / 4] |= uint32_t{bytes[offset + i]} << i % 4 * 8;
    }
    return words;
  }
  constexpr Words codes(int offset) const { return words(offset); }
  static constexpr uint32_t bits_of_columns(uint32_t word, int col) { return word >> col & 15U; }
  static constexpr float half(uint32_t word) { return widen_f16<float>(word << 16U); }
  static constexpr float times_byte(float scale, uint32_t word, int index, int zero) {
    return scale * static_cast<float>(static_cast<int>(byte_of(word, index)) - zero);
  }
  constexpr float given_scale() const { return scale_apart; }
  constexpr uint32_t sign_bits() const { return signs; }

  template <CodeTable kTable> static constexpr uint32_t look_up(uint32_t codes) {
    constexpr auto kHalves = std::bit_cast<std::array<uint64_t, 2>>(kTable);
    constexpr uint64_t kLow = kHalves[0];
    constexpr uint64_t kHigh = kHalves[1];
    uint32_t levels = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t code = byte_of(codes, i);
      levels |= (((code < 8 ? kLow : kHigh) >> code % 8 * 8) & 0xFFU) << 8 * i;
    }
    return levels;
  }

  constexpr void set_codes(int col, uint32_t word) { keep(step.codes, col, 4, word); }
  constexpr void set_scale(int index, float scale) {
    keep(step.scales, index * kGroup, kGroup, scale);
  }
  constexpr void set_minimum(int index, float minimum) {
    keep(step.minimums, index * kGroup, kGroup, minimum);
  }

private:
  // For so many columns of the block. No place depends on a variable, so all can be registers.
  template <class T, int kCount>
  constexpr void keep(T (&places)[kCount], int col, int cols, T value) const {
    constexpr int kPlaceCols = kStepCols / kCount;
    if (col / kStepCols == wanted) {
      MOEKERN_UNROLL
      for (int done = 0; done < cols; done += kPlaceCols) {
        places[(first_col + col + done) % kStepCols / kPlaceCols] = value;
      }
    }
  }
};

// A group of a row, as the record has it.
struct PackedGroup {
  static constexpr uint32_t kNan = 0x7FFF;

  uint32_t scale = kNan;
  uint32_t factor = 0;
  uint32_t rest = 0;
  uint32_t zero = 0;
};

constexpr uint32_t nearest_bf16(float value) {
  return round_bits(std::bit_cast<uint32_t>(value), 16) & 0xFFFFU;
}

constexpr float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

// The scale is rounded down, and the factor makes up for that.
constexpr PackedGroup fit_group(BlockPanels panels, float scale) {
  const uint32_t step = panels.has_nibbles() ? 1 : 2;
  const float raised = scale * panels.raise();
  const float unit = panels.factor(step) - panels.factor(0);
  const uint32_t low = std::bit_cast<uint32_t>(raised / (panels.factor(0) - unit / 2)) >> 16U;
  const float units = (raised / from_bf16(low) - panels.factor(0)) / unit + 0.5F;
  const uint32_t factor =
      std::min(units >= 1 ? step * static_cast<uint32_t>(units) : 0U, 16 - step);
  return {panels.has_nibbles()
              ? low
              : (low & ~BlockPanels::kSpareBits) | factor << BlockPanels::kSpareShift,
          factor};
}

// It tries every zero for the least error at the weights nearest to 0, and then every factor.
constexpr PackedGroup fit_group(BlockPanels panels, float scale, float minimum) {
  constexpr float kScaleError = 0x1p-12F; // that is likely
  const auto square = [](float value) { return value * value; };
  const uint32_t top = (1U << panels.bits) - 1;
  const float size = scale != 0 ? scale : minimum != 0 ? minimum : 1.0F; // keeps squares in range
  const float crossing = -minimum / size;
  const float pivot = std::clamp(crossing, 0.0F, static_cast<float>(top));
  PackedGroup best;
  float least = FLT_MAX;
  for (uint32_t nibble = 0; nibble < 16; ++nibble) {
    const auto zero = static_cast<float>(panels.zero(nibble));
    const float rest = minimum + zero * scale;
    const float error = square((from_bf16(nearest_bf16(rest)) - rest) / size) +
                        square((zero - pivot) * kScaleError);
    if (error < least) {
      least = error;
      best.rest = nearest_bf16(rest);
      best.zero = nibble;
    }
  }
  const uint32_t farthest = std::max(panels.zero(best.zero), top - panels.zero(best.zero));
  least = FLT_MAX;
  for (uint32_t nibble = 0; nibble < 16; ++nibble) {
    const uint32_t factor = 16 + nibble;
    const float wanted = scale * panels.raise() / panels.factor(nibble);
    const float error =
        square((from_bf16(nearest_bf16(wanted)) - wanted) / size * panels.factor(nibble));
    if (farthest * (factor / (factor & (0 - factor))) <= 256 && error < least) {
      least = error;
      best.scale = nearest_bf16(wanted);
      best.factor = nibble;
    }
  }
  return best;
}

// Like a LinePacker, for any encoding that is packed into this layout.
template <Layout kLayout> class BlockPacker {
public:
  constexpr BlockPacker() = default;
  constexpr BlockPacker(const PackCall & /*call*/, int expert, int line)
      : expert_(expert), line_(line) {}

  template <class Store>
  MOEKERN_DECODER void write(const PackCall &call, int step, Store store) const {
    constexpr BlockPanels kPanels = block_panels(kLayout);
    constexpr int kGroups = kPanels.groups();
    constexpr int kLineLanes = kLanes / kLines;
    uint32_t halves[kPanels.halves()] = {};
    uint32_t nibbles = 0;
    uint32_t values[kLineLanes][kSlices] = {};
    uint32_t planes[kLineLanes][kSlices] = {};
    for (int row = 0; row < 2; ++row) {
      const DecodedStep decoded = decode(
          {call, expert_, line_ / kLines * kPanelRows + line_ % kLines + row * kLines}, step);
      MOEKERN_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const int slice = group * kPanels.group() / kSliceCols;
        const PackedGroup fitted = fit(decoded.scales[slice], decoded.minimums[slice]);
        halves[group] |= fitted.scale << 16 * row;
        nibbles |= fitted.factor << (16 * row + 4 * group);
        if constexpr (kPanels.has_rests()) {
          halves[kGroups + group] |= fitted.rest << 16 * row;
          nibbles |= fitted.zero << (16 * row + 4 * (kGroups + group));
        }
      }
      MOEKERN_UNROLL
      for (int i = 0; i < kLineLanes * kSlices; ++i) {
        const int lane = i / kSlices;
        const int slice = i % kSlices;
        const uint32_t codes = lane_codes(decoded, lane, slice) << kPanels.code_shift(row);
        values[lane][slice] |= codes & BlockPanels::value_mask(row);
        planes[lane][kPanels.plane_word(slice)] |=
            std::rotl(codes & ~BlockPanels::value_mask(row), kPanels.plane_turn(slice));
      }
    }

    const Matrix &packed = call.packed;
    char *record = static_cast<char *>(const_cast<void *>(packed.data)) +
                   expert_ * packed.expert_stride + line_ / kLines * packed.row_stride +
                   four_bit_offset({kLayout}, step);
    const auto store_words = [&](int offset, int index, const uint32_t *words, int count) {
      MOEKERN_UNROLL
      for (int i = 0; i < count; ++i) {
        store(record + offset + int64_t{index * count + i} * kWordBytes, words[i]);
      }
    };
    store_words(0, line_ % kLines, halves, kPanels.halves());
    store_words(kPanels.nibbles_offset(), line_ % kLines, &nibbles, kPanels.has_nibbles() ? 1 : 0);
    MOEKERN_UNROLL
    for (int lane = 0; lane < kLineLanes; ++lane) {
      const int index = line_ % kLines * kLineLanes + lane;
      store_words(kPanels.plane_offset(), index, planes[lane], kPanels.plane_words());
      store_words(kPanels.record_bytes(), index, values[lane], kSlices);
    }
  }

private:
  static constexpr PackedGroup fit(float scale, float minimum) {
    constexpr BlockPanels kPanels = block_panels(kLayout);
    const bool in_range = scale > -kPanels.limit() && scale < kPanels.limit() &&
                          minimum >= -FLT_MAX && minimum <= FLT_MAX; // false for NaN
    if (!in_range) {
      return {};
    }
    return kPanels.has_rests() ? fit_group(kPanels, scale, minimum) : fit_group(kPanels, scale);
  }

  static constexpr uint32_t lane_codes(const DecodedStep &step, int lane, int slice) {
    const uint32_t first = step.codes[4 * slice + lane / 2] >> lane % 2 * 16;
    const uint32_t second = step.codes[4 * slice + 2 + lane / 2] >> lane % 2 * 16;
    return byte_of(first, 0) | byte_of(second, 0) << 8U | byte_of(first, 1) << 16U |
           byte_of(second, 1) << 24U;
  }

  template <int kIndex = 0>
  MOEKERN_DECODER static DecodedStep decode(const SourceRow &source, int step) {
    if constexpr (kIndex == kEncodings) {
      return {};
    } else {
      constexpr EncodingRow kRow = EncodingTraits<kIndex>::kRow;
      if constexpr (kRow.optional_layout == kLayout) {
        if (source.call.encoding == Encoding{kIndex}) {
          return decode_as<LayoutTraits<kRow.layout>, !kRow.scales.empty()>(source, step);
        }
      }
      return decode<kIndex + 1>(source, step);
    }
  }

  // With this layout's zero, or with minimums if it has rests.
  template <class Traits, bool kScalesApart>
  MOEKERN_DECODER static DecodedStep decode_as(const SourceRow &source, int step) {
    constexpr IntegerBlocks kBlocks = Traits::kRow.blocks;
    constexpr BlockPanels kPanels = block_panels(kLayout);
    const PackCall &call = source.call;
    DecodedStep decoded;
    MOEKERN_UNROLL
    for (int done = 0; done < kStepCols; done += kBlocks.cols) {
      if (const int col = step * kStepCols + done; source.holds(col)) {
        StepBlock<kBlocks.group> block{
            decoded,
            source.at<uint8_t>(call.values, source.row, col / kBlocks.cols * kBlocks.bytes),
            done,
            col % kBlocks.cols / kStepCols,
            kScalesApart ? scale_apart(source, col) : 0.0F,
            call.values.dtype == DType::u8 ? 0 : 0x80808080U};
        Traits::decode(block);
      }
    }
    if constexpr (!kPanels.has_rests()) {
      MOEKERN_UNROLL
      for (int i = 0; i < kStepCols / 4; ++i) { // a scale of 0 may become the least one
        const uint32_t offsets = decoded.codes[i] - kBlocks.zero * 0x01010101U;
        decoded.codes[i] =
            kPanels.zero(0) * 0x01010101U + (decoded.scales[i / 4] != 0 ? offsets : 0);
      }
    } else if constexpr (!kBlocks.minimums) {
      MOEKERN_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        decoded.minimums[slice] = -kBlocks.zero * decoded.scales[slice];
      }
    }
    return decoded;
  }

  static constexpr float scale_apart(const SourceRow &source, int col) {
    const Table &scales = source.call.scales;
    if (scales.dtype == DType::f32) {
      return *source.at<float>(scales, source.row, source.group_of(col));
    }
    const uint32_t bits = *source.at<uint16_t>(scales, source.row, source.group_of(col));
    return scales.dtype == DType::f16 ? widen_f16<float>(bits << 16U) : from_bf16(bits);
  }

  int expert_ = 0;
  int line_ = 0;
};

} // namespace moekern::packing
