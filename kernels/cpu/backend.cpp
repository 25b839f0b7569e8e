#include "kernels/backend.h"

#include "kernels/cpu/stages.h"
#include "kernels/exchange/exchanger.h"
#include "kernels/failure.h"

#include <cstdlib>
#include <cstring>
#include <string>

namespace moekern::cpu {
namespace {

class CpuBackend final : public Backend {
public:
  explicit CpuBackend(const BackendOptions &options)
      : machine_{choose_kernels(options.kernels), Pool(options.threads, options.pinned)},
        info_{.backend = MOEKERN_BACKEND_CPU,
              .workers = machine_.pool.threads(),
              .name = options.name,
              .kernels = machine_.kernels.name,
              .runs_f32 = true} {}

  const BackendInfo &info() const override { return info_; }

  void *allocate(size_t bytes) override {
    void *data = nullptr;
    if (posix_memalign(&data, 256, bytes) != 0) {
      throw Failure(MOEKERN_STATUS_OUT_OF_MEMORY,
                    "bytes is " + std::to_string(bytes) + ", more than the system can allocate");
    }
    return data;
  }

  void release(void *data) noexcept override { std::free(data); }

  void copy(void *destination, const void *source, size_t bytes, void * /*stream*/) override {
    std::memmove(destination, source, bytes);
  }

  void synchronize(void * /*stream*/) override {}

  std::shared_ptr<void> lend_counters() override { return nullptr; }

  bool can_address(const void * /*data*/) const override { return true; }

  bool runs(Layout weights, ActivationType activations) const override {
    return machine_.kernels.multiply_for(weights, activations) != nullptr;
  }

  std::unique_ptr<LayerRunner> make_layer(const LayerSpec &spec) override {
    return cpu::make_layer(machine_, spec);
  }

  std::unique_ptr<Exchanger> make_exchanger(const ExchangeOptions &options) override {
    return cpu::make_exchanger(machine_, options);
  }

  size_t align_scratch_bytes(const AlignCall &call) const override {
    Scratch scratch;
    take_align_memory(call.meaning.experts, scratch);
    return scratch.bytes_needed();
  }

  size_t gemm_scratch_bytes(const GemmCall &call) const override {
    Scratch scratch;
    reserve_gemm_memory(machine_, call, scratch);
    return scratch.bytes_needed();
  }

  void route(const RouteCall &call, void * /*stream*/) override {
    cpu::route(machine_, call, *std::make_unique_for_overwrite<RouteMemory>());
  }

  void align(const AlignCall &call, const Resources &resources) override {
    cpu::align(call, Scratch(resources.scratch));
  }

  void quantize(const QuantizeCall &call, void * /*stream*/) override {
    cpu::quantize(machine_, call);
  }

  void gemm(const GemmCall &call, const Resources &resources) override {
    cpu::gemm(machine_, call, Scratch(resources.scratch));
  }

  void combine(const CombineCall &call, void * /*stream*/) override {
    cpu::combine(machine_, call);
  }

  void normalize(const NormCall &call, void * /*stream*/) override {
    cpu::normalize(machine_, call);
  }

  void linear(const LinearCall &call, void * /*stream*/) override {
    cpu::linear(machine_, call, *std::make_unique_for_overwrite<LinearMemory>());
  }

  void repack(const RepackCall &call, void * /*stream*/) override { cpu::repack(machine_, call); }

  void measure(const PackCall &call, int64_t *bytes, void * /*stream*/) override {
    cpu::measure(machine_, call, bytes);
  }

  void pack(const PackCall &call, void * /*stream*/) override { cpu::pack(machine_, call); }

private:
  Machine machine_;
  BackendInfo info_;
};

} // namespace
} // namespace moekern::cpu

std::unique_ptr<moekern::Backend> moekern::make_cpu_backend(const BackendOptions &options) {
  return std::make_unique<cpu::CpuBackend>(options);
}
