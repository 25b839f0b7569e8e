#pragma once

#include "kernels/cuda/layer/layer_paths.h"
#include "kernels/cuda/runtime/device.h"

namespace moekern::cuda {

class CudaLayer final : public LayerRunner {
public:
  CudaLayer(const Device &device, const Kernels &kernels, const LayerSpec &spec);

  size_t scratch_bytes(int tokens, int top_k) const override;
  void run(const LayerCall &call, const Resources &resources) const override;

  // Launches what of the routing cannot be left to the kernels that follow. An exchange calls it
  // with zero tokens too.
  void begin_routing(Chunk &chunk) const;
  const PlannedLayer &planned() const { return layer_; }
  const GeneralPath &general() const { return general_; }

private:
  PlannedLayer layer_;
  GeneralPath general_;
  DecodePath decode_;
  const Kernels &kernels_;
  RouterPlan router_;
};

std::unique_ptr<LayerRunner> make_layer(const Device &device, const Kernels &kernels,
                                        const LayerSpec &spec);

} // namespace moekern::cuda
