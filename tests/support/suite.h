// What the test files share. Only they include Catch2; support/ stays free of it.
#pragma once

#include "support/stages.h"

#include <catch2/catch_message.hpp>
#include <catch2/catch_test_macros.hpp>

namespace test {

// Whether it asked for lesser kernels than the best, and got the best.
inline bool repeats_the_best(const Device &device) {
  moekern_context_options best = device.options;
  best.kernels = MOEKERN_KERNELS_BEST;
  best.threads = 1;
  return device.options.kernels > MOEKERN_KERNELS_PORTABLE &&
         device.kernels() == Device(best).kernels();
}

// Skips the test if there is no GPU; any other refusal fails it.
inline const Device &device_or_skip(Backend backend) {
  try {
    const Device &device = shared_device(backend);
    device.synchronize(); // after a fault on the GPU, fails once and not in every section
    if (repeats_the_best(device)) {
      SKIP("this processor has no better kernels than " << device.kernels());
    }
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

// These define one test case for each back end, with a body that sees `device`.
#define TEST_ON_THE_CPU(function, name, tags)                                                      \
  void function(const Device &device);                                                             \
  TEST_CASE("cpu: " name, "[cpu]" tags) { function(device_or_skip(Backend::cpu)); }                \
  TEST_CASE("portable: " name, "[portable]" tags) { function(device_or_skip(Backend::portable)); } \
  void function(const Device &device)

#define TEST_ON_EVERY_BACKEND(function, name, tags)                                                \
  TEST_ON_THE_CPU(function, name, tags);                                                           \
  TEST_CASE("cuda: " name, "[cuda]" tags) { function(device_or_skip(Backend::cuda)); }             \
  TEST_CASE("cuda-portable: " name, "[cuda-portable]" tags) {                                      \
    function(device_or_skip(Backend::cuda_portable));                                              \
  }                                                                                                \
  void function(const Device &device)
