// Unquantised weights.
#pragma once

#include "kernels/formats/traits.h"

namespace moekern {

template <> struct LayoutTraits<layouts::kPlain> { static constexpr LayoutRow kRow{"plain"}; };

template <> struct EncodingTraits<MOEKERN_ENCODING_PLAIN> {
  static constexpr EncodingRow kRow{"PLAIN", layouts::kPlain, kFloatTypes};
};

} // namespace moekern
