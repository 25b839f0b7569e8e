#include "src/core/footprint.h"

#include "src/core/fields.h"

#include <algorithm>
#include <numeric>

namespace moekern {
namespace {

// Whether `region` holds any of the bytes [begin, end).
bool touches(const Region &region, uintptr_t begin, uintptr_t end) {
  if (end <= region.begin || begin >= region.begin + region.bytes()) {
    return false;
  }
  // Only the last row that starts before `end` can reach furthest, so it alone is tried.
  const size_t last = end - 1 - region.begin;
  const auto start_before = [](size_t offset, size_t count, size_t pitch) {
    return count == 1 ? 0 : std::min(offset / pitch, count - 1) * pitch;
  };
  const size_t plane = start_before(last, region.planes, region.plane_pitch);
  const size_t row = start_before(last - plane, region.rows, region.row_pitch);
  return region.begin + plane + row + region.row_bytes > begin;
}

// True for the usual case of disjoint columns of one buffer, without a walk over its rows.
bool keep_to_own_columns(const Region &a, const Region &b) {
  const size_t period =
      std::gcd(std::gcd(a.row_pitch, a.plane_pitch), std::gcd(b.row_pitch, b.plane_pitch));
  if (period == 0) {
    return false;
  }
  const size_t b_column = (b.begin % period + period - a.begin % period) % period;
  return b_column >= a.row_bytes && b_column + b.row_bytes <= period;
}

// Exact.
bool overlap(const Region &written, const Region &other) {
  if (!touches(other, written.begin, written.begin + written.bytes()) ||
      keep_to_own_columns(written, other)) {
    return false;
  }
  for (size_t plane = 0; plane < written.planes; ++plane) {
    const uintptr_t first = written.begin + plane * written.plane_pitch;
    if (!touches(other, first, first + written.plane_bytes())) {
      continue;
    }
    for (size_t row = 0; row < written.rows; ++row) {
      const uintptr_t begin = first + row * written.row_pitch;
      if (touches(other, begin, begin + written.row_bytes)) {
        return true;
      }
    }
  }
  return false;
}

void check_apart(const Region &written, const Region &other) {
  if (overlap(written, other)) {
    refuse({written.name, " (at ", Phrase::address(written.begin), ") overlaps ", other.name,
            " (at ", Phrase::address(other.begin),
            "), but what a call writes must not overlap anything else that it reads or writes"});
  }
}

} // namespace

void check_span(const void *data, size_t bytes, const Name &name) {
  if (bytes == 0) {
    return;
  }
  check_not_null(data, name);
  if (bytes > kLargestSpan || bytes > UINTPTR_MAX - reinterpret_cast<uintptr_t>(data)) {
    refuse({name, " is ", data, " and spans ", bytes, " bytes, but must fit in the address space"});
  }
}

Region contiguous_region(const void *data, size_t bytes, const Name &name) {
  check_span(data, bytes, name);
  return {.name = name, .begin = reinterpret_cast<uintptr_t>(data), .row_bytes = bytes};
}

void Footprint::add(const Region &region, Access access) {
  if (region.row_bytes == 0 || access == Access::aliased) {
    return;
  }
  check(region, access);
  if (base_ != nullptr) {
    base_->check(region, access);
  }
  if (access == Access::write) {
    written_.push_back(region);
  } else {
    read_.push_back(region);
  }
}

void Footprint::check(const Region &region, Access access) const {
  for (const Region &written : written_) {
    check_apart(written, region);
  }
  if (access == Access::write) {
    for (const Region &read : read_) {
      check_apart(region, read);
    }
  }
}

} // namespace moekern
