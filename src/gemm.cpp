#include "src/edge.h"
#include "src/recipes.h"
#include "src/structs.h"
#include "src/workspace.h"

namespace moekern {
namespace {

// A tensor has scales exactly if it is e4m3.
Rows read_scales(TensorChecker &checker, const moekern_tensor &view, const Name &name,
                 const Rows &values, Use use) {
  if (values.dtype == DType::e4m3) {
    return checker.scales(view, name, values, use);
  }
  check_absent(view, name, "unless the tensor that it scales is e4m3");
  return {};
}

GemmCall read_call(TensorChecker &checker, const moekern_gemm_args *source) {
  const Name name = "args";
  const moekern_gemm_args args = read_struct(source, name);

  GemmCall call;
  call.routes_per_row = check_count_or(1, args.routes_per_row, name / "routes_per_row", kTopK);
  call.matrix = read_matrix(checker, args.matrix, name / "matrix", {});
  if (args.up != nullptr) {
    call.up = read_matrix(checker, args.up, name / "up", like_gate(call.matrix));
    call.activation.function = Function::silu;
  }
  call.alignment = check_alignment(checker, read_struct(args.alignment, name / "alignment"),
                                   name / "alignment", 0, kRead);

  call.input = checker.rows(args.input, name / "input", {call.matrix.dtype},
                            {0, kRoutes.high / call.routes_per_row, "routes / routes_per_row"},
                            exactly(call.matrix.cols, "the matrix's input count"), kReadWide);
  call.input_scales =
      read_scales(checker, args.input_scales, name / "input_scales", call.input, kRead);

  const DType plain = activation_dtype(call.matrix);
  const bool may_quantize = call.up.dtype == DType::e4m3;
  call.output = checker.rows(
      args.output, name / "output", may_quantize ? DTypes{plain, DType::e4m3} : DTypes{plain},
      exactly(call.input.rows * call.routes_per_row, "the input's rows times routes_per_row,"),
      exactly(call.matrix.rows, "the matrix's output count"), kWriteWide);
  call.output_scales =
      read_scales(checker, args.output_scales, name / "output_scales", call.output, kWrite);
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
