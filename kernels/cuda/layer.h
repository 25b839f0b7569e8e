#pragma once

#include "kernels/cuda/device.h"
#include "kernels/cuda/launch.h"

namespace moekern::cuda {

std::unique_ptr<LayerRunner> make_layer(const Device &device, const Kernels &kernels,
                                        const LayerSpec &spec);

} // namespace moekern::cuda
