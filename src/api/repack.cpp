#include "src/api/stage.h"

namespace moekern {
namespace {

constexpr DTypes kWeightTypes = kFloatTypes.with(DType::e4m3);
constexpr Range kSide{1, 2 * MOEKERN_MAX_WIDTH, "channels"};

Rows first_expert(const Tensor &stack) {
  return {stack.data, stack.dtype, stack.shape[1], stack.shape[2], stack.strides[1]};
}

void repack(Backend &backend, TensorChecker &checker, const moekern_repack_args &args,
            void *stream) {
  check_enum(args.layout, kArgs / "layout", MOEKERN_LAYOUT_TRANSPOSED, "MOEKERN_LAYOUT_*");
  const Stacking stacking = args.source.rank == 2 ? Stacking::single : Stacking::stacked;
  const Tensor source = checker.stack(args.source, kArgs / "source", kWeightTypes, stacking,
                                      {kExperts, kSide, kSide}, kRead);
  const Tensor destination =
      checker.stack(args.destination, kArgs / "destination", {source.dtype}, stacking,
                    {exactly(source.shape[0], "the source's expert count"),
                     exactly(source.shape[2], "the source's output count"),
                     exactly(source.shape[1], "the source's input count")},
                    kWrite);
  backend.repack({first_expert(source), first_expert(destination), source.shape[0],
                  source.strides[0], destination.strides[0]},
                 stream);
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_repack(moekern_context context,
                                             const moekern_repack_args *args, void *stream,
                                             moekern_error *error) {
  return run_stage(repack, context, args, stream, error);
}
