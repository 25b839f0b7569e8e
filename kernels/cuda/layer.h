#pragma once

#include "kernels/cuda/device.h"

namespace moekern::cuda {

std::unique_ptr<LayerRunner> make_layer(const Device &device, const LayerSpec &spec);

} // namespace moekern::cuda
