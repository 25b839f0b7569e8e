// The libFuzzer target.
#include "scenarios.h"

#include <cstdlib>

extern "C" int LLVMFuzzerInitialize(int * /*argc*/, char *** /*argv*/) {
  return std::atexit([] { sanitized::report_calls(); });
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
  sanitized::perform({bytes, count}, sanitized::Starving::now_and_then);
  return 0;
}
