#include "src/arguments/scales.h"

namespace moekern {
namespace {

void check_scalable(const moekern_tensor &scale, const Name &name, DType scaled) {
  if (scaled != DType::e4m3) {
    check_absent(scale, name, "unless what it scales is e4m3");
  }
}

} // namespace

Range group_count(int first, int cols) {
  return exactly(ceil_div(first + cols, kScaleBlock), "the count of 128-wide groups");
}

Range group_count_or_one(const moekern_tensor &scales, int first, int cols) {
  return exactly(scales.shape[1] == 1 ? 1 : group_count(first, cols).low,
                 "1 or the count of 128-wide groups");
}

Quantization read_quantization(int value, const Name &name, Quantization last) {
  return static_cast<Quantization>(
      check_enum(value, name, static_cast<int>(last), "the MOEKERN_QUANTIZATION_* that apply"));
}

Rows read_group_scales(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                       const Rows &values, const Range &count, Use use) {
  return checker.rows(view, name, {DType::f32},
                      exactly(values.rows, "the scaled tensor's row count"), count, use);
}

const float *read_static_scale(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                               DType scaled) {
  check_scalable(view, name, scaled);
  return checker.optional_floats(view, name, exactly(1, "the length of a static scale,"));
}

std::pair<Rows, const float *>
read_scaling(TensorChecker &checker, const moekern_tensor &group_scales, const Name &group_name,
             const moekern_tensor &static_scale, const Name &static_name, const Rows &values,
             const Range &count, Use use) {
  check_scalable(group_scales, group_name, values.dtype);
  if (values.dtype == DType::e4m3 && !present(static_scale)) {
    check_present(group_scales, group_name, "for e4m3 values that have no static scale");
    return {read_group_scales(checker, group_scales, group_name, values, count, use), nullptr};
  }
  check_absent(group_scales, group_name, "when a static scale is given");
  return {{}, read_static_scale(checker, static_scale, static_name, values.dtype)};
}

} // namespace moekern
