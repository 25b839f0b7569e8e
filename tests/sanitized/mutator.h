// Mutates fields of a valid call, at any depth, and puts them back when it ends. It keeps the
// caller's side of the contract: whatever the mutated call describes is there, or is NULL.
#pragma once

#include "memory.h"
#include "src/core/layouts.h"

#include <type_traits>

namespace sanitized {

template <class T>
concept Handle = std::is_same_v<decltype(T::opaque), size_t>;

class Mutator {
public:
  // `handles` are the values that a handle may be swapped for.
  Mutator(Choices &choices, Memory &memory, std::span<const size_t> handles)
      : choices_(choices), memory_(memory), handles_(handles) {}
  Mutator(const Mutator &) = delete;
  Mutator &operator=(const Mutator &) = delete;
  ~Mutator();

  // Lists arguments or fields, and all that they lead to. An array's count must follow it.
  template <class First, class... Rest> void list(First &first, Rest &...rest) {
    using Target = std::remove_const_t<std::remove_pointer_t<First>>;
    if constexpr (kIsArray<First, Rest...>) {
      list_array(first, rest...);
    } else if constexpr (std::is_pointer_v<First> && requires { Target::struct_size; }) {
      list_struct(first, const_cast<Target *>(first));
    } else {
      list_plain(first);
    }
    if constexpr (sizeof...(Rest) != 0) {
      list(rest...);
    }
  }

  void mutate_one();

private:
  enum class Kind { size, integer, real, handle, tensor, opaque, pointer, array, descriptor };

  struct Field {
    Kind kind;
    void *address;
    // Of an array or a descriptor:
    const void *target = nullptr;
    size_t bytes = 0;
    size_t element = 0;
    const size_t *count = nullptr;
    const void *type = nullptr;
  };

  struct Saved {
    void *address;
    size_t bytes;
    moekern_tensor value; // the largest field
  };

  template <class T> static constexpr char kTypeTag = 0;
  template <class... Fields> static constexpr bool kIsArray = false;
  template <class T, class... Rest>
  static constexpr bool kIsArray<T *, size_t, Rest...> = std::is_void_v<T> ||
                                                         (std::is_const_v<T> &&
                                                          !requires { T::struct_size; });
  // The two sides of a copy share their count.
  template <class... Rest> static constexpr bool kIsArray<void *, const void *, Rest...> = true;

  template <class Pointer, class Struct> void list_struct(Pointer &pointer, Struct *target) {
    fields_.push_back(
        {Kind::descriptor, &pointer, target, sizeof(Struct), 0, nullptr, &kTypeTag<Struct>});
    if (target != nullptr) {
      moekern::visit_fields(*target, [this](auto &...fields) { this->list(fields...); });
    }
  }

  template <class T, class Next, class... Rest>
  void list_array(T *&pointer, Next &next, Rest &...rest) {
    if constexpr (!std::is_same_v<Next, size_t>) {
      list_array(pointer, rest...);
    } else if constexpr (std::is_void_v<T>) {
      fields_.push_back({Kind::array, &pointer, pointer, next, 1, &next});
    } else {
      fields_.push_back({Kind::array, &pointer, pointer, next * sizeof(T), sizeof(T), &next});
      for (size_t index = 0; index < next; ++index) {
        list(const_cast<std::remove_const_t<T> &>(pointer[index]));
      }
    }
  }

  void list_plain(size_t &value) { fields_.push_back({Kind::size, &value}); }
  void list_plain(int &value) { fields_.push_back({Kind::integer, &value}); }
  void list_plain(float &value) { fields_.push_back({Kind::real, &value}); }
  void list_plain(Handle auto &value) { fields_.push_back({Kind::handle, &value}); }
  void list_plain(void *&value) { fields_.push_back({Kind::opaque, &value}); }
  template <class T> void list_plain(T *&value) { fields_.push_back({Kind::pointer, &value}); }
  template <size_t kLength> void list_plain(char (&/*written*/)[kLength]) {}
  void list_plain(moekern_expert_range &range) { list(range.first, range.count); }
  void list_plain(moekern_exchange_card &card) {
    list(card.opaque[choices_.below(16)], card.opaque[choices_.below(std::size(card.opaque))]);
  }
  void list_plain(const moekern_tensor *&view) {
    fields_.push_back({Kind::pointer, &view});
    list(const_cast<moekern_tensor &>(*view));
  }
  void list_plain(moekern_tensor &view) {
    fields_.insert(fields_.end(), view.dtype == 0 ? 1 : 3, {Kind::tensor, &view});
  }

  template <class T> void set(void *address, const T &value);
  size_t other_size(size_t value);
  const Field &any_like(const Field &field);
  void mutate_size(void *address);
  void mutate_descriptor(const Field &field);
  void mutate_tensor(const Field &field);
  void overlap(const Field &field, const Field &other);
  void move_array(const Field &field, size_t misalignment);

  Choices &choices_;
  Memory &memory_;
  std::span<const size_t> handles_;
  std::vector<Field> fields_;
  std::vector<Saved> saved_;
};

} // namespace sanitized
