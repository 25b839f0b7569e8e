#include "src/api/stage.h"
#include "src/arguments/matrices.h"
#include "src/arguments/scales.h"

namespace moekern {
namespace {

PositionScaling read_position_scaling(TensorChecker &checker, const moekern_linear_args &args,
                                      const Range &tokens, int outputs) {
  constexpr Name kColumns = kArgs / "scaled_columns";
  constexpr Name kPeriod = kArgs / "position_period";
  constexpr Name kScale = kArgs / "position_scale";
  if (!present(args.positions)) {
    const char *reason = "unless args.positions is given";
    check_zero(args.scaled_columns, kColumns, reason);
    check_zero(args.position_period, kPeriod, reason);
    check_zero(args.position_scale, kScale, reason);
    return {};
  }
  return {checker.column(args.positions, kArgs / "positions", kIdTypes, tokens, kRead),
          check_count(args.scaled_columns, kColumns, {1, outputs, "the matrix's output count"}),
          check_count(args.position_period, kPeriod, {1, INT32_MAX, "positions"}),
          check_finite(args.position_scale, kScale)};
}

void linear(Backend &backend, TensorChecker &checker, const moekern_linear_args &args,
            void *stream) {
  LinearCall call;
  read_projection(checker, args, kLinearRule, call);
  call.input =
      checker.rows(args.input, kArgs / "input",
                   call.matrix.dtype == DType::e4m3 ? DTypes{DType::e4m3} : kFloatTypes, kTokens,
                   exactly(call.matrix.cols, "the matrix's input count"), kReadHalf);
  checker.check_supported(args.input, kArgs / "input");
  call.input_scale =
      read_static_scale(checker, args.input_scale, kArgs / "input_scale", call.input.dtype);
  const Range tokens = exactly(call.input.rows, "the input's token count");
  call.output = checker.rows(args.output, kArgs / "output", kFloatTypes.with(DType::e4m3), tokens,
                             exactly(call.matrix.rows, "the matrix's output count"), kWriteHalf);
  call.output_scale =
      read_static_scale(checker, args.output_scale, kArgs / "output_scale", call.output.dtype);
  call.scaling = read_position_scaling(checker, args, tokens, call.matrix.rows);
  if (call.input.rows != 0) {
    backend.linear(call, stream);
  }
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_linear(moekern_context context,
                                             const moekern_linear_args *args, void *stream,
                                             moekern_error *error) {
  return run_stage(linear, context, args, stream, error);
}
