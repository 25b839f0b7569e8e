#include "src/core/refusal.h"

#include <cinttypes>
#include <cstdio>

namespace moekern {

std::string Name::text() const {
  std::string path;
  for (size_t level = 0; level < depth_; ++level) {
    path.append(level == 0 ? "" : ".").append(parts_[level]);
  }
  return path;
}

Phrase Phrase::address(uintptr_t value) {
  std::array<char, 24> digits{};
  std::snprintf(digits.data(), digits.size(), "0x%" PRIxPTR, value);
  return value == 0 ? "NULL" : digits.data();
}

Phrase::Phrase(float number) {
  std::array<char, 24> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", number);
  text = digits.data();
}

Phrase::Phrase(DType dtype) {
  static constexpr std::array kNames{"none", "f32", "bf16", "f16",  "e4m3", "i32",
                                     "i64",  "u32", "u8",   "e8m0", "i8"};
  const auto index = static_cast<size_t>(dtype);
  text = index < kNames.size() ? kNames[index] : "unknown";
}

void fail(moekern_status status, std::initializer_list<Phrase> message) {
  std::string text;
  for (const Phrase &phrase : message) {
    text += phrase.text;
  }
  throw Failure(status, text);
}

void refuse(std::initializer_list<Phrase> message) {
  fail(MOEKERN_STATUS_INVALID_ARGUMENT, message);
}

} // namespace moekern
