#include "kernels/cuda/exchange/nccl_order.h"

#include <map>

namespace moekern::cuda::nccl {
namespace {

constexpr const char *kAction = "ordering NCCL's transfers";

struct Orders {
  std::mutex mutex;
  std::map<int, std::weak_ptr<TransferOrder>> by_device;
};

} // namespace

std::shared_ptr<TransferOrder> TransferOrder::of(int device) {
  static auto *const orders = new Orders; // calls may come while the process exits
  const std::scoped_lock lock(orders->mutex);
  auto order = orders->by_device[device].lock();
  if (!order) {
    orders->by_device[device] = order = std::make_shared<TransferOrder>();
  }
  return order;
}

void TransferOrder::append(cudaStream_t stream, const std::function<void()> &enqueue) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture), kAction);
  const std::scoped_lock lock(mutex_);
  if (status == cudaStreamCaptureStatusNone) {
    follow(stream);
    enqueue();
    check(cudaEventRecord(last_.get(), stream), kAction);
    return;
  }
  check(capture == capture_ ? cudaStreamWaitEvent(stream, last_captured_.get())
                            : cudaStreamWaitEvent(stream, last_.get(), cudaEventWaitExternal),
        kAction);
  enqueue();
  check(cudaEventRecordWithFlags(last_.get(), stream, cudaEventRecordExternal), kAction);
  check(cudaEventRecord(last_captured_.get(), stream), kAction);
  capture_ = capture;
}

void TransferOrder::follow(cudaStream_t stream) {
  check(cudaStreamWaitEvent(stream, last_.get()), kAction);
}

} // namespace moekern::cuda::nccl
