#pragma once

#include "src/api/context.h"

namespace moekern {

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

} // namespace moekern
