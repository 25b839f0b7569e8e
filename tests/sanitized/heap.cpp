#include "heap.h"

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <pthread.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

// ASan's definitions of the plain names are weak aliases of these.
extern "C" {
decltype(malloc) __interceptor_malloc;
decltype(calloc) __interceptor_calloc;
decltype(posix_memalign) __interceptor_posix_memalign;
decltype(pthread_create) __interceptor_pthread_create;
}

namespace sanitized {
namespace {

constexpr size_t kLargestBlock = size_t{4} << 20U;
constexpr int kMostThreads = 3;

struct Rations {
  bool apply = false;
  Shortage shortage;
  size_t allocations = 0;
  int threads = 0;
  Denials denials;
};

thread_local Rations rations;
std::atomic<long> blocks = 0, threads_denied = 0;

bool denies(bool too_much) {
  if (!rations.apply) {
    return false;
  }
  const size_t number = rations.allocations++;
  const bool planned = number >= rations.shortage.first && number <= rations.shortage.last;
  rations.denials.planned |= planned;
  rations.denials.excessive |= too_much;
  if (planned || too_much) {
    errno = ENOMEM;
  }
  return planned || too_much;
}

} // namespace

void begin_shortage(Shortage shortage) {
  rations = {.apply = true, .shortage = shortage, .denials = {}};
}

Denials end_shortage() {
  rations.apply = false;
  return rations.denials;
}

long denied_threads() { return threads_denied; }

long live_blocks() { return blocks; }

} // namespace sanitized

using namespace sanitized;

void *malloc(size_t bytes) noexcept {
  return denies(bytes > kLargestBlock) ? nullptr : __interceptor_malloc(bytes);
}

void *calloc(size_t count, size_t each) noexcept {
  return denies(each != 0 && count > kLargestBlock / each) ? nullptr
                                                           : __interceptor_calloc(count, each);
}

int posix_memalign(void **block, size_t alignment, size_t bytes) noexcept {
  return denies(bytes > kLargestBlock) ? ENOMEM
                                       : __interceptor_posix_memalign(block, alignment, bytes);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                   void *argument) noexcept {
  if (denies(++rations.threads > kMostThreads)) {
    ++threads_denied;
    return EAGAIN;
  }
  // What libc allocates for a thread is part of that one allocation.
  const bool applied = rations.apply;
  rations.apply = false;
  const int result = __interceptor_pthread_create(thread, attributes, body, argument);
  rations.apply = applied;
  return result;
}

// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

void *operator new(size_t bytes, const std::nothrow_t & /*tag*/) noexcept {
  void *block = malloc(bytes);
  blocks += block != nullptr ? 1 : 0;
  return block;
}

void *operator new(size_t bytes) {
  void *block = operator new(bytes, std::nothrow);
  if (block == nullptr) {
    throw std::bad_alloc();
  }
  return block;
}

void operator delete(void *block) noexcept {
  blocks -= block != nullptr ? 1 : 0;
  free(block);
}

void operator delete(void *block, size_t /*bytes*/) noexcept { operator delete(block); }
