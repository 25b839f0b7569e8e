#pragma once

#include "kernels/backend.h"
#include "moekern.h"
#include "src/core/handles.h"

namespace moekern {

struct Context {
  using Handle = moekern_context;
  static constexpr Kind kKind = Kind::context;

  std::unique_ptr<Backend> backend;

  void check_stream(const void *stream) const;
};

} // namespace moekern
