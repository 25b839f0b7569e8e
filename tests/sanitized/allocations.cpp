// Seeded runs in which each allocation of each call fails in turn. The leak checker follows.
#include "scenarios.h"

#include <array>
#include <cstdio>
#include <random>

int main() {
  constexpr int kRuns = 3000;
  std::minstd_rand random;
  std::array<uint8_t, 2048> bytes{};
  for (int run = 0; run < kRuns; ++run) {
    std::generate(bytes.begin(), bytes.end(), [&] { return random() >> 8U; });
    sanitized::perform(bytes, sanitized::Starving::each_in_turn);
  }
  const int untried = sanitized::report_calls();
  std::printf("%d calls were never accepted, never refused or never starved\n", untried);
  std::printf("%ld threads could not start\n", sanitized::denied_threads());
  return untried == 0 && sanitized::denied_threads() != 0 ? 0 : 1;
}
