// Loading and launching kernels, with failures as exceptions.
#pragma once

#include "kernels/cuda/runtime/architecture.h"
#include "kernels/cuda/runtime/driver.h"

#include <array>
#include <type_traits>
#include <vector>

namespace moekern::cuda {

struct Grid {
  int blocks = 1;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;
};

// The library's kernels in one CUDA context, which must be current. Left to the runtime, a kernel
// would be loaded at its first launch, which a graph capture forbids, and looked up at every one.
class Kernels {
public:
  // `architecture` is that of the code that runs. Older code does not wait, and so gets no PDL.
  Kernels(const Driver &driver, int architecture, bool pdl)
      : driver_(driver), architecture_(architecture),
        pdl_(pdl && has_dependent_launch(architecture)) {}

  int architecture() const { return architecture_; }
  bool pdl() const { return pdl_; }

  template <class Params> void load(void (*kernel)(Params), size_t most_shared_bytes = 0) {
    load(reinterpret_cast<const void *>(kernel), most_shared_bytes);
  }
  void launch(const void *kernel, const Grid &grid, CUstream stream, const void *params) const;

private:
  struct Loaded {
    const void *kernel;
    CUfunction function;
  };

  void load(const void *kernel, size_t most_shared_bytes);

  const Driver &driver_;
  int architecture_;
  bool pdl_;
  std::vector<Loaded> loaded_;
};

struct Stream {
  const Kernels &kernels;
  CUstream handle;
};

// The kernel must call wait_for_previous_kernel before it touches what earlier ones may.
template <class Params>
void launch(void (*kernel)(Params), const Grid &grid, const Stream &stream,
            const std::type_identity_t<Params> &params) {
  stream.kernels.launch(reinterpret_cast<const void *>(kernel), grid, stream.handle, &params);
}

} // namespace moekern::cuda
