// Test cases that run a scenario on every rank of a team.
#pragma once

#include "support/suite.h"
#include "team.h"

namespace test {

// Each is a static object, so that the process of a rank finds it by its name.
struct Scenario {
  Scenario(const char *own_name, void (*body)(Rank &));

  const char *name;
};

// Skips a team whose back end or transport this machine lacks.
void check_on(const Scenario &scenario, const std::vector<Team> &teams);
// The same for a team of one rank in this process. A sanitizer runs one kernel at a time, so under
// one no kernel may wait for a peer's.
void check_alone(const Scenario &scenario, Backend backend, int transport);

constexpr int kPeerMemory = MOEKERN_TRANSPORT_PEER_MEMORY;
constexpr int kCallback = MOEKERN_TRANSPORT_CALLBACK;

constexpr Team cpu_team(size_t ranks, bool threads = false) {
  return {Backend::cpu, kCallback, ranks, threads};
}

constexpr Team kPeerProcesses{Backend::cuda, kPeerMemory, 2};
constexpr Team kPeerThreads{Backend::cuda, kPeerMemory, 4, true};
constexpr Team kNcclProcesses{Backend::cuda, MOEKERN_TRANSPORT_NCCL, 2};
constexpr Team kCallbackProcesses{Backend::cuda, kCallback, 2};

} // namespace test

#define DEFINE_SCENARIO(function)                                                                  \
  void function(Rank &rank);                                                                       \
  const Scenario function##_scenario(#function, function)

#define TEST_ON_CALLBACK(function, name, tags)                                                     \
  TEST_CASE("cpu ranks: " name, "[exchange]" tags) {                                               \
    check_on(function##_scenario, {cpu_team(2), cpu_team(4), cpu_team(8), cpu_team(2, true)});     \
  }                                                                                                \
  TEST_CASE("cuda ranks by callback: " name, "[cuda][callback]" tags) {                            \
    check_on(function##_scenario, {kCallbackProcesses});                                           \
  }

#define TEST_ON_PEER_MEMORY(function, name, tags, ...)                                             \
  TEST_CASE("cuda ranks by peer memory: " name, "[cuda][peer]" tags) {                             \
    check_on(function##_scenario, {__VA_ARGS__});                                                  \
  }

#define TEST_ON_NCCL(function, name, tags)                                                         \
  TEST_CASE("cuda ranks by NCCL: " name, "[cuda][nccl]" tags) {                                    \
    check_on(function##_scenario, {kNcclProcesses});                                               \
  }

#define TEST_WITH_TAGS_ON_EVERY_TEAM(function, name, tags)                                         \
  DEFINE_SCENARIO(function);                                                                       \
  TEST_ON_CALLBACK(function, name, tags)                                                           \
  TEST_ON_PEER_MEMORY(function, name, tags, kPeerProcesses, kPeerThreads)                          \
  TEST_ON_NCCL(function, name, tags)                                                               \
  void function(Rank &rank)

#define TEST_ALONE(function, name)                                                                 \
  DEFINE_SCENARIO(function);                                                                       \
  TEST_CASE("one cpu rank: " name, "[exchange][memcheck][tiny]") {                                 \
    check_alone(function##_scenario, Backend::cpu, kCallback);                                     \
  }                                                                                                \
  TEST_CASE("one cuda rank by callback: " name, "[cuda][callback][memcheck][tiny]") {              \
    check_alone(function##_scenario, Backend::cuda, kCallback);                                    \
  }                                                                                                \
  TEST_CASE("one cuda rank by peer memory: " name, "[cuda][peer][memcheck][tiny]") {               \
    check_alone(function##_scenario, Backend::cuda, kPeerMemory);                                  \
  }                                                                                                \
  void function(Rank &rank)

// These define the test cases of a scenario, with a body that sees `rank`. [deadline] marks those
// with a short timeout, which a GPU that is busy with other work may miss.
#define TEST_ON_EVERY_TEAM(function, name) TEST_WITH_TAGS_ON_EVERY_TEAM(function, name, "")
#define TEST_DEADLINE_ON_EVERY_TEAM(function, name)                                                \
  TEST_WITH_TAGS_ON_EVERY_TEAM(function, name, "[deadline]")
