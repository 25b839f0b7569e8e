#pragma once

#include "kernels/host/mutex.h"
#include "src/api/context.h"
#include "src/core/footprint.h"

#include <mutex>

namespace moekern {

class Workspace {
public:
  using Handle = moekern_workspace;
  static constexpr Kind kKind = Kind::workspace;

  Workspace(std::shared_ptr<Context> context, const moekern_workspace_options &options);

  const Context &context() const { return *context_; }

  void bind(const moekern_workspace_options &options);

  // Calls `work(resources)` for a call that touches `footprint` and needs `scratch_bytes`, the
  // answer of the function named `size_query`. Threads take turns, so that the launches of two
  // calls never interleave.
  template <class Work>
  void use(Footprint &footprint, size_t scratch_bytes, const char *size_query, void *stream,
           const Work &work) {
    const std::scoped_lock lock(mutex_);
    check_scratch(footprint, scratch_bytes, size_query);
    work(Resources{scratch_, scratch_bytes_, counters_.get(), stream});
  }

private:
  void check_scratch(Footprint &footprint, size_t needed, const char *size_query) const;

  std::shared_ptr<Context> context_; // first, so that it outlives the counters
  void *scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
  std::shared_ptr<void> counters_;
  ForkSafeMutex mutex_;
};

} // namespace moekern
