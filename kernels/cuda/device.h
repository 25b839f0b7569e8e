// A GPU and the CUDA context that the library is bound to.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/launch.h"

#include <cuda.h>

namespace moekern::cuda {

struct Driver;

// Rows of bytes, for each of several experts.
struct ByteTensor {
  const void *data;
  int row_bytes;
  int rows;
  int experts;
  int64_t row_stride;
  int64_t expert_stride;
};

class Device {
public:
  // Throws UNAVAILABLE if there is no driver, or `options.device` is no GPU that we have code for.
  explicit Device(const BackendOptions &options);
  ~Device();
  Device(const Device &) = delete;
  Device &operator=(const Device &) = delete;

  // Makes the bound context current for as long as it lives.
  class Scope {
  public:
    explicit Scope(const Device &device);
    ~Scope();
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;

  private:
    const Driver &driver_;
  };

  const BackendInfo &info() const { return info_; }
  Stream stream(void *handle) const { return {static_cast<cudaStream_t>(handle), pdl_}; }
  bool can_address(const void *data) const;

  // A TMA descriptor for boxes of `box_rows` rows by 128 bytes, swizzled.
  CUtensorMap map(const ByteTensor &tensor, int box_rows) const;

private:
  std::unique_ptr<const Driver> driver_;
  BackendInfo info_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  bool holds_primary_ = false;
  bool reads_pageable_memory_ = false;
  bool pdl_;
};

} // namespace moekern::cuda
