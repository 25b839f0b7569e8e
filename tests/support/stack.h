// Every call that a test makes runs on a stack of its own, which shows how much of it was used.
#pragma once

#include "moekern.h"

#include <functional>

namespace test {

// Aborts if `call` of `function` takes more than MOEKERN_STACK_BYTES. If MOEKERN_TEST_STACK is 0
// it prints each new record of a function instead, as under a checker, whose hooks take stack too.
moekern_status on_measured_stack(const void *function, const std::function<moekern_status()> &call);

template <class Function, class... Args> moekern_status measured(Function function, Args... args) {
  return on_measured_stack(reinterpret_cast<const void *>(function),
                           [&] { return function(args...); });
}

} // namespace test
