// One rank of an exchange on a GPU.
#pragma once

#include "kernels/cuda/exchange/exports.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/exchange/exchanger.h"

namespace moekern::cuda {

void load_exchange_kernels(Kernels &kernels);

std::unique_ptr<Exchanger> make_exchanger(const Device &device, const Kernels &kernels,
                                          Exports &exports, const ExchangeOptions &options);

} // namespace moekern::cuda
