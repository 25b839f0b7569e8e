#include "src/core/structs.h"

#include "src/core/fields.h"

#include <algorithm>
#include <cstring>

namespace moekern {

// Far more than any struct will grow to, so a larger size is an uninitialised one.
constexpr Range kStructSize{sizeof(size_t), 4096, "set it to the sizeof of the struct"};

void copy_struct(void *destination, size_t known_size, const void *source, const Name &name,
                 std::span<const void *const> fields) {
  check_not_null(source, name);
  size_t size = 0;
  std::memcpy(&size, source, sizeof size);
  const Name size_name = name / "struct_size";
  check_count(size, size_name, kStructSize);

  if (size < known_size &&
      std::ranges::count(fields, static_cast<const char *>(destination) + size) == 0) {
    refuse({size_name, " is ", size, ", but must not end inside a field (the whole struct has ",
            known_size, " bytes)"});
  }
  const auto *bytes = static_cast<const unsigned char *>(source);
  for (size_t offset = known_size; offset < size; ++offset) {
    if (bytes[offset] != 0) {
      fail(MOEKERN_STATUS_UNSUPPORTED,
           {size_name, " is ", size, " and byte ", offset, " is ", bytes[offset],
            ", but this release knows only ", known_size, " bytes: the rest must be zero"});
    }
  }
  std::memcpy(destination, source, std::min(size, known_size));
}

} // namespace moekern
