// Turns bf16 weights into the layout of lossless.h, on the CPU and the GPU alike.
//
// It takes two rounds. In the first, each step is written by itself. In the second, those that
// overflow get their entries in order, so the bytes depend on the weights alone.
#pragma once

#include "kernels/formats/packing.h"

namespace moekern::packing {

// One step of one expert. Steps are counted through all its panels. Words are written by calls of
// store(address, word).
class LosslessStep {
public:
  static constexpr int count(const Matrix &matrix) {
    return matrix.rows / kPanelRows * ceil_div(matrix.cols, kStepCols);
  }

  constexpr LosslessStep(const PackCall &call, int expert, int index)
      : call_(call), expert_(expert), index_(index) {
    const int steps = ceil_div(call.packed.cols, kStepCols);
    const int first_col = index % steps * kStepCols;
    source_ = static_cast<const uint16_t *>(call.values.data) +
              call.values.index(expert, index / steps * kPanelRows) + first_col;
    cols_ = call.packed.cols - first_col < kStepCols ? call.packed.cols - first_col : kStepCols;
  }

  // The entries that it needs. The call needs no memory to write to.
  constexpr int measure() const {
    return entries_of(encode([](int /*offset*/, uint32_t /*word*/) {}));
  }

  template <class Store> constexpr void write(Store store) const {
    char *const step = start();
    const Words slots = encode([&](int offset, uint32_t word) { store(step + offset, word); });
    store(step + slot_offset(0), slots[0]);
    store(step + slot_offset(1), slots[1]);
    store(step + slot_offset(2), slots[2]);
    store(step + slot_offset(3), slots[3]);
  }

  // What `measure` gives, from the step as it is written.
  constexpr int entries() const { return entries_of({read_slot(0), read_slot(1)}); }

  // For a written step that has entries, from index `first` on. If they lack room, it gets an index
  // that no overflow area holds.
  template <class Store> constexpr void write_entries(uint32_t first, Store store) const {
    const Matrix &packed = call_.packed;
    const Overflow overflow =
        overflow_of(expert_start(), packed.rows, packed.row_stride, packed.overflow_entries);
    const uint32_t lanes = read_slot(1);
    const bool fits = first + std::popcount(lanes) <= overflow.entries;
    store(start() + slot_offset(2), fits ? first : 1U << 31U);
    for (int lane = 0; fits && lane < kLanes; ++lane) {
      if ((lanes >> lane & 1U) == 0) {
        continue;
      }
      const uint32_t own = spread_bases(read(lane / 4 * 2), read(lane / 4 * 2 + 1));
      char *entry = const_cast<char *>(overflow.data) + size_t{first++} * kEntryBytes;
      for (int slice = 0; slice < kSlices; ++slice, entry += kWordBytes) {
        store(entry,
              split(lane, slice, 0, own).rest | place_half(split(lane, slice, 1, own).rest, 1));
      }
    }
  }

private:
  // Four weights of a lane, as words of bytes.
  struct Parts {
    uint32_t low;
    uint32_t codes; // with the signs
    uint32_t rest;  // of the distance from the base, modulo 128
    uint32_t flips; // where high_bytes is wrong
  };

  // Those found so far.
  struct Exceptions {
    Words slots{};
    uint32_t lanes = 0;
    int count = 0;

    constexpr void add(int lane, int slice, int half, uint32_t flips) {
      for (int byte = 0; flips != 0; ++byte, flips >>= 8U) {
        if ((flips & 0xFFU) != 0) {
          slots = {make_slot(lane, slice, half, byte, flips & 0xFFU), slots[0], slots[1], slots[2]};
          lanes |= 1U << lane;
          ++count;
        }
      }
    }
  };

  static constexpr int slot_offset(int slot) { return kSlotsOffset + slot * kWordBytes; }

  static constexpr int entries_of(const Words &slots) {
    return slots[0] == kOverflows ? std::popcount(slots[1]) : 0;
  }

  static constexpr int magnitude_of(uint16_t weight) { return weight >> 8U & 0x7F; }

