// The three things that are settled for each matrix when it is read: its encoding, its layout, and
// the format of the activations that it multiplies. table.h has the encodings and layouts.
#pragma once

#include "kernels/views.h"

namespace moekern {

// Channels that share an fp8 scale, in weights (both ways) and in activations.
constexpr int kScaleBlock = 128;

// How a checkpoint stores a matrix: a MOEKERN_ENCODING_*.
enum class Encoding : uint8_t {};

// How kernels read a matrix. Several encodings may be packed into one layout.
enum class Layout : uint8_t {};

namespace layouts {
constexpr Layout kPlain{0};
constexpr Layout kE4m3{3};
constexpr Layout kFirstOfBlocks{12};
} // namespace layouts

// Whether each row has its own scales and lies in place.
constexpr bool is_blocks(Layout layout) { return layout >= layouts::kFirstOfBlocks; }

// A layout, with the choices that it leaves to each matrix.
struct Format {
  Layout layout = layouts::kPlain;
  bool coarse = false;      // no group of scales ends within 128 columns
  bool zero_points = false; // with int8: the values are unsigned
  bool f16_scales = false;  // else those of two bytes are bf16

  constexpr bool operator==(const Format &) const = default;
};

enum class ActivationType : uint8_t {
  floats, // unquantised, in the call's own dtype
  e4m3,
};
constexpr int kActivationTypes = 2;

constexpr const char *name_of(ActivationType type) {
  switch (type) {
  case ActivationType::floats:
    break;
  case ActivationType::e4m3:
    return "e4m3";
  }
  return "unquantised";
}

constexpr DType dtype_of(ActivationType type, DType floats) {
  switch (type) {
  case ActivationType::floats:
    break;
  case ActivationType::e4m3:
    return DType::e4m3;
  }
  return floats;
}

constexpr ActivationType type_of(const Rows &activations) {
  return activations.dtype == DType::e4m3 ? ActivationType::e4m3 : ActivationType::floats;
}

// Which values of a row share a scale, and how it is rounded.
enum class Quantization : uint8_t {
  groups = MOEKERN_QUANTIZATION_GROUPS,
  power_of_two = MOEKERN_QUANTIZATION_POWER_OF_TWO,
  tokens = MOEKERN_QUANTIZATION_TOKENS,
  none = MOEKERN_QUANTIZATION_NONE,
};

constexpr int scales_per_row(Quantization quantization, int cols) {
  return quantization == Quantization::tokens ? 1 : ceil_div(cols, kScaleBlock);
}

struct ActivationFormat {
  ActivationType type = ActivationType::floats;
  Quantization quantization = Quantization::none;
  const float *static_scale = nullptr; // takes the place of the scales that those would give

  constexpr bool quantized() const { return type != ActivationType::floats; }
  constexpr bool operator==(const ActivationFormat &) const = default;
};

// The loop along K that a pair of weights and activations needs.
enum class Mainloop : uint8_t {
  plain,      // both are floats
  e4m3,       // both are e4m3, and sums are scaled block by block
  dequantize, // the weights are first turned into the activations' 16 bits
  expand,     // four-bit weights are first turned into e4m3, and then go the way of those
  blocks,     // as dequantize, from int8, MXFP8 or GGUF's types
};

constexpr ActivationType activations_of(Mainloop mainloop) {
  switch (mainloop) {
  case Mainloop::plain:
  case Mainloop::dequantize:
  case Mainloop::blocks:
    break;
  case Mainloop::e4m3:
  case Mainloop::expand:
    return ActivationType::e4m3;
  }
  return ActivationType::floats;
}

constexpr Mainloop mainloop_of(Layout layout, ActivationType activations) {
  switch (activations) {
  case ActivationType::floats:
    break;
  case ActivationType::e4m3:
    return layout == layouts::kE4m3 ? Mainloop::e4m3 : Mainloop::expand;
  }
  if (is_blocks(layout)) {
    return Mainloop::blocks;
  }
  return layout == layouts::kPlain ? Mainloop::plain : Mainloop::dequantize;
}

} // namespace moekern
