// The table that turns handles into objects: the library's only global state.
#pragma once

#include <cstddef>
#include <memory>

namespace moekern {

enum class Kind { context, buffer, workspace, layer, exchange };

size_t insert_object(Kind kind, std::shared_ptr<void> object);
std::shared_ptr<void> find_object(Kind kind, size_t handle);
// Gives null for any handle but that of a live object of this kind.
std::shared_ptr<void> find_object_if_live(Kind kind, size_t handle);
// The object ends once no call and no other object refers to it. A null handle is ignored.
void erase_object(Kind kind, size_t handle);

template <class Object> typename Object::Handle publish(std::shared_ptr<Object> object) {
  return {insert_object(Object::kKind, std::move(object))};
}

// The result keeps the object alive for the call, even if another thread destroys the handle.
template <class Object> std::shared_ptr<Object> find(typename Object::Handle handle) {
  return std::static_pointer_cast<Object>(find_object(Object::kKind, handle.opaque));
}

} // namespace moekern