  constexpr char *expert_start() const {
    return static_cast<char *>(const_cast<void *>(call_.packed.data)) +
           expert_ * call_.packed.expert_stride;
  }

  constexpr char *start() const { return expert_start() + int64_t{index_} * kLosslessStepBytes; }

  constexpr uint32_t read(int offset) const { return static_cast<uint8_t>(start()[offset]); }

  constexpr uint32_t read_slot(int slot) const {
    const int at = slot_offset(slot);
    return read(at) | read(at + 1) << 8U | read(at + 2) << 16U | read(at + 3) << 24U;
  }

  constexpr const uint16_t *row(int index) const {
    return source_ + index * call_.values.row_stride;
  }

  // That of the window with the most weights. One such starts at a weight, or is the highest.
  constexpr uint32_t choose_base(int index) const {
    const uint16_t *weights = row(index);
    int base = kHighestBase;
    int highest = 0;
    for (int col = 0; col < cols_; ++col) {
      const int magnitude = magnitude_of(weights[col]);
      base = magnitude < base ? magnitude : base;
      highest = magnitude > highest ? magnitude : highest;
    }
    int best = base;
    if (highest < base + kWindow) {
      return best;
    }
    for (int most = 0;;) {
      int held = 0;
      int next = kHighestBase;
      for (int col = 0; col < cols_; ++col) {
        const int magnitude = magnitude_of(weights[col]);
        held += magnitude >= base && magnitude < base + kWindow ? 1 : 0;
        next = magnitude > base && magnitude < next ? magnitude : next;
      }
      if (held > most) {
        most = held;
        best = base;
      }
      if (highest < base + kWindow) {
        return best;
      }
      base = next;
    }
  }

  // Past the last column a weight is its row's base, which is finite.
  constexpr Parts split(int lane, int slice, int half, uint32_t bases) const {
    const int col = slice * kSliceCols + col_of(lane, 2 * half);
    if (col >= cols_) {
      return {};
    }
    const uint16_t *upper = row(lane / 4) + col;
    const uint16_t *lower = row(lane / 4 + kLines) + col;
    constexpr uint32_t kLowBytes = 0x00FF00FF;
    const uint32_t even = upper[0] | uint32_t{lower[0]} << 16U;
    const uint32_t odd = upper[1] | uint32_t{lower[1]} << 16U;
    const uint32_t high = (even >> 8U & kLowBytes) | (odd & ~kLowBytes);
    const uint32_t distances = ((high | kSigns) - bases) & ~kSigns;
    const uint32_t codes = (high & kSigns) | (distances & kCodeBits);
    return {(even & kLowBytes) | (odd & kLowBytes) << 8U, codes, distances & ~kCodeBits,
            high ^ high_bytes(codes, bases, 0)};
  }

  // Calls put(offset, word) for all but the slots, which it returns.
  template <class Put> constexpr Words encode(Put put) const {
    Exceptions exceptions;
    uint32_t both_lines = 0; // their bases
    for (int line = 0; line < kLines; ++line) {
      const uint32_t upper = choose_base(line);
      const uint32_t lower = choose_base(line + kLines);
      both_lines = both_lines >> 16U | upper << 16U | lower << 24U;
      if (line % 2 == 1) {
        put(line / 2 * kWordBytes, both_lines);
      }
      for (int word = 0; word < kLineBytes / kWordBytes; ++word) {
        const int lane = line * 4 + word / kSlices;
        const int slice = word % kSlices;
        uint32_t codes = 0;
        for (int half = 0; half < 2; ++half) {
          const Parts parts = split(lane, slice, half, spread_bases(upper, lower));
          codes |= place_half(parts.codes, half);
          put(plane_offset(1 + half, lane) + slice * kWordBytes, parts.low);
          exceptions.add(lane, slice, half, parts.flips);
        }
        put(plane_offset(0, lane) + slice * kWordBytes, codes);
      }
    }
    return exceptions.count > kSlices ? Words{kOverflows, exceptions.lanes} : exceptions.slots;
  }

  const PackCall &call_;
  int expert_;
  int index_;
  const uint16_t *source_ = nullptr; // its first weight
  int cols_ = 0;
};

} // namespace moekern::packing
