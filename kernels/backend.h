// The interface between src/ and a back end. Arguments arrive checked, and scratch memory is as
// large as the back end asked for. Methods throw Failure, and any thread may call them.
#pragma once

#include "kernels/plan.h"

#include <memory>
#include <string>

namespace moekern {

struct BackendOptions {
  int kernels = MOEKERN_KERNELS_BEST;
  int threads = 0; // 0: one per usable processor
  bool pinned = false;
  std::string name{}; // of the processor
  int device = 0;
  bool pdl = true;
  int max_sms = 0; // 0: all
};

struct BackendInfo {
  int backend = 0; // MOEKERN_BACKEND_*
  int device = 0;
  int sm_version = 0;
  int workers = 0;
  std::string name;
  std::string kernels;
  size_t wide_alignment = 1;               // bytes, for the data and strides of "wide" tensors
  size_t wide_row_stride_limit = SIZE_MAX; // bytes; such a tensor's row stride is below this
  size_t wide_stride_limit = SIZE_MAX;     // and its other strides are below this
  bool runs_f32 = false;                   // f32 weights and activations
};

// A workspace and a stream, for one call at a time.
struct Resources {
  void *scratch = nullptr; // 16-byte aligned; holds anything
  size_t scratch_bytes = 0;
  void *counters = nullptr; // zero when the workspace is made; every call leaves them zero
  void *stream = nullptr;
};

// A planned layer. It may refer to its back end, which outlives it.
class LayerRunner {
public:
  virtual ~LayerRunner() = default;
  // Never decreases as either argument grows, and is cheap: every run asks.
  virtual size_t scratch_bytes(int tokens, int top_k) const = 0;
  // For the call's first chunk. It reads shapes and dtypes only. Here and in `run` there is at
  // least one token.
  virtual LayerPlan plan(const LayerCall &call) const = 0;
  virtual void run(const LayerCall &call, const Resources &resources) const = 0;
};

class Exchanger; // see exchange/exchanger.h
struct ExchangeOptions;

class Backend {
public:
  virtual ~Backend() = default;
  virtual const BackendInfo &info() const = 0;

  // 256-byte aligned and uninitialised.
  virtual void *allocate(size_t bytes) = 0;
  virtual void release(void *data) noexcept = 0;
  // Blocks until done. Either side may be host memory.
  virtual void copy(void *destination, const void *source, size_t bytes, void *stream) = 0;
  virtual void synchronize(void *stream) = 0;
  // A workspace's, or null if it needs none. Neither this nor their return waits for the device.
  virtual std::shared_ptr<void> lend_counters() = 0;
  // False only if kernels are known to be unable to address `data`.
  virtual bool can_address(const void *data) const = 0;

  // Whether its expert GEMMs take this pair.
  virtual bool runs(Layout weights, ActivationType activations) const = 0;

  virtual std::unique_ptr<LayerRunner> make_layer(const LayerSpec &spec) = 0;
  // Waits for no peer. The result may refer to this back end, which outlives it.
  virtual std::unique_ptr<Exchanger> make_exchanger(const ExchangeOptions &options) = 0;

  // These read shapes and dtypes only.
  virtual size_t align_scratch_bytes(const AlignCall &call) const = 0;
  virtual size_t gemm_scratch_bytes(const GemmCall &call) const = 0;

  // Only align is called with zero rows, since it has padding to write.
  virtual void route(const RouteCall &call, void *stream) = 0;
  virtual void align(const AlignCall &call, const Resources &resources) = 0;
  virtual void quantize(const QuantizeCall &call, void *stream) = 0;
  // Only for a back end without runs_f32.
  virtual void convert(const ConvertCall & /*call*/, void * /*stream*/) {}
  virtual void gemm(const GemmCall &call, const Resources &resources) = 0;
  virtual void combine(const CombineCall &call, void *stream) = 0;
  virtual void normalize(const NormCall &call, void *stream) = 0;
  virtual void linear(const LinearCall &call, void *stream) = 0;
  virtual void repack(const RepackCall &call, void *stream) = 0;
  // Writes the bytes that each expert needs. `call.packed` has no memory.
  virtual void measure(const PackCall &call, int64_t *bytes, void *stream) = 0;
  virtual void pack(const PackCall &call, void *stream) = 0;
};

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions &options);

// Defined if MOEKERN_WITH_CUDA is. Throws UNAVAILABLE, with the reason, if there is no usable GPU.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions &options);

// Likewise defined. Adds CUDA's part, whether or not there is a driver.
void describe_cuda(moekern_library_info &info);

} // namespace moekern
