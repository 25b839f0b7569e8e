#include "src/edge.h"
#include "src/recipes.h"
#include "src/structs.h"
#include "src/workspace.h"

#include <algorithm>

namespace moekern {
namespace {

constexpr Name kArgs = "args";
constexpr Name kAlignment = kArgs / "alignment";

// The most padded cells: every expert gets one route, and the rest fill further whole blocks.
int longest_padded_count(int routes, int experts, int block_size) {
  const int used = std::min(routes, experts);
  return (used + (routes - used) / block_size) * block_size;
}

// The call with the shortest outputs, from the only fields that the size queries may read.
AlignCall outline(const moekern_align_args &args, const moekern_alignment &alignment) {
  check_shape(args.ids, kArgs / "ids", {kTokens, kTopK});
  const int tokens = static_cast<int>(args.ids.shape[0]);
  const int top_k = static_cast<int>(args.ids.shape[1]);
  const int experts = check_count(args.experts, kArgs / "experts", kExperts);
  const int block_size = check_block_size(alignment, kAlignment);
  const int length = longest_padded_count(tokens * top_k, experts, block_size);
  return {.ids = {.dtype = DType::i32, .rows = tokens, .cols = top_k, .stride = top_k},
          .meaning = {.experts = experts},
          .alignment = {.sorted_length = length,
                        .block_count = length / block_size,
                        .block_size = block_size}};
}

AlignCall read_outline(const moekern_align_args *source) {
  const moekern_align_args args = read_struct(source, kArgs);
  return outline(args, read_struct(args.alignment, kAlignment));
}

AlignCall read_call(TensorChecker &checker, const moekern_align_args *source) {
  const moekern_align_args args = read_struct(source, kArgs);
  const moekern_alignment alignment = read_struct(args.alignment, kAlignment);
  const Rows ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, kTokens, kTopK, kRead);
  const AlignCall shortest = outline(args, alignment);
  return {
      ids, shortest.meaning,
      check_alignment(checker, alignment, kAlignment, shortest.alignment.sorted_length, kWrite)};
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_align_lengths(const moekern_align_args *args,
                                                    size_t *sorted_length, size_t *block_count,
                                                    moekern_error *error) {
  return guarded(error, [&] {
    const Alignment shortest = read_outline(args).alignment;
    check_not_null(sorted_length, "sorted_length");
    check_not_null(block_count, "block_count");
    *sorted_length = shortest.sorted_length;
    *block_count = shortest.block_count;
  });
}

MOEKERN_EXPORT moekern_status moekern_align_scratch_size(moekern_context context,
                                                         const moekern_align_args *args,
                                                         size_t *bytes, moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(bytes, "bytes");
    *bytes = owner->backend->align_scratch_bytes(read_outline(args));
  });
}

MOEKERN_EXPORT moekern_status moekern_align(moekern_workspace workspace,
                                            const moekern_align_args *args, void *stream,
                                            moekern_error *error) {
  return guarded(error, [&] {
    const auto space = find<Workspace>(workspace);
    space->context().check_stream(stream);
    Backend &backend = *space->context().backend;
    TensorChecker checker(backend);
    const AlignCall call = read_call(checker, args);
    space->use(checker.footprint(), backend.align_scratch_bytes(call), "moekern_align_scratch_size",
               stream, [&](const Resources &resources) { backend.align(call, resources); });
  });
}
