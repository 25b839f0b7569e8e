// Asks the driver which kernels this thread's calls launch, by capturing each call in a graph.
#pragma once

#include "device.h"
#include "driver.h"

#include <set>

namespace test {

// On the CPU it sees nothing.
class Launches {
public:
  explicit Launches(const Device &device);
  ~Launches() { observer = nullptr; }
  Launches(const Launches &) = delete;
  Launches &operator=(const Launches &) = delete;

  // The kernels of the latest call, with no namespace and no template arguments.
  std::multiset<std::string> latest;
  // Those of all calls.
  std::set<std::string> all;
  // The builds that were compiled beside one that was launched, but were not launched themselves.
  std::set<std::string> missed() const;

private:
  void note(void *node);

  driver::Handle context_, stream_;
  std::set<std::string> launched_;
  std::set<void *> modules_;
};

} // namespace test
