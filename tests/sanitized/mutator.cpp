#include "mutator.h"

#include <bit>
#include <cfloat>
#include <climits>
#include <cmath>

namespace sanitized {
namespace {

template <class T> T get(const void *address) {
  T value;
  std::memcpy(static_cast<void *>(&value), address, sizeof value);
  return value;
}

bool is_real(const void *data) { return data != nullptr && data != forbidden(); }

} // namespace

Mutator::~Mutator() {
  for (; !saved_.empty(); saved_.pop_back()) {
    std::memcpy(saved_.back().address, &saved_.back().value, saved_.back().bytes);
  }
}

template <class T> void Mutator::set(void *address, const T &value) {
  std::memcpy(&saved_.emplace_back(Saved{address, sizeof value}).value, address, sizeof value);
  std::memcpy(address, static_cast<const void *>(&value), sizeof value);
}

// Near the value, near a power of two as the limits are, or the value again once it is truncated
// or a product with it has wrapped round.
size_t Mutator::other_size(size_t value) {
  const size_t power = size_t{1} << choices_.below(64);
  return choices_.pick<size_t>({value + 1, value - 1, 0, 1, value * 2, value / 2, value + 16,
                                choices_.below(256), power, power + 1, power - 1, value + power,
                                value + (size_t{1} << 32U), -value, SIZE_MAX});
}

const Mutator::Field &Mutator::any_like(const Field &field) {
  for (size_t at = choices_.below(fields_.size());; at = (at + 1) % fields_.size()) {
    if (fields_[at].kind == field.kind && fields_[at].type == field.type) {
      return fields_[at];
    }
  }
}

// Gives an array memory for its present count, and repeats its first contents there.
void Mutator::move_array(const Field &field, size_t misalignment) {
  size_t bytes = 0;
  if (get<void *>(field.address) == nullptr) {
    return;
  }
  if (__builtin_mul_overflow(*field.count, field.element, &bytes) || bytes > SIZE_MAX / 2) {
    return set(field.address, forbidden());
  }
  std::byte *data = memory_.block_or_none(bytes + misalignment);
  if (is_real(data)) {
    data += misalignment;
    for (size_t done = 0; done < bytes && field.element > 1; done += field.bytes) {
      std::memcpy(data + done, field.target, std::min(field.bytes, bytes - done));
    }
  }
  set(field.address, data);
}

void Mutator::mutate_size(void *address) {
  set(address, other_size(get<size_t>(address)));
  for (const Field &field : fields_) {
    if (field.count == address) {
      move_array(field, 0);
    }
  }
}

void Mutator::mutate_descriptor(const Field &field) {
  if (field.target == nullptr || choices_.one_in(4)) {
    return set(field.address, choices_.flip() ? nullptr : any_like(field).target);
  }
  const size_t claimed =
      choices_.pick<size_t>({4 * choices_.below(field.bytes / 4), field.bytes - 8, field.bytes + 8,
                             4096, other_size(field.bytes)});
  const size_t bytes = claimed > 4096 ? sizeof claimed : std::max(claimed, sizeof claimed);
  std::byte *copy = memory_.block(bytes);
  std::memset(copy, 0, bytes);
  std::memcpy(copy, field.target, std::min(bytes, field.bytes));
  std::memcpy(copy, &claimed, sizeof claimed);
  if (bytes > field.bytes && choices_.flip()) {
    copy[choices_.from(field.bytes, bytes - 1)] = std::byte{1};
  }
  set(field.address, copy);
}

// Moves two views into one block, where they overlap, interleave or just touch.
void Mutator::overlap(const Field &field, const Field &other) {
  auto first = get<moekern_tensor>(field.address), second = get<moekern_tensor>(other.address);
  if (choices_.flip() && first.rank == 2 && second.rank == 2) {
    first.strides[0] = second.strides[0] = 2 * std::max(first.shape[1], second.shape[1]);
    first.strides[1] = second.strides[1] = 1;
  }
  const size_t span = span_of(first), other_span = span_of(second);
  if (std::max(span, other_span) > SIZE_MAX / 4) {
    return;
  }
  const size_t offset = choices_.pick<size_t>({0, span, 8 * choices_.below(32)});
  if (std::byte *data = memory_.block_or_none(std::max(span, offset + other_span)); is_real(data)) {
    first.data = data;
    second.data = data + offset;
    set(field.address, first);
    set(other.address, second);
  }
}

void Mutator::mutate_tensor(const Field &field) {
  auto view = get<moekern_tensor>(field.address);
  const int rank = std::clamp(view.rank, 1, MOEKERN_MAX_RANK);
  const size_t dim = choices_.below(rank);
  switch (view.dtype == MOEKERN_DTYPE_NONE ? 0 : choices_.below(10)) {
  case 0:
    view = get<moekern_tensor>(any_like(field).address);
    break;
  case 1:
    view.dtype = choices_.pick({choices_.up_to(10), 0, -1, view.dtype ^ 32, INT_MAX});
    break;
  case 2:
    view.rank = choices_.pick({rank - 1, rank + 1, 5, -1, INT_MAX});
    break;
  case 3:
  case 4:
    view.shape[dim] = other_size(view.shape[dim]);
    break;
  case 5:
  case 6:
    for (size_t at = rank, stride = 1; at-- > 0; stride *= view.shape[at]) {
      stride = view.strides[at] = at == dim ? other_size(stride) : stride;
    }
    break;
  case 7:
    return overlap(field, any_like(field));
  case 8: // the same view with wild contents, or none
    view.data = choices_.flip() ? nullptr : memory_.house(view);
    return set(field.address, view);
  default: // where no memory can be, or out of line
    const size_t span = span_of(view), shift = choices_.from(1, 8);
    std::byte *data = span < SIZE_MAX / 2 ? memory_.block_or_none(span + shift) : nullptr;
    view.data = is_real(data) ? data + shift : data;
    if (span > 16 && choices_.flip()) {
      view.data = std::bit_cast<void *>(UINTPTR_MAX - 15);
    }
    return set(field.address, view);
  }
  view.data = memory_.house(view);
  set(field.address, view);
}

void Mutator::mutate_one() {
  const Field &field = fields_[choices_.below(fields_.size())];
  switch (field.kind) {
  case Kind::size:
    return mutate_size(field.address);
  case Kind::integer:
    return set(field.address, choices_.pick({choices_.up_to(10), choices_.up_to(3), -1,
                                             static_cast<int>(other_size(0)), INT_MIN, INT_MAX}));
  case Kind::real:
    return set(field.address, choices_.pick({NAN, INFINITY, -INFINITY, -1.0F, -0.0F, 1.0F, FLT_MAX,
                                             FLT_TRUE_MIN}));
  case Kind::handle:
    return set(field.address, choices_.one_in(4) ? other_size(get<size_t>(field.address))
                                                 : handles_[choices_.below(handles_.size())]);
  case Kind::tensor:
    return mutate_tensor(field);
  case Kind::descriptor:
    return mutate_descriptor(field);
  case Kind::opaque:
    return set(field.address, get<void *>(field.address) == nullptr ? forbidden() : nullptr);
  case Kind::array:
    if (field.element == 1 && choices_.flip()) {
      return move_array(field, choices_.from(1, 16));
    }
    [[fallthrough]];
  case Kind::pointer:
    return set(field.address, static_cast<void *>(nullptr));
  }
}

} // namespace sanitized
