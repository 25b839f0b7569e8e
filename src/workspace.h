#pragma once

#include "src/buffer.h"
#include "src/footprint.h"

#include <mutex>
#include <optional>

namespace moekern {

class Workspace {
public:
  using Handle = moekern_workspace;
  static constexpr Kind kKind = Kind::workspace;

  Workspace(std::shared_ptr<Context> context, const moekern_workspace_options &options);

  const Context &context() const { return *context_; }

  // Calls `work(resources)` for a call that touches `footprint` and needs `scratch_bytes`, the
  // answer of the function named `size_query`. Threads take turns, so that the launches of two
  // calls never interleave.
  template <class Work>
  void use(Footprint &footprint, size_t scratch_bytes, const char *size_query, void *stream,
           const Work &work) {
    check_scratch(footprint, scratch_bytes, size_query);
    const std::scoped_lock lock(mutex_);
    work(Resources{scratch_, scratch_bytes_, counters_ ? counters_->data() : nullptr, stream});
  }

private:
  void check_scratch(Footprint &footprint, size_t needed, const char *size_query) const;

  std::shared_ptr<Context> context_;
  void *scratch_;
  size_t scratch_bytes_;
  std::optional<Buffer> counters_;
  std::mutex mutex_;
};

} // namespace moekern
