// The cards by which ranks find each other, and check that they agree.
#pragma once

#include "kernels/exchange/exchanger.h"

#include <vector>

namespace moekern {

// No two calls give the same one.
moekern_exchange_card make_card(const ExchangeOptions &options, const Address &address);

// Refuses all but one card for each rank, in their order and in agreement. The verdict depends on
// the cards alone, so every rank reaches the same.
std::vector<Address> read_cards(const moekern_exchange_card *cards, size_t count);

} // namespace moekern
