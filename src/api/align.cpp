#include "src/api/workspace.h"
#include "src/arguments/alignment.h"
#include "src/core/edge.h"
#include "src/core/structs.h"

#include <algorithm>

namespace moekern {
namespace {

constexpr Name kAlignment = kArgs / "alignment";

// The most padded cells: every expert gets one route, and the rest fill further whole blocks.
int longest_padded_count(int routes, int experts, int block_size) {
  const int used = std::min(routes, experts);
  return (used + (routes - used) / block_size) * block_size;
}

Range one_per_expert(const AlignCall &call) {
  return exactly(call.meaning.experts, "args.experts");
}

// Outlines the ids or the counts of `call`, and returns the most cells that they can fill.
int outline_routes(AlignCall &call, const moekern_align_args &args, int block_size) {
  const int experts = call.meaning.experts;
  if (present(args.counts)) {
    check_absent(args.ids, kArgs / "ids", "when args.counts is given");
    check_absent(args.expert_map, kArgs / "expert_map", "when args.counts is given");
    check_shape(args.counts, kArgs / "counts", {one_per_expert(call)});
    call.counts = {.dtype = DType::i32, .rows = experts, .cols = 1, .stride = 1};
    call.capacity = check_count(args.capacity, kArgs / "capacity",
                                {0, kRoutes.high / experts, "the most routes / args.experts"});
    return experts * round_up(call.capacity, block_size);
  }
  check_zero(args.capacity, kArgs / "capacity", "unless args.counts is given");
  check_shape(args.ids, kArgs / "ids", {kTokens, kTopK});
  const int tokens = static_cast<int>(args.ids.shape[0]);
  const int top_k = static_cast<int>(args.ids.shape[1]);
  call.ids = {.dtype = DType::i32, .rows = tokens, .cols = top_k, .stride = top_k};
  return longest_padded_count(tokens * top_k, experts, block_size);
}

// The call with the shortest outputs, from the only fields that the size queries may read.
AlignCall outline(const moekern_align_args &args, const moekern_alignment &alignment) {
  AlignCall call;
  call.meaning.experts = check_count(args.experts, kArgs / "experts", kExperts);
  const int block_size = check_block_size(alignment, kAlignment);
  const int length = outline_routes(call, args, block_size);
  call.alignment = {
      .sorted_length = length, .block_count = length / block_size, .block_size = block_size};

  check_enum(args.tail, kArgs / "tail", MOEKERN_TAIL_ZERO, "MOEKERN_TAIL_*");
  call.labels.tail = args.tail == MOEKERN_TAIL_ZERO ? 0 : -1;
  check_enum(args.map_mode, kArgs / "map_mode", MOEKERN_MAP_IDS, "MOEKERN_MAP_*");
  return call;
}

AlignCall read_outline(const moekern_align_args *source) {
  const moekern_align_args args = read_struct(source, kArgs);
  return outline(args, read_struct(args.alignment, kAlignment));
}

void read_map(TensorChecker &checker, const moekern_align_args &args, AlignCall &call) {
  if (!present(args.expert_map)) {
    check_zero(args.map_mode, kArgs / "map_mode", "unless args.expert_map is given");
    return;
  }
  const Rows map = checker.column(args.expert_map, kArgs / "expert_map", {DType::i32},
                                  one_per_expert(call), kRead);
  if (args.map_mode == MOEKERN_MAP_IDS) {
    call.meaning.map = map.row<int32_t>(0);
    call.meaning.map_length = map.rows;
  } else {
    call.labels.map = map.row<int32_t>(0);
  }
}

AlignCall read_call(TensorChecker &checker, const moekern_align_args *source) {
  const moekern_align_args args = read_struct(source, kArgs);
  const moekern_alignment alignment = read_struct(args.alignment, kAlignment);
  AlignCall call = outline(args, alignment);
  if (call.counts.present()) {
    call.counts =
        checker.column(args.counts, kArgs / "counts", kIdTypes, one_per_expert(call), kRead);
  } else {
    call.ids = checker.rows(args.ids, kArgs / "ids", kIdTypes, kTokens, kTopK, kRead);
  }
  read_map(checker, args, call);
  call.alignment =
      check_alignment(checker, alignment, kAlignment, call.alignment.sorted_length, kWrite);
  return call;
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
