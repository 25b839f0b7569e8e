#include "src/api/workspace.h"

#include "src/core/edge.h"
#include "src/core/structs.h"
#include "src/core/tensors.h"

namespace moekern {

constexpr size_t kScratchAlignment = 16;

Workspace::Workspace(std::shared_ptr<Context> context, const moekern_workspace_options &options)
    : context_(std::move(context)) {
  bind(options);
  counters_ = context_->backend->lend_counters();
}

void Workspace::bind(const moekern_workspace_options &options) {
  if (options.scratch_bytes != 0) {
    const Name name = Name("options") / "scratch";
    check_span(options.scratch, options.scratch_bytes, name);
    check_address(*context_->backend, options.scratch, name, kScratchAlignment);
  }
  const std::scoped_lock lock(mutex_);
  scratch_ = options.scratch;
  scratch_bytes_ = options.scratch_bytes;
}

void Workspace::check_scratch(Footprint &footprint, size_t needed, const char *size_query) const {
  if (needed > scratch_bytes_) {
    refuse({"workspace.scratch_bytes is ", scratch_bytes_, ", but must be at least ", needed,
            " for this call (see ", size_query, ")"});
  }
  footprint.add(contiguous_region(scratch_, scratch_bytes_, "workspace.scratch"), Access::write);
}

} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_workspace_create(moekern_context context,
                                                       const moekern_workspace_options *options,
                                                       moekern_workspace *workspace,
                                                       moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(workspace, "workspace");
    *workspace = publish(std::make_shared<Workspace>(owner, read_struct(options, "options")));
  });
}

MOEKERN_EXPORT moekern_status moekern_workspace_rebind(moekern_workspace workspace,
                                                       const moekern_workspace_options *options,
                                                       moekern_error *error) {
  return guarded(error, [&] {
    const auto space = find<Workspace>(workspace);
    space->bind(read_struct(options, "options"));
  });
}

MOEKERN_EXPORT moekern_status moekern_workspace_destroy(moekern_workspace workspace,
                                                        moekern_error *error) {
  return guarded(error, [&] { erase_object(Kind::workspace, workspace.opaque); });
}
