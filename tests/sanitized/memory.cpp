#include "memory.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

namespace sanitized {
namespace {

constexpr size_t kSmall = size_t{64} << 10U;
constexpr size_t kImpossible = size_t{1} << 60U;
constexpr size_t kReservation = size_t{1} << 44U;
constexpr size_t kPlot = size_t{1} << 36U; // few distinct addresses keep the page tables small

using Pool = std::array<uint8_t, 8192>;

template <class Rule> Pool draw_pool(Rule rule) {
  std::minstd_rand random;
  Pool pool;
  for (uint8_t &byte : pool) {
    byte = rule(random() >> 8U);
  }
  return pool;
}

// Whatever float format reads these bytes finds magnitudes below 2.
const Pool kModerate = draw_pool([](size_t bits) { return (bits & 0x87U) | 0x38U; });
// Rich in zeros, subnormals, infinities, NaNs and the extremes of integers.
const Pool kWild = draw_pool([](size_t bits) -> size_t {
  constexpr std::array<uint8_t, 8> kEdges{0, 0, 0, 0xFF, 0xFF, 0x7F, 0x80, 0x7C};
  return bits % 4 == 0 ? bits >> 8U : kEdges[(bits >> 8U) % kEdges.size()];
});

void pour(const Pool &pool, size_t seed, std::byte *data, size_t bytes) {
  constexpr size_t kPiece = sizeof pool / 2;
  for (size_t done = 0; done < bytes; done += kPiece) {
    std::memcpy(data + done, &pool[(seed * 13 + done / 7) % kPiece],
                std::min(kPiece, bytes - done));
  }
}

// Zeros that take no room until they are written.
std::byte *reservation() {
  static void *const pages = mmap(nullptr, kReservation, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    std::perror("cannot reserve address space");
    std::abort();
  }
  return static_cast<std::byte *>(pages);
}

size_t size_of(int dtype) {
  constexpr std::array<size_t, 11> kSizes{0, 4, 2, 2, 1, 4, 8, 4, 1, 1, 1};
  return static_cast<size_t>(dtype) < kSizes.size() ? kSizes[dtype] : 0;
}

size_t saturated(size_t start, size_t count, size_t each) {
  size_t result = 0;
  return __builtin_mul_overflow(count, each, &result) ||
                 __builtin_add_overflow(result, start, &result)
             ? SIZE_MAX
             : result;
}

// Calls visit(start, bytes) for each row of a valid view.
template <class Visit> void for_each_row(const moekern_tensor &view, const Visit &visit) {
  const int last = view.rank - 1;
  const size_t element = size_of(view.dtype), cols = view.shape[last];
  const size_t rows = last > 0 ? view.shape[last - 1] : 1, planes = last > 1 ? view.shape[0] : 1;
  const bool strided = view.strides[last] != 0;
  const size_t row_stride = strided && last > 0 ? view.strides[last - 1] : cols;
  const size_t plane_stride = strided ? view.strides[0] : rows * cols;
  for (size_t plane = 0; plane < planes; ++plane) {
    for (size_t row = 0; row < rows; ++row) {
      const size_t first = plane * plane_stride + row * row_stride;
      visit(static_cast<std::byte *>(view.data) + first * element, cols * element);
    }
  }
}

// It reads padding too.
[[gnu::no_sanitize("address", "undefined")]] uint64_t hashed(uint64_t hash, const std::byte *data,
                                                             size_t bytes) {
  using Word [[gnu::may_alias]] = uint64_t;
  size_t at = 0;
  for (; at + sizeof(Word) <= bytes; at += sizeof(Word)) {
    hash = (hash << 7U | hash >> 57U) + *reinterpret_cast<const Word *>(data + at);
  }
  for (; at < bytes; ++at) {
    hash = hash * 257 + static_cast<uint8_t>(data[at]);
  }
  return hash;
}

} // namespace

void *forbidden() {
  alignas(256) static std::array<std::byte, 256> bytes;
  ASAN_POISON_MEMORY_REGION(bytes.data(), bytes.size());
  return bytes.data();
}

size_t span_of(const moekern_tensor &view) {
  if (view.rank < 1 || view.rank > MOEKERN_MAX_RANK || size_of(view.dtype) == 0) {
    return SIZE_MAX;
  }
  size_t elements = 1, last = 0;
  bool strided = false;
  for (int dim = 0; dim < view.rank; ++dim) {
    elements = saturated(0, elements, view.shape[dim]);
    last = saturated(last, view.shape[dim] - 1, view.strides[dim]);
    strided |= view.strides[dim] != 0;
  }
  return saturated(0, strided && elements != 0 ? saturated(last, 1, 1) : elements,
                   size_of(view.dtype));
}

Memory::~Memory() {
  clear();
  if (reserved_ != 0) {
    madvise(reservation(), reserved_, MADV_DONTNEED);
  }
}

void Memory::clear() {
  for (const std::span<std::byte> each : blocks_) {
    std::free(each.data());
  }
  blocks_.clear();
}

std::byte *Memory::block(size_t bytes) {
  if (bytes == 0) {
    return static_cast<std::byte *>(forbidden());
  }
  auto *data = static_cast<std::byte *>(std::malloc(bytes));
  pour(kWild, blocks_.size(), data, bytes);
  blocks_.emplace_back(data, bytes);
  return data;
}

std::byte *Memory::reserve(size_t bytes) {
  if (bytes > kReservation - reserved_) {
    return nullptr;
  }
  std::byte *plot = reservation() + reserved_;
  reserved_ += ceil_div(bytes, kPlot) * kPlot;
  return plot;
}

std::byte *Memory::block_or_none(size_t bytes) {
  return bytes <= kSmall ? block(bytes) : bytes < kImpossible ? nullptr : block(0);
}

std::byte *Memory::house(const moekern_tensor &view) {
  const size_t span = span_of(view);
  moekern_tensor elements = view;
  std::fill_n(elements.strides, MOEKERN_MAX_RANK, 0);
  return span > kSmall && span < kImpossible && span_of(elements) <= kSmall ? reserve(span)
                                                                            : block_or_none(span);
}

void Memory::pad(moekern_tensor &view) {
  size_t span = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.strides[dim] = dim == view.rank - 1 ? 1 : span + choices_.pick<size_t>({16, 0, 1, 3});
    span += (std::max<size_t>(view.shape[dim], 1) - 1) * view.strides[dim];
  }
}

