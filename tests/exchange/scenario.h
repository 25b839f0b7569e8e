// Test cases that run a scenario on each team.
#pragma once

#include "../suite.h"
#include "team.h"

namespace test {

inline void check_on(const Scenario &scenario, std::initializer_list<Team> teams) {
  for (const Team &team : teams) {
    DYNAMIC_SECTION(team.ranks << (team.threads ? " threads" : " processes") << ", transport "
                               << team.transport) {
      device_or_skip(team.backend);
      CHECK(scenario.run(team));
    }
  }
}

constexpr Team cpu_team(size_t ranks, bool threads = false) {
  return {Backend::cpu, MOEKERN_TRANSPORT_CALLBACK, ranks, threads};
}

} // namespace test

// Defines the test cases of a scenario, with a body that sees `rank`.
#define TEST_ON_EVERY_TEAM(function, name)                                                         \
  void function(Rank &rank);                                                                       \
  const Scenario function##_scenario(#function, function);                                         \
  TEST_CASE("cpu ranks: " name, "[exchange]") {                                                    \
    check_on(function##_scenario, {cpu_team(2), cpu_team(4), cpu_team(8), cpu_team(2, true)});     \
  }                                                                                                \
  void function(Rank &rank)
