#include "kernels/cuda/exchange/carrier.h"

#include <atomic>

namespace moekern::cuda {

Carrier::Carrier(const Device &device, const ExchangeOptions &options)
    : device_(device), link_{.shape = options.shape,
                             .rank = options.rank,
                             .direct = options.transport == TransportKind::peer_memory,
                             .timeout_ns = int64_t{options.timeout_ms} * 1'000'000},
      reported_(allocate_mapped(device, sizeof(Fault))) {
  const ExchangeShape &shape = options.shape;
  const size_t routes = static_cast<size_t>(shape.capacity) * shape.top_k;
  const auto carve = [&](ScratchCarver carver) {
    link_.state = carver.take<LinkState>(1);
    link_.reply_of_route = carver.take<int>(routes);
    link_.record_of_route = carver.take<int>(link_.direct ? 0 : routes);
    row_of_record_ = carver.take<int>(static_cast<size_t>(shape.ranks) * shape.pair_records());
    return carver.bytes_needed();
  };
  state_ = allocate_on_device(device, carve({}));
  carve(ScratchCarver(state_.get()));
  link_.reported = reinterpret_cast<Fault *>(reported_.get());
}

Fault Carrier::fault() const {
  Fault &reported = *link_.reported;
  const FaultKind kind = std::atomic_ref(reported.kind).load(std::memory_order_acquire);
  return kind == FaultKind::none ? Fault{} : reported;
}

} // namespace moekern::cuda
