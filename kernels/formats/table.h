// The table of weight formats. Each family below adds its encodings and layouts, as traits.h says.
// Both are numbered from 0 with no gaps, and the layouts that are read as blocks come last.
#pragma once

#include "kernels/formats/expanded.h"
#include "kernels/formats/fp4.h"
#include "kernels/formats/fp8.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/integer_blocks.h"
#include "kernels/formats/lossless.h"
#include "kernels/formats/plain.h"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace moekern {

template <int kIndex> using LayoutAt = LayoutTraits<static_cast<Layout>(kIndex)>;

template <template <int> class Traits, class Row, int... kFound> constexpr auto collect_rows() {
  if constexpr (requires { Traits<sizeof...(kFound)>::kRow; }) {
    return collect_rows<Traits, Row, kFound..., sizeof...(kFound)>();
  } else {
    return std::array<Row, sizeof...(kFound)>{Traits<kFound>::kRow...};
  }
}

inline constexpr auto kEncodingRows = collect_rows<EncodingTraits, EncodingRow>();
inline constexpr auto kLayoutRows = collect_rows<LayoutAt, LayoutRow>();
constexpr int kEncodings = kEncodingRows.size();
constexpr int kLayouts = kLayoutRows.size();

static_assert(std::ranges::all_of(kEncodingRows,
                                  [](const EncodingRow &row) {
                                    return row.layout < Layout{kLayouts};
                                  }),
              "the layouts' numbers have a gap");
static_assert(kLayouts <= 32, "a set of layouts is one word");

// These two are for the host.
constexpr const EncodingRow &row_of(Encoding encoding) {
  return kEncodingRows[static_cast<size_t>(encoding)];
}
constexpr const LayoutRow &row_of(Layout layout) {
  return kLayoutRows[static_cast<size_t>(layout)];
}

// A bit for each layout, which a kernel can test without reading the table. `test` takes a layout
// or its row.
template <class Test> consteval uint32_t layouts_where(Test test) {
  uint32_t set = 0;
  for (int index = 0; index < kLayouts; ++index) {
    if constexpr (std::is_invocable_v<Test, Layout>) {
      set |= uint32_t{test(static_cast<Layout>(index))} << index;
    } else {
      set |= uint32_t{test(kLayoutRows[index])} << index;
    }
  }
  return set;
}

static_assert(layouts_where([](const LayoutRow &row) {
                return !row.packed() && row.scale_cols > 0;
              }) == (1U << kLayouts) - (1U << static_cast<unsigned>(layouts::kFirstOfBlocks)),
              "the layouts of blocks must be the last");

constexpr bool is_among(Layout layout, uint32_t set) {
  return (set >> static_cast<unsigned>(layout) & 1U) != 0;
}

constexpr bool is_packed(Layout layout) {
  constexpr uint32_t kPacked = layouts_where([](const LayoutRow &row) { return row.packed(); });
  return is_among(layout, kPacked);
}

constexpr bool is_four_bit(Layout layout) {
  constexpr uint32_t kFourBit = layouts_where([](const LayoutRow &row) { return row.bits == 4; });
  return is_among(layout, kFourBit) && !is_block_panels(layout);
}

// Whether it is packed for e4m3 activations, and so takes no others.
constexpr bool is_expanded(Layout layout) {
  constexpr uint32_t kExpanded = layouts_where(
      [](const LayoutRow &row) { return row.packed() && row.quantized == ActivationType::e4m3; });
  return is_among(layout, kExpanded);
}

} // namespace moekern
