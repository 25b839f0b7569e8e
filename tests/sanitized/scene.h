// One run: its memory, its handles and its calls, with a check of the header's promises on each.
#pragma once

#include "heap.h"
#include "mutator.h"

#include <functional>

// The first two arguments of Scene::call.
#define ENTRY(name) #name, moekern_##name

namespace sanitized {

constexpr void *kNoStream = nullptr;

constexpr bool is_failed_step(moekern_status status) {
  return status == MOEKERN_STATUS_CAPACITY_EXCEEDED || status == MOEKERN_STATUS_PEER_FAILED;
}

// Prints the message and aborts, which makes libFuzzer keep the input.
void require(bool holds, const char *entry, const char *promise, const char *message = "");

// Prints what became of each entry point's calls, and gives the number of those that never
// succeeded, were never refused or never ran out of memory.
int report_calls();

enum class Starving {
  now_and_then,
  each_in_turn // every call fails at each of its allocations before it is left alone
};

// The statuses that a call may give unless it is mutated, starved or brings a dead handle.
struct Expected {
  moekern_status status = MOEKERN_STATUS_OK;
  bool may_fail = false; // as a step of an exchange does
};

class Scene {
public:
  Scene(std::span<const uint8_t> bytes, Starving starving) : choices(bytes), starving_(starving) {}

  moekern_tensor tensor(int dtype, Shape shape, Fill fill = {}) {
    return memory.tensor(dtype, shape, fill);
  }
  template <class Struct> const Struct *describe(const Struct &value) {
    return descriptors.copy(sized(value));
  }
  template <class T> T *output() { return reinterpret_cast<T *>(memory.block(sizeof(T))); }

  // Makes a call, perhaps after a mutated copy of it, and says whether it succeeded. If that copy
  // is accepted and has a lasting effect, it stands in for the call.
  template <class Entry, class... Args> bool call(const char *name, Entry entry, Args... args) {
    const auto invoke = [&](moekern_error *error) { return entry(args..., error); };
    const auto list = [&](Mutator &mutator) { mutator.list(args...); };
    const auto brings_dead = [&] { return (is_dead(args) || ...); };
    if (!make({name, std::cref(invoke), std::cref(list), std::cref(brings_dead),
               (kLasts<Args> || ...)})) {
      return false;
    }
    (adopt(args), ...);
    return true;
  }
  Expected expected; // by the next call only
  Starving starving() const { return starving_; }
  moekern_status last_status() const { return status_; }

  template <Handle H> bool is_live(H handle) const { return is_live(handle.opaque, kKind<H>); }
  // Hands any handle at all to any of the functions that destroy.
  void destroy_any();
  void destroy_all();

  Choices choices;
  Memory memory{choices};
  Memory descriptors{choices}; // no call may keep them, so a scenario may clear them at any time
  moekern_context context{};
  // Something is not as the scenario meant it, such as what a mutated call made. Any call may be
  // refused.
  bool astray = false;

private:
  struct Call {
    const char *name;
    std::function<moekern_status(moekern_error *)> invoke;
    std::function<void(Mutator &)> list;
    std::function<bool()> brings_dead;
    bool lasts; // a second one would not be the same
  };

  static constexpr int kKinds = 5;
  static constexpr int kDestroyed = -1;
  template <class H>
  static constexpr int kKind = std::is_same_v<H, moekern_context>     ? 0
                               : std::is_same_v<H, moekern_buffer>    ? 1
                               : std::is_same_v<H, moekern_workspace> ? 2
                               : std::is_same_v<H, moekern_layer>     ? 3
                                                                      : 4;
  template <class T>
  static constexpr bool kLasts = std::is_same_v<T, moekern_exchange> ||
                                 std::is_same_v<T, const moekern_layer_args *> ||
                                 (std::is_pointer_v<T> && Handle<std::remove_pointer_t<T>>);

  template <class T> bool is_dead(const T & /*argument*/) const { return false; }
  template <Handle H> bool is_dead(const H &handle) const { return !is_live(handle); }
  template <class T> void adopt(const T & /*argument*/) {}
  template <Handle H> void adopt(H *const &created) {
    if constexpr (!std::is_const_v<H>) {
      adopt(created->opaque, kKind<H>);
    }
  }

  bool is_live(size_t handle, int kind) const;
  void adopt(size_t handle, int kind);
  void destroy(size_t handle, int kind);
  bool make(const Call &call);
  bool make_mutated(const Call &call);
  bool starve_and_make(const Call &call, bool may_fail);
  bool attempt(const Call &call, Shortage shortage, bool may_fail);

  Starving starving_;
  std::vector<size_t> handles_{0};
  std::vector<int> kinds_{kDestroyed};
  moekern_status status_ = MOEKERN_STATUS_OK;
  moekern_error error_{};
  Denials denials_; // in the last attempt
};

} // namespace sanitized
