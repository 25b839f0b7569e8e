// The few calls of the CUDA driver that tests need, found at run time so that no CUDA is needed to
// build them.
#pragma once

#include "table.h"

#include <dlfcn.h>
#include <functional>
#include <memory>
#include <stdexcept>

namespace test::driver {

// Calls a driver function, whose parameters must have exactly these types.
template <class... Args> int try_call(const char *name, Args... args) {
  static void *const library = dlopen("libcuda.so.1", RTLD_NOW);
  void *function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Args...)>(function)(args...) : -1;
}

template <class... Args> void call(const char *name, Args... args) {
  if (const int result = try_call(name, args...); result != 0) {
    throw std::runtime_error(text(name, " gave ", result));
  }
}

using Handle = std::unique_ptr<void, std::function<void(void *)>>;

inline Handle own(void *handle, const char *destroy) {
  return {handle, [destroy](void *owned) { try_call(destroy, owned); }};
}

inline int first_device() {
  int device = 0;
  call("cuDeviceGet", &device, 0);
  return device;
}

inline void *current_context() {
  void *context = nullptr;
  call("cuCtxGetCurrent", &context);
  return context;
}

// A new context, current until it is destroyed.
inline Handle fresh_context() {
  void *context = nullptr;
  call("cuCtxCreate_v2", &context, 0U, first_device());
  return own(context, "cuCtxDestroy_v2");
}

// The primary context, current until the handle goes.
inline Handle primary_context() {
  const int device = first_device();
  void *context = nullptr;
  call("cuDevicePrimaryCtxRetain", &context, device);
  call("cuCtxPushCurrent_v2", context);
  return {context, [device](void *popped) {
            try_call("cuCtxPopCurrent_v2", &popped);
            try_call("cuDevicePrimaryCtxRelease_v2", device);
          }};
}

// A stream of the current context that does not wait for the NULL stream.
inline Handle new_stream() {
  constexpr unsigned kNonBlocking = 1;
  void *stream = nullptr;
  call("cuStreamCreate", &stream, kNonBlocking);
  return own(stream, "cuStreamDestroy_v2");
}

// Captures `enqueue` in the strictest mode.
inline Handle capture_graph(void *stream, const std::function<void()> &enqueue) {
  constexpr int kGlobalMode = 0;
  void *graph = nullptr;
  call("cuStreamBeginCapture_v2", stream, kGlobalMode);
  try {
    enqueue();
  } catch (...) {
    try_call("cuStreamEndCapture", stream, &graph); // or later tests would fail too
    throw;
  }
  call("cuStreamEndCapture", stream, &graph);
  return own(graph, "cuGraphDestroy");
}

// The same, ready for cuGraphLaunch.
inline Handle capture(void *stream, const std::function<void()> &enqueue) {
  void *executable = nullptr;
  call("cuGraphInstantiateWithFlags", &executable, capture_graph(stream, enqueue).get(), 0ULL);
  return own(executable, "cuGraphExecDestroy");
}

// True on systems where kernels can address what malloc gives.
inline bool addresses_pageable_memory() {
  constexpr int kPageableMemoryAccess = 88;
  int answer = 0;
  call("cuDeviceGetAttribute", &answer, kPageableMemoryAccess, first_device());
  return answer != 0;
}

} // namespace test::driver
