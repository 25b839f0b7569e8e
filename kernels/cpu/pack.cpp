// Shares the work of kernels/formats/pack.h among the threads.
#include "kernels/formats/pack.h"

#include "kernels/cpu/stages.h"

#include <algorithm>
#include <cstring>

namespace moekern::cpu {
namespace {

// 128 rows, which fill a cache line of the source whichever way that lies.
constexpr int kBandLines = 64;

// `call` is a copy, which the compiler knows that no store changes.
template <class Source>
[[gnu::flatten]] void pack_band(const PackCall call, int expert, int first_line, int end_line) {
  for (int step = 0; step < ceil_div(call.packed.cols, packing::kStepCols); ++step) {
    for (int line = first_line; line < end_line; ++line) {
      packing::pack_line<Source>(call, expert, line, step, [](char *address, uint32_t word) {
        std::memcpy(address, &word, sizeof word);
      });
    }
  }
}

} // namespace

void pack(const Machine &machine, const PackCall &call) {
  const int lines = packing::lines_of(call.packed.rows);
  const int bands = ceil_div(lines, kBandLines);
  machine.pool.for_each_row(
      call.packed.experts * bands, int64_t{kBandLines} * call.packed.cols, [&](int index) {
        const int first = index % bands * kBandLines;
        packing::visit_source(call.encoding, [&]<class Source>(Source) {
          pack_band<Source>(call, index / bands, first, std::min(lines, first + kBandLines));
        });
      });
}

} // namespace moekern::cpu
