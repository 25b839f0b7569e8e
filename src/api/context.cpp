#include "src/api/context.h"

#include "kernels/host/processors.h"
#include "src/core/edge.h"
#include "src/core/fields.h"
#include "src/core/structs.h"

#include <algorithm>
#include <climits>

namespace moekern {
namespace {

constexpr Name kOptions = "options";

std::unique_ptr<Backend> open_cpu(const moekern_context_options &options) {
  return make_cpu_backend(
      {.kernels = options.kernels,
       .threads = check_count(options.threads, kOptions / "threads",
                              {0, MOEKERN_MAX_THREADS, "0 means one per processor"}),
       .pinned = check_enum(options.pinning, kOptions / "pinning", MOEKERN_PINNING_ON,
                            "MOEKERN_PINNING_*") == MOEKERN_PINNING_ON,
       .name = processor_name()});
}

void check_cuda_fields(const moekern_context_options &options) {
  check_count(options.device, kOptions / "device", {0, INT_MAX, "a device's ordinal"});
  check_enum(options.pdl, kOptions / "pdl", MOEKERN_PDL_OFF, "MOEKERN_PDL_*");
  check_count(options.max_sms, kOptions / "max_sms", {0, INT_MAX, "0 means all"});
}

std::unique_ptr<Backend> open_cuda([[maybe_unused]] const moekern_context_options &options) {
#ifdef MOEKERN_WITH_CUDA
  return make_cuda_backend({.kernels = options.kernels,
                            .device = options.device,
                            .pdl = options.pdl == MOEKERN_PDL_ON,
                            .max_sms = std::max(options.max_sms, 0)});
#else
  fail(MOEKERN_STATUS_UNAVAILABLE,
       {kOptions / "backend", " is ", options.backend,
        " (MOEKERN_BACKEND_CUDA), but this library was built without CUDA"});
#endif
}

// CUDA's fields count only once CUDA is chosen, so they are checked after the GPU has answered.
std::unique_ptr<Backend> open_best(const moekern_context_options &options) {
  if (options.device >= 0) {
    try {
      auto backend = open_cuda(options);
      check_cuda_fields(options);
      return backend;
    } catch (const Failure &failure) {
      if (failure.status() != MOEKERN_STATUS_UNAVAILABLE) {
        throw;
      }
    }
  }
  return open_cpu(options);
}

std::unique_ptr<Backend> open_backend(const moekern_context_options &options) {
  check_enum(options.kernels, kOptions / "kernels", MOEKERN_KERNELS_AVX512, "MOEKERN_KERNELS_*");
  switch (check_enum(options.backend, kOptions / "backend", MOEKERN_BACKEND_CUDA,
                     "MOEKERN_BACKEND_*")) {
  case MOEKERN_BACKEND_CPU:
    return open_cpu(options);
  case MOEKERN_BACKEND_CUDA:
    check_cuda_fields(options);
    return open_cuda(options);
  default:
    return open_best(options);
  }
}

} // namespace

void Context::check_stream(const void *stream) const {
  if (stream != nullptr && backend->info().backend == MOEKERN_BACKEND_CPU) {
    refuse({"stream is ", stream, ", but must be NULL on the CPU"});
  }
}

} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_library_describe(moekern_library_info *info,
                                                       moekern_error *error) {
  return guarded(error, [&] {
    moekern_library_info answer{};
    answer.backends = 1 << MOEKERN_BACKEND_CPU;
#ifdef MOEKERN_WITH_CUDA
    describe_cuda(answer);
#endif
    write_struct(info, answer, "info");
  });
}

MOEKERN_EXPORT moekern_status moekern_context_create(const moekern_context_options *options,
                                                     moekern_context *context,
                                                     moekern_error *error) {
  return guarded(error, [&] {
    check_not_null(context, "context");
    const auto chosen =
        options == nullptr ? moekern_context_options{} : read_struct(options, kOptions);
    *context = publish(std::make_shared<Context>(Context{open_backend(chosen)}));
  });
}

MOEKERN_EXPORT moekern_status moekern_context_destroy(moekern_context context,
                                                      moekern_error *error) {
  return guarded(error, [&] { erase_object(Kind::context, context.opaque); });
}

MOEKERN_EXPORT moekern_status moekern_context_describe(moekern_context context,
                                                       moekern_context_info *info,
                                                       moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    const BackendInfo &known = owner->backend->info();
    moekern_context_info answer{.struct_size = 0,
                                .backend = known.backend,
                                .device = known.device,
                                .sm_version = known.sm_version,
                                .workers = known.workers,
                                .name = {},
                                .kernels = {}};
    known.name.copy(answer.name, sizeof answer.name - 1);
    known.kernels.copy(answer.kernels, sizeof answer.kernels - 1);
    write_struct(info, answer, "info");
  });
}

MOEKERN_EXPORT moekern_status moekern_context_synchronize(moekern_context context, void *stream,
                                                          moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    owner->check_stream(stream);
    owner->backend->synchronize(stream);
  });
}
