// One rank's part of a layer.
#pragma once

#include "../support/model.h"
#include "team.h"

namespace test {

inline void keep(Experts &bank, const Indices &chosen) {
  for (Weights *matrix : {&bank.gate, &bank.up, &bank.down}) {
    *matrix = matrix->select(chosen);
  }
}

inline Indices share_of(const Indices &all, const Rank &rank) {
  const auto each = static_cast<ptrdiff_t>(all.size() / rank.team.ranks);
  const auto first = all.begin() + each * static_cast<ptrdiff_t>(rank.index);
  return {first, first + each};
}

inline moekern_layer_options over_ranks(moekern_layer_options options, const Rank &rank) {
  options.ranks = rank.team.ranks;
  return options;
}

} // namespace test