void Memory::fill_integers(const moekern_tensor &view, Fill fill) {
  const size_t seed = choices_.below(256), element = size_of(view.dtype);
  std::minstd_rand random(seed + 1);
  const auto next = [&](size_t col) -> int64_t {
    const size_t bits = random() >> 4U;
    if (fill.kind == Fill::cycle) {
      return (col < fill.bound ? col + seed : bits) % fill.bound;
    }
    if (fill.kind == Fill::counts) { // as floats, these are from subnormal to the largest
      return seed % 2 == 0 ? bits % (seed + 1) : random() % 0x7F800000;
    }
    const auto bound = static_cast<int64_t>(fill.bound);
    const std::array<int64_t, 8> wild{-1,        bound,     bound + 1,        INT32_MAX,
                                      INT32_MIN, INT64_MIN, int64_t{1} << 32, INT64_MAX};
    return seed % 4 == 3 && bits % 4 == 0 ? wild[bits / 4 % wild.size()] : bits / 4 % fill.bound;
  };
  for_each_row(view, [&](std::byte *row, size_t bytes) {
    for (size_t col = 0; col < bytes / element; ++col) {
      const int64_t value = next(col);
      std::memcpy(row + col * element, &value, element);
    }
  });
}

moekern_tensor Memory::tensor(int dtype, Shape shape, Fill fill) {
  moekern_tensor view = dense(nullptr, dtype, shape);
  const size_t manner = choices_.below(256);
  const bool padded = manner % 8 == 7;
  if (padded) {
    pad(view);
  }
  const size_t span = span_of(view);
  if (span == 0 || choices_.vast) {
    view.data = manner % 2 == 1 && span == 0 ? forbidden() : span == 0 ? nullptr : reserve(span);
    return view;
  }
  std::byte *data = block(span);
  view.data = data;
  if (fill.kind != Fill::reals) {
    fill_integers(view, fill);
  } else if (manner < 192) {
    pour(kModerate, manner, data, span);
  }
  if (padded) {
    ASAN_POISON_MEMORY_REGION(data, span);
    for_each_row(view,
                 [](std::byte *row, size_t bytes) { ASAN_UNPOISON_MEMORY_REGION(row, bytes); });
  }
  return view;
}

uint64_t Memory::checksum() const {
  uint64_t hash = 0;
  for (const std::span<std::byte> each : blocks_) {
    hash = hashed(hash, each.data(), each.size());
  }
  return hash;
}

} // namespace sanitized
