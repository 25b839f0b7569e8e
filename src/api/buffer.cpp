#include "src/api/context.h"
#include "src/core/edge.h"
#include "src/core/fields.h"
#include "src/core/footprint.h"

#include <algorithm>

namespace moekern {
namespace {

// Memory of a context, which it keeps alive.
class Buffer {
public:
  using Handle = moekern_buffer;
  static constexpr Kind kKind = Kind::buffer;

  Buffer(std::shared_ptr<Context> context, size_t bytes)
      : context_(std::move(context)), data_(context_->backend->allocate(bytes)) {}
  Buffer(const Buffer &) = delete;
  Buffer &operator=(const Buffer &) = delete;
  ~Buffer() { context_->backend->release(data_); }

  void *data() const { return data_; }

private:
  std::shared_ptr<Context> context_;
  void *data_;
};

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_buffer_create(moekern_context context, size_t bytes,
                                                    moekern_buffer *buffer, void **data,
                                                    moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    check_not_null(buffer, "buffer");
    check_not_null(static_cast<void *>(data), "data");
    if (bytes > kLargestSpan) {
      fail(MOEKERN_STATUS_OUT_OF_MEMORY,
           {"bytes is ", bytes, ", but must fit in the address space"});
    }
    const auto memory = std::make_shared<Buffer>(owner, std::max<size_t>(bytes, 1));
    *buffer = publish(memory);
    *data = memory->data();
  });
}

MOEKERN_EXPORT moekern_status moekern_buffer_destroy(moekern_buffer buffer, moekern_error *error) {
  return guarded(error, [&] { erase_object(Kind::buffer, buffer.opaque); });
}

MOEKERN_EXPORT moekern_status moekern_context_copy(moekern_context context, void *destination,
                                                   const void *source, size_t bytes, void *stream,
                                                   moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    owner->check_stream(stream);
    Footprint footprint;
    footprint.add(contiguous_region(destination, bytes, "destination"), Access::write);
    footprint.add(contiguous_region(source, bytes, "source"), Access::read);
    if (bytes != 0) {
      owner->backend->copy(destination, source, bytes, stream);
    }
  });
}
