#include "stack.h"

#include "device.h"

#include <algorithm>
#include <cstring>
#include <dlfcn.h>
#include <iostream>
#include <ucontext.h>

namespace test {
namespace {

constexpr size_t kSize = size_t{1} << 20;
constexpr size_t kWatched = 4 * size_t{MOEKERN_STACK_BYTES}; // a larger frame probes its pages

// Zeros, as far as no call has reached.
struct Stack {
  std::unique_ptr<char, decltype(&std::free)> memory{static_cast<char *>(std::calloc(kSize, 1)),
                                                     std::free};

  // The depth, if that is more than `allowed`.
  size_t excess(size_t allowed, size_t watched) const {
    char *first = memory.get() + kSize - watched;
    char *end = memory.get() + kSize - allowed;
    constexpr size_t kPage = 4096;
    while (first < end && *first == 0 && std::memcmp(first, first + 1, kPage - 1) == 0) {
      first += kPage;
    }
    if (first == end) {
      return 0;
    }
    char *deepest = std::find_if(first, end, [](char byte) { return byte != 0; });
    std::fill(deepest, end, 0);
    return memory.get() + kSize - deepest;
  }
};

struct Run {
  const std::function<moekern_status()> &call;
  moekern_status status = MOEKERN_STATUS_OK;
};

thread_local Run *starting = nullptr;

void start() {
  Run &run = *starting;
  run.status = run.call();
}

void judge(const void *function, const Stack &stack) {
  static const bool strict = setting("MOEKERN_TEST_STACK", 1) != 0;
  static auto *const records = new std::pair<std::mutex, std::map<const void *, size_t>>;
  const size_t depth =
      strict ? stack.excess(MOEKERN_STACK_BYTES, kWatched) : stack.excess(0, kSize);
  if (depth == 0) {
    return;
  }
  const std::scoped_lock lock(records->first);
  if (size_t &record = records->second[function]; depth > record) {
    record = depth;
    Dl_info symbol{};
    dladdr(function, &symbol);
    std::cerr << text(symbol.dli_sname != nullptr ? symbol.dli_sname : "a call", " took ", depth,
                      " bytes of stack\n");
  }
  if (strict) {
    std::abort();
  }
}

} // namespace

// The spare stacks are never destroyed, since static destructors make calls too.
moekern_status on_measured_stack(const void *function,
                                 const std::function<moekern_status()> &call) {
  static auto *const spare = new std::pair<std::mutex, std::vector<Stack>>;
  std::unique_lock lock(spare->first);
  if (spare->second.empty()) {
    spare->second.emplace_back();
  }
  Stack stack = std::move(spare->second.back());
  spare->second.pop_back();
  lock.unlock();

  Run run{call};
  starting = &run;
  ucontext_t caller{};
  ucontext_t callee{};
  getcontext(&callee);
  callee.uc_stack = {stack.memory.get(), 0, kSize};
  callee.uc_link = &caller;
  makecontext(&callee, start, 0);
  swapcontext(&caller, &callee);
  starting = nullptr;
  judge(function, stack);

  lock.lock();
  spare->second.push_back(std::move(stack));
  return run.status;
}

} // namespace test
