// A GPU and the CUDA context that the library is bound to.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/runtime/driver.h"

namespace moekern::cuda {

// One side of a tensor of bytes, and of the box that TMA moves at once.
struct Axis {
  int64_t size;
  int64_t stride; // ignored for the first
  int box;
};

// That of the calling thread, or null. Throws UNAVAILABLE if there is no driver.
CUcontext current_context();

class Device {
public:
  // Throws UNAVAILABLE if there is no driver, or `options.device` is no GPU that we have code for.
  // It binds `current` if that is a context of the GPU.
  Device(const BackendOptions &options, CUcontext current);
  ~Device();
  Device(const Device &) = delete;
  Device &operator=(const Device &) = delete;

  // Makes the bound context current for as long as it lives. The thread's capture mode is relaxed
  // meanwhile: else allocating or waiting would fail, and ruin a capture on any other thread.
  class Scope {
  public:
    explicit Scope(const Device &device);
    ~Scope();
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;

  private:
    const Driver &driver_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED; // and then the one that was found
  };

  const BackendInfo &info() const { return info_; }
  const Driver &driver() const { return driver_; }
  int architecture() const { return architecture_; } // of the code that runs on it
  bool spares_sms() const { return spares_sms_; }    // info().workers are not all that it has
  bool can_address(const void *data) const;
  // For memory that must outlive this object.
  void keep_context() { holds_primary_ = false; }

  // A TMA descriptor. A box of 64 or 128 bytes across is swizzled. A wider one is not, and its
  // first coordinate counts elements of box_element_bytes.
  CUtensorMap map(const void *data, std::initializer_list<Axis> axes) const;

private:
  Device(const BackendOptions &options, CUcontext current, const cudaDeviceProp &properties);

  Driver driver_;
  BackendInfo info_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  bool holds_primary_ = false;
  bool reads_pageable_memory_;
  bool spares_sms_ = false;
  int architecture_ = 0;
};

} // namespace moekern::cuda
