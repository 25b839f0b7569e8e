// Refusals and their messages. Nothing here allocates or formats until an argument is refused.
#pragma once

#include "kernels/calls.h"
#include "kernels/failure.h"

#include <array>
#include <concepts>
#include <initializer_list>
#include <string>
#include <utility>

namespace moekern {

// The path to an argument, of string literals: Name("args") / "input" reads "args.input".
class Name {
public:
  constexpr Name() = default;
  constexpr Name(const char *root) : parts_{root}, depth_(1) {}

  constexpr Name operator/(const char *field) const {
    Name child = *this;
    child.parts_.at(child.depth_++) = field;
    return child;
  }
  std::string text() const;

private:
  std::array<const char *, 5> parts_{};
  size_t depth_ = 0;
};

constexpr Name kArgs = "args";

// One piece of a message.
struct Phrase {
  Phrase(const char *words) : text(words) {}
  Phrase(std::string words) : text(std::move(words)) {}
  Phrase(const Name &name) : text(name.text()) {}
  Phrase(std::integral auto number) : text(std::to_string(number)) {}
  Phrase(float number);
  Phrase(const void *pointer) : Phrase(address(reinterpret_cast<uintptr_t>(pointer))) {}
  Phrase(DType dtype);
  static Phrase address(uintptr_t value);

  std::string text;
};

[[noreturn, gnu::cold]] void fail(moekern_status status, std::initializer_list<Phrase> message);
[[noreturn, gnu::cold]] void refuse(std::initializer_list<Phrase> message);

} // namespace moekern
