#include "src/api/context.h"
#include "src/arguments/packed.h"
#include "src/core/edge.h"
#include "src/core/structs.h"

namespace moekern {
namespace {

constexpr Name kMatrix = "matrix";

moekern_matrix read_packable(const moekern_matrix *source) {
  const moekern_matrix given = read_struct(source, kMatrix);
  if (const EncodingRow &row = row_of(read_encoding(given, kMatrix));
      !is_packed(row.packed_layout())) {
    refuse({kMatrix / "encoding", " is ", given.encoding,
            ", but must be one that can be packed: MOEKERN_ENCODING_", row.name,
            " is only used where it lies"});
  }
  return given;
}

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_pack_size(moekern_context context,
                                                const moekern_matrix *matrix, size_t *bytes,
                                                moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(bytes, "bytes");
    TensorChecker checker(*owner->backend);
    *bytes =
        packed_bytes(read_source(checker, read_packable(matrix), kMatrix, {}, kDescribe).packed);
  });
}

MOEKERN_EXPORT moekern_status moekern_pack_measure(moekern_context context,
                                                   const moekern_matrix *matrix,
                                                   const moekern_tensor *bytes, void *stream,
                                                   moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    owner->check_stream(stream);
    TensorChecker checker(*owner->backend);
    const PackCall call = read_source(checker, read_packable(matrix), kMatrix, {}, kRead);
    check_not_null(bytes, "bytes");
    const Rows counts =
        checker.column(*bytes, "bytes", {DType::i64},
                       exactly(call.packed.experts, "the values' expert count"), kWrite);
    owner->backend->measure(call, counts.row<int64_t>(0), stream);
  });
}

MOEKERN_EXPORT moekern_status moekern_pack(moekern_context context, const moekern_matrix *matrix,
                                           void *stream, moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    owner->check_stream(stream);
    TensorChecker checker(*owner->backend);
    const moekern_matrix given = read_packable(matrix);
    PackCall call = read_source(checker, given, kMatrix, {}, kRead);
    read_packed(checker, given, kMatrix, Access::write, call.packed);
    owner->backend->pack(call, stream);
  });
}
