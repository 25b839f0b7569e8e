// Asks the processor, and Linux, which kernels can run.
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace moekern::cpu {
namespace {

#ifdef __x86_64__

// Every processor with these two has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

// Linux refuses if a thread has a signal stack that is too small for the tiles.
bool obtain_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22U | 1U << 24U | 1U << 25U;
  constexpr int kRequestPermission = 0x1023; // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  unsigned other = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &other, &other, &other, &features) != 0 &&
         (features & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

const Kernels &best_within(int wanted) {
  if (!has_avx2()) {
    return kPortableKernels;
  }
  if (wanted == MOEKERN_KERNELS_AVX2 || !has_avx512()) {
    return kAvx2Kernels;
  }
  return wanted == MOEKERN_KERNELS_AVX512 || !obtain_amx() ? kAvx512Kernels : kAmxKernels;
}

#elif defined(__aarch64__)

const Kernels &best_within(int /*wanted*/) {
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? kNeonKernels : kPortableKernels;
}

#else

const Kernels &best_within(int /*wanted*/) { return kPortableKernels; }

#endif

} // namespace

const Kernels &choose_kernels(int wanted) {
  return wanted == MOEKERN_KERNELS_PORTABLE ? kPortableKernels : best_within(wanted);
}

} // namespace moekern::cpu
