// Shares the work of kernels/formats/pack.h and lossless_pack.h among the threads.
#include "kernels/formats/pack.h"

#include "kernels/cpu/stages.h"
#include "kernels/formats/lossless_pack.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

namespace moekern::cpu {
namespace {

using packing::LosslessStep;

constexpr auto kStoreWord = [](char *address, uint32_t word) {
  std::memcpy(address, &word, sizeof word);
};

// 128 rows, which fill a cache line of the source whichever way that lies.
constexpr int kBandLines = 64;

// `call` is a copy, which the compiler knows that no store changes.
template <class Packer>
[[gnu::flatten]] void pack_band(const PackCall call, int expert, int first_line, int end_line) {
  std::array<Packer, kBandLines> packers;
  for (int line = first_line; line < end_line; ++line) {
    packers[line - first_line] = Packer(call, expert, line);
  }
  for (int step = 0; step < ceil_div(call.packed.cols, packing::kStepCols); ++step) {
    for (int line = first_line; line < end_line; ++line) {
      packers[line - first_line].write(call, step, kStoreWord);
    }
  }
}

// Calls use(expert, step) for every step, a panel to a thread.
template <class Use> void for_each_step(const Machine &machine, const PackCall &call, Use use) {
  const int panels = call.packed.rows / packing::kPanelRows;
  const int steps = ceil_div(call.packed.cols, packing::kStepCols);
  machine.pool.for_each_row(
      call.packed.experts * panels, int64_t{packing::kPanelRows} * call.packed.cols,
      [&](int panel) {
        const PackCall own = call; // as in pack_band
        for (int step = 0; step < steps; ++step) {
          use(panel / panels, LosslessStep(own, panel / panels, panel % panels * steps + step));
        }
      });
}

void pack_lossless(const Machine &machine, const PackCall &call) {
  for_each_step(machine, call,
                [](int /*expert*/, const LosslessStep &step) { step.write(kStoreWord); });
  const int steps = LosslessStep::count(call.packed);
  machine.pool.for_each_row(call.packed.experts, steps, [&](int expert) {
    for (int index = 0, first = 0; index < steps; ++index) {
      const LosslessStep step(call, expert, index);
      if (const int entries = step.entries(); entries > 0) {
        step.write_entries(first, kStoreWord);
        first += entries;
      }
    }
  });
}

} // namespace

void measure(const Machine &machine, const PackCall &call, int64_t *bytes) {
  const Matrix &matrix = call.packed;
  std::fill_n(bytes, matrix.experts,
              packing::expert_bytes(matrix.format, matrix.rows, matrix.cols));
  if (matrix.format.layout == layouts::kLossless) {
    for_each_step(machine, call, [&](int expert, const LosslessStep &step) {
      if (const int64_t entries = step.measure(); entries > 0) {
        std::atomic_ref(bytes[expert]) += entries * packing::kEntryBytes;
      }
    });
  }
}

void pack(const Machine &machine, const PackCall &call) {
  if (call.packed.format.layout == layouts::kLossless) {
    pack_lossless(machine, call);
    return;
  }
  const int lines = packing::lines_of(call.packed.rows);
  const int bands = ceil_div(lines, kBandLines);
  machine.pool.for_each_row(
      call.packed.experts * bands, int64_t{kBandLines} * call.packed.cols, [&](int index) {
        const int first = index % bands * kBandLines;
        packing::visit_packer(call, [&]<class Packer>(Packer) {
          pack_band<Packer>(call, index / bands, first, std::min(lines, first + kBandLines));
        });
      });
}

} // namespace moekern::cpu
