#include "src/api/workspace.h"
#include "src/arguments/alignment.h"
#include "src/arguments/matrices.h"
#include "src/arguments/scales.h"
#include "src/core/edge.h"
#include "src/core/structs.h"

#include <tuple>

namespace moekern {
namespace {

GemmCall read_call(TensorChecker &checker, const moekern_gemm_args *source) {
  const moekern_gemm_args args = read_struct(source, kArgs);
  GemmCall call;
  call.routes_per_row = check_count_or(1, args.routes_per_row, kArgs / "routes_per_row", kTopK);
  read_projection(checker, args, {}, call);
  call.alignment = check_alignment(checker, read_struct(args.alignment, kArgs / "alignment"),
                                   kArgs / "alignment", 0, kRead);

  const Matrix &matrix = call.matrix;
  const DTypes plain = activation_dtypes(matrix);
  call.input = checker.rows(args.input, kArgs / "input", input_dtypes(matrix, plain),
                            {0, kRoutes.high / call.routes_per_row, "routes / routes_per_row"},
                            exactly(matrix.cols, "the matrix's input count"), kReadWide);
  if (is_expanded(matrix.format.layout) && call.input.dtype != DType::e4m3) {
    refuse({kArgs / "input" / "dtype", " is ", args.input.dtype, " (", call.input.dtype,
            "), but must be e4m3, which ", kArgs / "matrix", " is packed for"});
  }
  checker.check_supported(matrix, kArgs / "matrix", type_of(call.input));
  std::tie(call.input_scales, call.input_scale) = read_scaling(
      checker, args.input_scales, kArgs / "input_scales", args.input_scale, kArgs / "input_scale",
      call.input, group_count_or_one(args.input_scales, matrix.first_col, matrix.cols), kRead);
  if (present(args.route_weights)) {
    call.route_weights = checker.rows(args.route_weights, kArgs / "route_weights", {DType::f32},
                                      exactly(call.input.rows, "the input's row count"),
                                      exactly(call.routes_per_row, "routes_per_row"), kRead);
  }

  constexpr Name kWeightOrder = kArgs / "weight_order";
  call.weighs_after_bias = check_enum(args.weight_order, kWeightOrder, MOEKERN_WEIGHT_AFTER_BIAS,
                                      "MOEKERN_WEIGHT_*") == MOEKERN_WEIGHT_AFTER_BIAS;
  if (!call.route_weights.present() || call.activation.present()) {
    check_zero(args.weight_order, kWeightOrder,
               "without args.route_weights, and with an activation");
  }

  const bool may_quantize = call.input.dtype == DType::e4m3 && call.activation.present();
  call.output = checker.rows(
      args.output, kArgs / "output", may_quantize ? plain.with(DType::e4m3) : plain,
      exactly(call.input.rows * call.routes_per_row, "the input's rows times routes_per_row,"),
      exactly(matrix.rows, "the matrix's output count"), kWriteWide);
  std::tie(call.output_scales, call.output_scale) = read_scaling(
      checker, args.output_scales, kArgs / "output_scales", args.output_scale,
      kArgs / "output_scale", call.output, group_count(matrix.first_row, matrix.rows), kWrite);
  constexpr Name kQuantization = kArgs / "quantization";
  if (!call.output_scales.present()) {
    check_zero(args.quantization, kQuantization, "unless args.output_scales is given");
  }
  call.quantization =
      read_quantization(args.quantization, kQuantization, Quantization::power_of_two);
  return call;
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_gemm_scratch_size(moekern_context context,
                                                        const moekern_gemm_args *args,
                                                        size_t *bytes, moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(bytes, "bytes");
    TensorChecker checker(*owner->backend, Reading::shapes_only);
    const GemmCall call = read_call(checker, args);
    *bytes = call.output.rows == 0 ? 0 : owner->backend->gemm_scratch_bytes(call);
  });
}

MOEKERN_EXPORT moekern_status moekern_gemm(moekern_workspace workspace,
                                           const moekern_gemm_args *args, void *stream,
                                           moekern_error *error) {
  return guarded(error, [&] {
    const auto space = find<Workspace>(workspace);
    space->context().check_stream(stream);
    Backend &backend = *space->context().backend;
    TensorChecker checker(backend);
    const GemmCall call = read_call(checker, args);
    if (call.output.rows == 0 || call.alignment.sorted_length == 0) {
      return;
    }
    space->use(checker.footprint(), backend.gemm_scratch_bytes(call), "moekern_gemm_scratch_size",
               stream, [&](const Resources &resources) { backend.gemm(call, resources); });
  });
}
