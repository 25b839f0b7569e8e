// Checks the options that an exchange is created from.
#pragma once

#include "kernels/exchange/exchanger.h"

namespace moekern {

ExchangeOptions read_exchange_options(const Backend &backend,
                                      const moekern_exchange_options *source);

} // namespace moekern
