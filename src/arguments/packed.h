// Checks of packed matrices: the tensors of a checkpoint, and what moekern_pack makes of them.
#pragma once

#include "src/arguments/matrices.h"

namespace moekern {

// Reads values, scales and zero points with `use`. The encoding is checked already, and the
// result's `packed` has no memory yet.
PackCall read_source(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                     const MatrixRule &rule, Use use);

// Gives `matrix`, which read_source described, the memory of `given.packed`.
void read_packed(TensorChecker &checker, const moekern_matrix &given, const Name &name,
                 Access access, Matrix &matrix);

size_t packed_bytes(const Matrix &matrix);

} // namespace moekern
