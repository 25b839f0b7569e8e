// Asks the processor, and Linux, which kernels can run.
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include "kernels/cpu/gemm/amx.h"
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

// Intel's processors issue these dot products at no more than half the rate of multiply-adds.
bool has_fast_bf16() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

const Kernels &best_within(int wanted) {
  if (!has_avx2()) {
    return kPortableKernels;
  }
  if (wanted == MOEKERN_KERNELS_AVX2 || !has_avx512()) {
    return kAvx2Kernels;
  }
  if (wanted != MOEKERN_KERNELS_AVX512 && amx::obtain()) {
    return kAmxKernels;
  }
  return has_fast_bf16() ? kAvx512Bf16Kernels : kAvx512Kernels;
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
