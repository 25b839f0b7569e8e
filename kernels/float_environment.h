#pragma once

#include <cfenv>

namespace moekern {

// Rounding to nearest, subnormals kept and no traps, whatever the thread had chosen.
class DefaultFloatEnvironment {
public:
  DefaultFloatEnvironment() {
    std::fegetenv(&found_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&found_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment &) = delete;
  DefaultFloatEnvironment &operator=(const DefaultFloatEnvironment &) = delete;
  DefaultFloatEnvironment(DefaultFloatEnvironment &&) = delete;
  DefaultFloatEnvironment &operator=(DefaultFloatEnvironment &&) = delete;

private:
  std::fenv_t found_{};
};

} // namespace moekern
