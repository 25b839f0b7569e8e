// What a family of formats supplies to the table.
#pragma once

#include "kernels/calls.h"
#include "kernels/formats/panels.h"

#include <numeric>

namespace moekern {

// A weight is scale * (code - zero) + minimum, with a scale and a minimum for each group.
struct IntegerBlocks {
  int cols = 0;
  int bytes = 0;
  int group = 32;
  int largest = 0; // of the codes
  int zero = 0;    // 0 if there are minimums
  bool minimums = false;

  constexpr bool present() const { return cols > 0; }
  // That all blocks of a tensor have, if its first is aligned to 16 bytes.
  constexpr int alignment() const { return std::gcd(bytes, 16); }
};

struct LayoutRow {
  const char *name;
  // What its activations become if a bank quantises them; `floats` if none may.
  ActivationType quantized = ActivationType::floats;
  // A packed layout has the panels of panels.h, with so many bits for each weight. Any other is
  // read where the checkpoint has it, and leaves this zero.
  int bits = 0;
  // Each row has a scale for each `scale_cols` columns, which in panels takes `scale_bytes`.
  int scale_cols = 0;
  int scale_bytes = 0;
  packing::CodeOrder order = packing::CodeOrder::int4;
  IntegerBlocks blocks{};

  constexpr bool packed() const { return bits > 0; }
};

// A specialisation has the layout's kRow, and tells the CPU what its weights are:
//   four-bit    kLevels, the number that each code stands for. Scales of one byte also have
//               scale(byte). Those of two are bf16 or f16, and kZeroPoint is for want of others.
//               Those of expanded.h and block_panels.h have nothing more: the CPU has readers.
//   blocks      decode(block), as integer_blocks.h describes.
//   others      widen<Isa>(row, channel, part): vector `part` of the 16 values from `channel` on,
//               before the matrix's scales.
template <Layout kLayout> struct LayoutTraits;

using Levels = std::array<float, 16>;

// So many channels take so many elements of a tensor.
struct Density {
  int channels = 1;
  int elements = 1;

  constexpr bool operator==(const Density &) const = default;
};

// The tensors of an encoding, as moekern_matrix has them.
struct EncodingRow {
  const char *name; // after MOEKERN_ENCODING_
  Layout layout;
  DTypes values;
  DTypes scales{}; // empty if it has none apart from its values
  Density inputs{};
  // The rest is for encodings whose rows have scales of their own.
  Density outputs{};
  bool inputs_first = false; // its tensors are [K, N]
  int group = 0;             // the columns of a scale, if block_cols is 0
  bool any_group = false;    // block_cols may say otherwise, and if it is packed first_col too
  bool zero_points = false;  // it may have them
  bool global_scales = false;
  Layout layout_for_e4m3 = layouts::kPlain; // if it can be packed for such activations
  Layout optional_layout = layouts::kPlain; // if it runs in place, but can be packed too

  constexpr Layout packed_layout() const {
    return optional_layout != layouts::kPlain ? optional_layout : layout;
  }
};

// A specialisation has the encoding's kRow. If that is packed as four-bit, read(source, first)
// gives the Slice from column `first` on. Past the row's end its weights must be zero.
template <int kEncoding> struct EncodingTraits;

// One output of one expert, where the checkpoint keeps it.
struct SourceRow {
  const PackCall &call;
  int expert;
  int row;

  template <class T> constexpr const T *at(const Table &table, int major, int minor) const {
    return static_cast<const T *>(table.data) + table.index(expert, major) + minor;
  }
  constexpr bool holds(int col) const { return col < call.packed.cols; }
  // Past the end, that of the last column.
  constexpr int group_of(int col) const {
    return (call.first_col + (holds(col) ? col : call.packed.cols - 1)) / call.group;
  }
};

} // namespace moekern
