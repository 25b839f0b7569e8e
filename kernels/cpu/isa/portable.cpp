// The kernels for any processor.
#include "kernels/cpu/isa/quads.h"

namespace moekern::cpu {
namespace {

struct Portable : Quads<Portable> {};

} // namespace

const Kernels kPortableKernels = kernels_for<Portable>("portable");

} // namespace moekern::cpu
