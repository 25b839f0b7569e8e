// Checks of the scales that go with e4m3 activations.
#pragma once

#include "src/tensors.h"

namespace moekern {

// One f32 for each kScaleBlock values of each row of `values`.
Rows read_group_scales(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                       const Rows &values, Use use);

// One f32 for all of a tensor of dtype `scaled`, which must then be e4m3. Null if it is absent.
const float *read_static_scale(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                               DType scaled);

// e4m3 `values` have exactly one of the two, and others neither. `use` is that of `group_scales`.
std::pair<Rows, const float *> read_scaling(TensorChecker &checker,
                                            const moekern_tensor &group_scales,
                                            const Name &group_name,
                                            const moekern_tensor &static_scale,
                                            const Name &static_name, const Rows &values, Use use);

} // namespace moekern
