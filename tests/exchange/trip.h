// A dispatch and its combine, with no layer. Every rank can draw any other's data, so each knows
// what it must receive.
#pragma once

#include "../support/stages.h"
#include "team.h"

namespace test {

class Trip {
public:
  // `counts` has each rank's tokens. `room` is N. Ids from E on are identity experts, if any.
  Trip(const Rank &rank, const moekern_exchange_options &options, Indices counts, Load load,
       size_t room, size_t identity_experts = 0);

  Ending dispatch(const Exchange &exchange);
  Ending combine(const Exchange &exchange);
  // Both must succeed, and give the right bits.
  void run(const Exchange &exchange);

  Batch received;
  Table received_counts, output;

private:
  struct Arrival {
    size_t sender, token;
  };

  std::vector<Arrival> arrivals() const;
  // The rank of the route's expert, or the number of ranks.
  size_t owner(size_t sender, size_t token, size_t slot) const;
  void check_received() const;
  Table results() const;
  Table expected_output() const;

  const Rank &rank_;
  moekern_exchange_options options_;
  std::vector<Batch> batches_;
  std::vector<Table> route_rows_; // what the experts make of each rank's routes
  Terms own_terms_;
};

constexpr size_t kExperts = 16, kTopK = 4, kHidden = 272, kCapacity = 9;

inline moekern_exchange_options usual_options(Rank &rank) {
  return rank.options(kExperts, kTopK, kHidden, kCapacity);
}

inline Trip full_trip(const Rank &rank, const moekern_exchange_options &options,
                      Load load = Load::uniform) {
  return {rank, options, Indices(options.ranks, kCapacity), load, options.ranks * kCapacity};
}

inline bool all_are(const Table &table, double value) {
  return table.values() == Values(table.rows * table.cols, value);
}

} // namespace test
