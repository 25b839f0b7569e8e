// Every way of storing weights, as tables of cases.
#pragma once

#include "support/model.h"
#include "support/option_names.h"

namespace test {

constexpr bool kZeroPoints = true;
constexpr bool kSymmetric = false;

constexpr ExpertStyle mxfp4(int scale_dtype = kE8m0) {
  return {.coding = {MOEKERN_ENCODING_MXFP4, scale_dtype}};
}

constexpr ExpertStyle nvfp4(GlobalScales globals) {
  return {.coding = {.encoding = MOEKERN_ENCODING_NVFP4, .scale_dtype = kE4m3, .globals = globals}};
}

constexpr ExpertStyle int4(int encoding, int scale_dtype, size_t group, bool zero_points) {
  return {.coding = {encoding, scale_dtype, kByGroups, group, zero_points}};
}

constexpr ExpertStyle int8(int dtype, int scale_dtype, size_t group) {
  return {.coding = {.encoding = MOEKERN_ENCODING_INT8,
                     .scale_dtype = scale_dtype,
                     .group = group,
                     .is_signed = dtype == kI8}};
}

constexpr ExpertStyle gguf(int encoding) {
  return {.coding = {.encoding = encoding, .group = kWhole}};
}

constexpr ExpertStyle with_eight_bit_inputs(ExpertStyle style) {
  style.coding.eight_bit_inputs = true;
  return style;
}

constexpr ExpertStyle packed(ExpertStyle style) {
  style.coding.packs_blocks = true;
  return style;
}

constexpr ExpertStyle fp8(int quantization, Scaling scaling = Scaling::blocks,
                          int scale_dtype = kF32) {
  return {.scaling = scaling, .coding = {kScaled, scale_dtype, quantization}};
}

// A bank of scaled weights cannot be cut along H, though the matrices of a GEMM can.
constexpr ExpertStyle cut(ExpertStyle style, size_t first_channel, size_t first_input = 0) {
  style.coding.first_channel = first_channel;
  style.coding.first_input = first_input;
  return style;
}

constexpr ExpertStyle with_down(ExpertStyle style, const ExpertStyle &down) {
  style.down_coding = down.coding;
  return style;
}

constexpr ExpertStyle for_e4m3(ExpertStyle style, int quantization = kByGroups) {
  style.coding.for_e4m3 = true;
  style.coding.quantization = quantization;
  return style;
}

constexpr ExpertStyle kAwqStyle = int4(kAwq, kF16, 128, kZeroPoints);
constexpr ExpertStyle kLosslessStyle{.coding = {kLossless}}; // in bf16 alone

struct NamedStyle {
  const char *name;
  ExpertStyle style;
};

using Styles = std::vector<NamedStyle>;

inline const Styles kFp4Styles{
    {"mxfp4", mxfp4()},
    {"mxfp4 with u8 scales", mxfp4(kU8)},
    {"nvfp4", nvfp4(GlobalScales::any)},
    {"nvfp4 with global powers of two", nvfp4(GlobalScales::powers_of_two)},
    {"nvfp4 with no global scales", nvfp4(GlobalScales::none)},
};

inline const Styles kInt4Styles{
    {"int4, 32, bf16 scales", int4(kInt4, kBf16, 32, kSymmetric)},
    {"int4, 128, f16 scales, zero points", int4(kInt4, kF16, 128, kZeroPoints)},
    {"int4, whole rows, bf16 scales, zero points", int4(kInt4, kBf16, kWhole, kZeroPoints)},
    {"gptq, 128, f16 scales", int4(kGptq, kF16, 128, kSymmetric)},
    {"gptq, 64, f16 scales, zero points", int4(kGptq, kF16, 64, kZeroPoints)},
    {"gptq v2, 96, bf16 scales, zero points", int4(kGptqV2, kBf16, 96, kZeroPoints)},
    {"awq, 32, f16 scales, zero points", int4(kAwq, kF16, 32, kZeroPoints)},
    {"awq, 256, bf16 scales", int4(kAwq, kBf16, 256, kSymmetric)},
};

inline const Styles kCutInt4Styles{
    {"int4, 128 cut at 64 and 32", cut(int4(kInt4, kBf16, 128, kZeroPoints), 64, 32)},
    {"gptq, 256 cut at 128", cut(int4(kGptq, kF16, 256, kZeroPoints), 128, 128)},
    {"gptq v2, 96 cut at 32 and 64", cut(int4(kGptqV2, kF16, 96, kSymmetric), 32, 64)},
    {"awq, 128 cut at 96", cut(int4(kAwq, kBf16, 128, kZeroPoints), 96)},
};

inline const Styles kWidenedFp8Styles{
    {"widened fp8", fp8(kUnquantized)},
    {"widened fp8, e8m0 scales", fp8(kUnquantized, Scaling::blocks, kE8m0)},
    {"widened fp8, a bf16 scale per tensor", fp8(kUnquantized, Scaling::tensor, kBf16)},
    {"widened fp8, scales per channel", fp8(kUnquantized, Scaling::channels)},
    {"widened fp8, e8m0 scales per channel", fp8(kUnquantized, Scaling::channels, kE8m0)},
    {"widened fp8 cut at 64", cut(fp8(kUnquantized), 64)},
    {"widened fp8 cut at 112, f16 scales", cut(fp8(kUnquantized, Scaling::blocks, kF16), 112)},
};

inline const Styles kQuantizedFp8Styles{
    {"fp8 by tokens, scales per channel", fp8(kByTokens, Scaling::channels)},
    {"fp8 by groups, bf16 scales per channel", fp8(kByGroups, Scaling::channels, kBf16)},
    {"fp8 by tokens, bf16 scales", fp8(kByTokens, Scaling::blocks, kBf16)},
    {"fp8 by powers of two, e8m0 scales", fp8(kByPowers, Scaling::blocks, kE8m0)},
    {"fp8 by powers of two, an f16 scale per tensor", fp8(kByPowers, Scaling::tensor, kF16)},
    {"fp8 cut at 64", cut(fp8(kByGroups), 64)},
    {"fp8 cut at 16, by tokens", cut(fp8(kByTokens), 16)},
    {"fp8 cut at 112, by powers of two", cut(fp8(kByPowers, Scaling::blocks, kE8m0), 112)},
};

// Four-bit weights that are packed for e4m3 activations: one for each kind of loop, and the rest.
inline const Styles kExpandedLayoutStyles{
    {"mxfp4 for e4m3", for_e4m3(mxfp4())},
    {"int4 for e4m3, 128, bf16 scales", for_e4m3(int4(kInt4, kBf16, 128, kSymmetric))},
    {"awq for e4m3, 128, f16 scales, zero points", for_e4m3(kAwqStyle)},
    {"int4 for e4m3, 32, bf16 scales", for_e4m3(int4(kInt4, kBf16, 32, kSymmetric))},
};

inline const Styles kOtherExpandedStyles{
    {"mxfp4 for e4m3 by tokens, u8 scales", for_e4m3(mxfp4(kU8), kByTokens)},
    {"mxfp4 for e4m3 by powers of two", for_e4m3(mxfp4(), kByPowers)},
    {"int4 for e4m3 by tokens, whole rows, bf16 scales, zero points",
     for_e4m3(int4(kInt4, kBf16, kWhole, kZeroPoints), kByTokens)},
    {"gptq for e4m3, whole rows, f16 scales", for_e4m3(int4(kGptq, kF16, kWhole, kSymmetric))},
    {"gptq for e4m3, 64, f16 scales, zero points", for_e4m3(int4(kGptq, kF16, 64, kZeroPoints))},
    {"gptq v2 for e4m3 by powers of two, 96, bf16 scales, zero points",
     for_e4m3(int4(kGptqV2, kBf16, 96, kZeroPoints), kByPowers)},
    {"awq for e4m3 by tokens, 32, f16 scales, zero points",
     for_e4m3(int4(kAwq, kF16, 32, kZeroPoints), kByTokens)},
    {"int4 for e4m3, 128 cut at 64 and 32",
     for_e4m3(cut(int4(kInt4, kBf16, 128, kZeroPoints), 64, 32))},
    {"gptq for e4m3, 256 cut at 128", for_e4m3(cut(int4(kGptq, kF16, 256, kZeroPoints), 128, 128))},
};

inline const Styles kMxfp8Styles{{"mxfp8", {.coding = {MOEKERN_ENCODING_MXFP8, kE8m0}}}};

inline const Styles kIntegerBlockStyles = [] {
  Styles styles{{"int8, f32 scales per channel", int8(kI8, kF32, kWhole)},
                {"int8, 96, bf16 scales", int8(kI8, kBf16, 96)},
                {"unsigned int8, 128, f16 scales", int8(kU8, kF16, 128)}};
  for (const GgufType &type : gguf_types()) {
    styles.push_back({type.name, gguf(type.encoding)});
  }
  return styles;
}();

inline const Styles kPackedBlockStyles = [] {
  Styles styles;
  for (const auto &[name, style] : kIntegerBlockStyles) {
    if (style.coding.encoding != MOEKERN_ENCODING_GGUF_Q2_K) {
      styles.push_back({name, packed(style)});
    }
  }
  return styles;
}();

// One of each layout and type of activations, but for those above.
inline const Styles kLayoutStyles{
    {"plain", {}},
    {"fp8", fp8(kByGroups)},
    {"widened fp8", fp8(kUnquantized)},
    {"mxfp4", mxfp4()},
    {"nvfp4", nvfp4(GlobalScales::any)},
    {"awq", kAwqStyle},
};

// Cases take layouts in turn, and every other one is padded.
constexpr Layout layout_in_turn(size_t turn) {
  constexpr Layout kLayouts[]{Layout::gate_first, Layout::interleaved, Layout::separate,
                              Layout::up_first, Layout::interleaved};
  return kLayouts[turn % std::size(kLayouts)];
}

} // namespace test
