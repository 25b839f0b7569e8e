// int4 weights with 16-bit scales: the encodings of compressed-tensors, GPTQ and AWQ.
#pragma once

#include "kernels/formats/expanded.h"

namespace moekern {

namespace layouts {
constexpr Layout kInt4{4};
} // namespace layouts

namespace packing {

constexpr uint8_t kDefaultZeroPoint = 8;

// From 2^34 on a scale would overflow where kernels raise it, as one of MXFP4 does.
constexpr uint16_t int4_scale(uint16_t bits, bool f16) {
  constexpr uint16_t kNan = 0x7FFF; // of either dtype
  const int too_large = f16 ? 0x7C00 : (127 + 34) << 7;
  return (bits & kNan) < too_large ? bits : kNan;
}

// How one of these encodings differs from that of compressed-tensors.
struct Int4Storage {
  bool inputs_first = false;
  bool words_of_outputs = false; // of its values, in the order 0, 2, 4, 6, 1, 3, 5, 7
  uint32_t zero_points_short_by = 0;
};

template <Int4Storage kStorage> class Int4Reader {
public:
  static constexpr Slice read(const SourceRow &source, int first) {
    const PackCall &call = source.call;
    const int group = source.group_of(first);
    uint32_t zero_point = kDefaultZeroPoint;
    if (call.zero_points.present()) {
      const auto word = value<uint32_t>(source, call.zero_points, source.row / 8, group);
      zero_point = share_of(word + kStorage.zero_points_short_by, source.row);
    }
    return {source.holds(first) ? codes(source, first) : zero_point * kEachCode,
            int4_scale(value<uint16_t>(source, call.scales, source.row, group),
                       call.packed.format.f16_scales),
            zero_point};
  }

  static constexpr EncodingRow row(const char *name) {
    return {.name = name,
            .layout = layouts::kInt4,
            .values = {DType::i32, kU32},
            .scales = kHalfTypes,
            .inputs = {kStorage.words_of_outputs ? 1 : 8},
            .outputs = {kStorage.words_of_outputs ? 8 : 1},
            .inputs_first = kStorage.inputs_first,
            .group = kScaleBlock,
            .any_group = true,
            .zero_points = true,
            .layout_for_e4m3 = layouts::kInt4ForE4m3};
  }

private:
  template <class T>
  static constexpr T value(const SourceRow &source, const Table &table, int output, int input) {
    return *(kStorage.inputs_first ? source.at<T>(table, input, output)
                                   : source.at<T>(table, output, input));
  }

  // A row's four bits of a word that eight rows share.
  static constexpr uint32_t share_of(uint32_t word, int row) {
    return word >> 4 * (kStorage.words_of_outputs ? row % 8 / 2 + row % 2 * 4 : row % 8) & 15U;
  }

  static constexpr uint64_t codes(const SourceRow &source, int first) {
    const auto word = [&](int output, int input) {
      return value<uint32_t>(source, source.call.values, output, input);
    };
    if (!kStorage.words_of_outputs) {
      return word(source.row, first / 8) | uint64_t{word(source.row, first / 8 + 1)} << 32U;
    }
    uint64_t codes = 0;
    for (int i = 0; i < kSliceCols; ++i) {
      codes |= uint64_t{share_of(word(source.row / 8, first + i), source.row)} << 4 * i;
    }
    return codes;
  }
};

} // namespace packing

template <> struct LayoutTraits<layouts::kInt4> {
  static constexpr LayoutRow kRow{.name = "int4", .bits = 4, .scale_cols = 32, .scale_bytes = 2};
  static constexpr Levels kLevels{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static constexpr uint8_t kZeroPoint = packing::kDefaultZeroPoint;
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_INT4> : packing::Int4Reader<packing::Int4Storage{}> {
  static constexpr EncodingRow kRow = row("INT4");
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_GPTQ>
    : packing::Int4Reader<packing::Int4Storage{.inputs_first = true,
                                               .zero_points_short_by = 0x11111111}> {
  static constexpr EncodingRow kRow = row("GPTQ");
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_GPTQ_V2>
    : packing::Int4Reader<packing::Int4Storage{.inputs_first = true}> {
  static constexpr EncodingRow kRow = row("GPTQ_V2");
};

template <>
struct EncodingTraits<MOEKERN_ENCODING_AWQ>
    : packing::Int4Reader<packing::Int4Storage{.inputs_first = true, .words_of_outputs = true}> {
  static constexpr EncodingRow kRow = row("AWQ");
};

} // namespace moekern
