#include "src/core/handles.h"

#include "kernels/host/mutex.h"
#include "src/core/refusal.h"

#include <mutex>
#include <pthread.h>
#include <vector>

namespace moekern {
namespace {

// A handle is its slot's generation above its slot's index. Generations start at one, so no handle
// is null, and a slot whose generations run out is retired, so no handle is ever issued twice.
constexpr int kIndexBits = 32;
constexpr uint32_t kNoSlot = UINT32_MAX;
static_assert(sizeof(size_t) == 8);

const char *name_of(Kind kind) {
  static constexpr std::array kNames{"context", "buffer", "workspace", "layer", "exchange"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string one_of(Kind kind) {
  return std::string(kind == Kind::exchange ? "an " : "a ") + name_of(kind);
}

class Table {
public:
  size_t insert(Kind kind, std::shared_ptr<void> &&object) {
    const std::scoped_lock lock(mutex_);
    if (first_free_ == kNoSlot) {
      slots_.emplace_back();
      first_free_ = static_cast<uint32_t>(slots_.size() - 1);
    }
    const uint32_t index = first_free_;
    Slot &slot = slots_[index];
    first_free_ = slot.next_free;
    slot.kind = kind;
    slot.object = std::move(object);
    return size_t{slot.generation} << kIndexBits | index;
  }

  std::shared_ptr<void> find(Kind kind, size_t handle) {
    const std::scoped_lock lock(mutex_);
    return live_slot(kind, handle).object;
  }

  std::shared_ptr<void> find_if_live(Kind kind, size_t handle) {
    const std::scoped_lock lock(mutex_);
    const auto index = static_cast<uint32_t>(handle);
    return is_live(handle) && slots_[index].kind == kind ? slots_[index].object : nullptr;
  }

  // Hands the object back, so that its destructor runs outside the lock.
  std::shared_ptr<void> take(Kind kind, size_t handle) {
    const std::scoped_lock lock(mutex_);
    Slot &slot = live_slot(kind, handle);
    if (++slot.generation != 0) {
      slot.next_free = std::exchange(first_free_, static_cast<uint32_t>(handle));
    }
    return std::move(slot.object);
  }

  std::mutex &mutex() { return mutex_; }

private:
  struct Slot {
    std::shared_ptr<void> object;
    Kind kind = Kind::context;
    uint32_t generation = 1;
    uint32_t next_free = kNoSlot;
  };

  bool is_live(size_t handle) const {
    const auto index = static_cast<uint32_t>(handle);
    return index < slots_.size() && slots_[index].object &&
           slots_[index].generation == handle >> kIndexBits;
  }

  Slot &live_slot(Kind kind, size_t handle) {
    const char *name = name_of(kind);
    if (handle == 0) {
      fail(MOEKERN_STATUS_INVALID_HANDLE, {name, " is the null handle, but must be a live ", name});
    }
    const auto index = static_cast<uint32_t>(handle);
    if (!is_live(handle)) {
      fail(MOEKERN_STATUS_INVALID_HANDLE,
           {name, " is ", Phrase::address(handle),
            ", a handle that is destroyed or was never created, but must be a live ", name});
    }
    if (slots_[index].kind != kind) {
      fail(MOEKERN_STATUS_INVALID_HANDLE,
           {name, " is ", Phrase::address(handle), ", the handle of ", one_of(slots_[index].kind),
            ", but must be that of ", one_of(kind)});
    }
    return slots_[index];
  }

  std::mutex mutex_;
  std::vector<Slot> slots_;
  uint32_t first_free_ = kNoSlot;
};

// Never destroyed: other threads, and the caller's own static destructors, may still make calls
// while the process exits, and by then the driver may be gone.
Table &table() {
  static auto *const instance = new Table;
  return *instance;
}

// A fork waits until no other thread is in the table, so that the child finds it whole.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { table().mutex().lock(); }, [] { table().mutex().unlock(); },
                   [] {
                     table().mutex().unlock();
                     ForkSafeMutex::enter_child();
                   });

} // namespace

size_t insert_object(Kind kind, std::shared_ptr<void> object) {
  return table().insert(kind, std::move(object));
}

std::shared_ptr<void> find_object(Kind kind, size_t handle) { return table().find(kind, handle); }

std::shared_ptr<void> find_object_if_live(Kind kind, size_t handle) {
  return table().find_if_live(kind, handle);
}

void erase_object(Kind kind, size_t handle) {
  if (handle != 0) {
    table().take(kind, handle);
  }
}

} // namespace moekern
