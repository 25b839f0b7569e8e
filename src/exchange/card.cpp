#include "src/exchange/card.h"

#include "src/core/fields.h"

#include <cstring>
#include <random>

namespace moekern {
namespace {

constexpr int kMark = 0x6D6F6578; // "moex"

// The release stays first, so that any two releases can tell that they differ.
constexpr std::array kTerms{
    "MOEKERN_VERSION", "ranks", "experts", "top_k", "hidden", "capacity",  "route_capacity",
    "payload_scales",  "dtype", "payload", "mode",  "counts", "transport", "nccl_comm != NULL"};
constexpr size_t kRanksTerm = 1;

struct Card {
  int mark;
  int rank;
  std::array<int, kTerms.size()> terms;
  std::array<unsigned, 2> nonce; // tells a card from that of an earlier exchange
  Address address;
};
constexpr size_t kHandleWord = sizeof(moekern_exchange_card) / sizeof(size_t) - 1;
static_assert(sizeof(Card) <= kHandleWord * sizeof(size_t));

Card read_card(const moekern_exchange_card *cards, int index) {
  Card card{};
  std::memcpy(&card, &cards[index], sizeof card);
  if (card.mark != kMark) {
    refuse({"cards[", index, "] is no card, but must be one that moekern_exchange_create wrote"});
  }
  return card;
}

} // namespace

moekern_exchange_card make_card(const ExchangeOptions &options, const Address &address) {
  const ExchangeShape &shape = options.shape;
  std::random_device random;
  const Card card{kMark,
                  options.rank,
                  {MOEKERN_VERSION, shape.ranks, shape.experts, shape.top_k, shape.hidden,
                   shape.capacity, shape.route_capacity, shape.payload_scales,
                   static_cast<int>(shape.dtype), static_cast<int>(shape.payload), shape.lean,
                   shape.exact_counts, static_cast<int>(options.transport),
                   options.nccl_comm != nullptr},
                  {random(), random()},
                  address};
  moekern_exchange_card written{};
  std::memcpy(&written, &card, sizeof card);
  return written;
}

void sign_card(moekern_exchange_card &card, moekern_exchange handle) {
  card.opaque[kHandleWord] = handle.opaque;
}

moekern_exchange handle_in(const moekern_exchange_card &card) { return {card.opaque[kHandleWord]}; }

std::vector<Address> read_cards(const moekern_exchange_card *cards, size_t count) {
  const int ranks = check_count(count, "card_count", {1, MOEKERN_MAX_EXCHANGE_RANKS, "ranks"});
  check_not_null(cards, "cards");
  const Card first = read_card(cards, 0);
  std::vector<Address> addresses;
  for (int rank = 0; rank < ranks; ++rank) {
    const Card card = read_card(cards, rank);
    for (size_t term = 0; term < kTerms.size(); ++term) {
      if (card.terms[term] != first.terms[term]) {
        refuse({"cards[", rank, "] has ", kTerms[term], " ", card.terms[term], " and cards[0] has ",
                first.terms[term], ", but all ranks must agree on it"});
      }
    }
    if (card.rank != rank) {
      refuse({"cards[", rank, "] is of rank ", card.rank, ", but must be that of rank ", rank});
    }
    addresses.push_back(card.address);
  }
  check_count(count, "card_count", exactly(first.terms[kRanksTerm], "the number of ranks"));
  return addresses;
}

} // namespace moekern
