// What the test files share. Only they include Catch2; support/ stays free of it.
#pragma once

#include "support/stages.h"

#include <catch2/catch_message.hpp>
#include <catch2/catch_test_macros.hpp>

namespace test {

// Skips the test if there is no GPU; any other refusal fails it.
inline const Device &device_or_skip(Backend backend) {
  try {
    const Device &device = shared_device(backend);
    device.synchronize(); // after a fault on the GPU, fails once and not in every section
    return device;
  } catch (const Refusal &refusal) {
    if (is_cuda(backend) && skips_gpu(refusal.status)) {
      SKIP(refusal.what());
    }
    throw;
  }
}

struct Outcome {
  moekern_status status;
  std::string message;
};

// Calls a function of the ABI, which may fail.
template <class Function, class... Args> Outcome attempt(Function function, Args... args) {
  moekern_error error{-1, "not written"};
  const moekern_status status = measured(function, args..., &error);
  CHECK(error.status == status);
  return {status, error.message};
}

// `words` are part of the message, which for a refusal must also state a rule.
inline Verdict refused(const Outcome &outcome, moekern_status status, const std::string &words) {
  if (outcome.status == status && outcome.message.find(words) != std::string::npos &&
      outcome.message.size() > words.size()) {
    return {};
  }
  return {text("got ", moekern_status_name(outcome.status), " \"", outcome.message, "\", want ",
               moekern_status_name(status), " with \"", words, "\"")};
}

} // namespace test

// Defines one test case for each back end, with a body that sees `device`.
#define TEST_ON_EVERY_BACKEND(function, name, tags)                                                \
  void function(const Device &device);                                                             \
  TEST_CASE("cpu: " name, "[cpu]" tags) { function(device_or_skip(Backend::cpu)); }                \
  TEST_CASE("portable: " name, "[portable]" tags) { function(device_or_skip(Backend::portable)); } \
  TEST_CASE("cuda: " name, "[cuda]" tags) { function(device_or_skip(Backend::cuda)); }             \
  TEST_CASE("cuda-portable: " name, "[cuda-portable]" tags) {                                      \
    function(device_or_skip(Backend::cuda_portable));                                              \
  }                                                                                                \
  void function(const Device &device)
