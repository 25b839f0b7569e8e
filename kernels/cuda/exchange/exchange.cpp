#include "kernels/cuda/exchange/exchange.h"

#include "kernels/cuda/exchange/layer_step.h"
#include "kernels/cuda/exchange/nccl.h"
#include "kernels/failure.h"

namespace moekern::cuda {
namespace {

class CudaExchanger final : public Exchanger {
public:
  CudaExchanger(const Device &device, const Kernels &kernels, Exports &exports,
                const ExchangeOptions &options)
      : device_(device), kernels_(kernels),
        carrier_(options.transport == TransportKind::peer_memory
                     ? make_peer_carrier(device, exports, options)
                     : make_message_carrier(device, kernels, options)) {}

  Address address() const override {
    const Device::Scope scope(device_);
    return carrier_->address();
  }

  void meet(const Exchanger &neighbour) override {
    const Device::Scope scope(device_);
    carrier_->meet(*static_cast<const CudaExchanger &>(neighbour).carrier_);
  }

  bool try_to_connect(std::span<const Address> addresses) override {
    const Device::Scope scope(device_);
    return carrier_->try_to_connect(addresses);
  }

  Fault fault() const override { return carrier_->fault(); }

  void check_stream(void *handle) const override {
    carrier_->check_stream(static_cast<CUstream>(handle));
  }

  void dispatch(const DispatchCall &call, void *handle) override {
    const Device::Scope scope(device_);
    const Stream stream = step_on(handle);
    const int few = carrier_->early_blocks();
    const int blocks = unpack_blocks(link().shape, call.tokens.ids.rows, few, carrier_->sms());
    const Inbox inbox = carrier_->deliver({.tokens = call.tokens, .lets_next_start = blocks <= few},
                                          call.ids.rows, stream);
    launch_unpack(link(), {inbox, call, carrier_->row_of_record()}, blocks, stream);
    unanswered_ = inbox.records;
  }

  void combine(const CombineCall &given, void *handle) override {
    const Device::Scope scope(device_);
    const Stream stream = step_on(handle);
    CombineCall call = given;
    call.input = swap_replies(*carrier_,
                              {.records = unanswered_,
                               .results = given.input,
                               .row_of_record = carrier_->row_of_record()},
                              call.output.rows, stream);
    launch_add_replies(link(), call, 0, stream);
  }

  void sum(const SumCall &call, void *handle) override {
    const Device::Scope scope(device_);
    carrier_->sum(call, step_on(handle));
  }

  size_t scratch_bytes(const LayerRunner &layer, int tokens) const override {
    return layer_step_bytes(static_cast<const CudaLayer &>(layer), link().shape, tokens);
  }

  void run(const LayerRunner &layer, const LayerCall &call, const Resources &resources) override {
    const Device::Scope scope(device_);
    run_layer_step(static_cast<const CudaLayer &>(layer), *carrier_,
                   {.call = call,
                    .carver = ScratchCarver(resources.scratch),
                    .counters = static_cast<Counters *>(resources.counters),
                    .stream = step_on(resources.stream)});
  }

private:
  const Link &link() const { return carrier_->link(); }

  Stream step_on(void *handle) const {
    const Stream stream{kernels_, static_cast<CUstream>(handle)};
    carrier_->begin_step(stream);
    return stream;
  }

  const Device &device_;
  const Kernels &kernels_;
  std::unique_ptr<Carrier> carrier_;
  Records unanswered_; // of the last dispatch
};

} // namespace

void load_exchange_kernels(Kernels &kernels) {
  load_send_kernels(kernels);
  load_unpack_kernel(kernels);
  load_reply_kernels(kernels);
  load_counter_kernels(kernels);
  load_message_kernels(kernels);
  load_nccl_kernels(kernels);
}

std::unique_ptr<Exchanger> make_exchanger(const Device &device, const Kernels &kernels,
                                          Exports &exports, const ExchangeOptions &options) {
  const Device::Scope scope(device);
  try {
    return std::make_unique<CudaExchanger>(device, kernels, exports, options);
  } catch (const Failure &failure) {
    if (failure.status() != MOEKERN_STATUS_OUT_OF_MEMORY) {
      throw;
    }
    throw Failure(failure.status(),
                  std::string(failure.what()) + "; lower options.capacity or route_capacity");
  }
}

} // namespace moekern::cuda
