// Reads the size-tagged structs of callers built with older or newer headers.
#pragma once

#include "src/core/layouts.h"
#include "src/core/refusal.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace moekern {

// Copies the part of `source` that both sides know into `destination`. A shorter source must end
// where one of the destination's `fields` begins.
void copy_struct(void *destination, size_t known_size, const void *source, const Name &name,
                 std::span<const void *const> fields);

// The result has this library's layout, with the caller's struct_size.
template <class Struct> Struct read_struct(const Struct *source, const Name &name) {
  Struct copy{};
  if (source != nullptr && source->struct_size == sizeof copy) {
    copy = *source;
  } else {
    copy_struct(&copy, sizeof copy, source, name, fields_of(copy));
  }
  if constexpr (requires { copy.reserved; }) {
    if (copy.reserved != 0) {
      refuse({name / "reserved", " is ", copy.reserved, ", but must be zero"});
    }
  }
  return copy;
}

// Writes as much of `answer` as the caller's struct has room for.
template <class Struct> void write_struct(Struct *destination, Struct answer, const Name &name) {
  answer.struct_size = read_struct(destination, name).struct_size;
  std::memcpy(destination, &answer, std::min(answer.struct_size, sizeof answer));
}

} // namespace moekern
