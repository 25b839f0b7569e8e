// AMX's eight tile registers. The compilers' intrinsics do not say what memory they touch.
#pragma once

#include <array>
#include <cpuid.h>
#include <cstddef>
#include <cstdint>
#include <sys/syscall.h>
#include <unistd.h>

namespace moekern::cpu::amx {

constexpr int kTileRows = 16;
constexpr int kTileBytes = 64; // of a row

struct Shape {
  int rows = kTileRows;
  int bytes = kTileBytes;
};

// Whether this process may use them. Linux refuses if a thread's signal stack is too small for
// them.
inline bool obtain() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22U | 1U << 24U | 1U << 25U;
  constexpr int kRequestPermission = 0x1023; // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  unsigned other = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &other, &other, &other, &features) != 0 &&
         (features & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Shapes the tiles while it lives. Afterwards the thread has no state of theirs to save.
class Tiles {
public:
  explicit Tiles(const std::array<Shape, 8> &shapes) {
    struct {
      std::array<uint8_t, 16> palette{1};
      std::array<uint16_t, 16> bytes{};
      std::array<uint8_t, 16> rows{};
    } configuration;
    for (size_t tile = 0; tile < shapes.size(); ++tile) {
      configuration.bytes[tile] = shapes[tile].bytes;
      configuration.rows[tile] = shapes[tile].rows;
    }
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  ~Tiles() { asm volatile("tilerelease"); }
  Tiles(const Tiles &) = delete;
  Tiles &operator=(const Tiles &) = delete;
  Tiles(Tiles &&) = delete;
  Tiles &operator=(Tiles &&) = delete;
};

template <int kTile> void clear() { asm volatile("tilezero %%tmm%c0" : : "i"(kTile)); }

template <int kTile> void load(const void *rows, ptrdiff_t stride = kTileBytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile> void store(void *rows) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)"
               :
               : "r"(rows), "r"(ptrdiff_t{kTileBytes}), "i"(kTile)
               : "memory");
}

// These add to sums[m][n] the products of row m of kLeft with word n of each row of kRight.
template <int kSums, int kLeft, int kRight> void multiply_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

template <int kSums, int kLeft, int kRight> void multiply_int8() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

} // namespace moekern::cpu::amx
