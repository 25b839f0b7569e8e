// Checks of the scales that go with e4m3 activations.
#pragma once

#include "src/core/tensors.h"

namespace moekern {

// How many scales each row has.
Range group_count(int first, int cols);
constexpr Range kOnePerRow = exactly(1, "the scales of a row with MOEKERN_QUANTIZATION_TOKENS,");
// Scales that are read may be either, which their shape tells.
Range group_count_or_one(const moekern_tensor &scales, int first, int cols);

Quantization read_quantization(int value, const Name &name, Quantization last);

// `count` f32 for each row of `values`.
Rows read_group_scales(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                       const Rows &values, const Range &count, Use use);

// One f32 for all of a tensor of dtype `scaled`, which must then be e4m3. Null if it is absent.
const float *read_static_scale(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                               DType scaled);

// e4m3 `values` have exactly one of the two, and others neither. `count` and `use` are those of
// `group_scales`.
std::pair<Rows, const float *>
read_scaling(TensorChecker &checker, const moekern_tensor &group_scales, const Name &group_name,
             const moekern_tensor &static_scale, const Name &static_name, const Rows &values,
             const Range &count, Use use);

} // namespace moekern
