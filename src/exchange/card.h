// The cards by which ranks find each other, and check that they agree.
#pragma once

#include "kernels/exchange/exchanger.h"

#include <vector>

namespace moekern {

// No two calls give the same one.
moekern_exchange_card make_card(const ExchangeOptions &options, const Address &address);

// Notes the handle of the card's exchange, by which ranks of one process find each other.
void sign_card(moekern_exchange_card &card, moekern_exchange handle);
// It may be another process's, and so mean something else here, or nothing.
moekern_exchange handle_in(const moekern_exchange_card &card);

// Refuses all but one card for each rank, in their order and in agreement. The verdict depends on
// the cards alone, so every rank reaches the same.
std::vector<Address> read_cards(const moekern_exchange_card *cards, size_t count);

} // namespace moekern
