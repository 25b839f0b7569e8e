// What the transports do differently: how records, replies and counters get to the other ranks.
#pragma once

#include "kernels/cuda/exchange/exports.h"
#include "kernels/cuda/exchange/launches.h"

#include <algorithm>
#include <optional>

namespace moekern::cuda {

// The device's context must be current in every call but fault() and check_stream().
class Carrier {
public:
  Carrier(const Device &device, const ExchangeOptions &options);
  virtual ~Carrier() = default;
  Carrier(const Carrier &) = delete;
  Carrier &operator=(const Carrier &) = delete;

  // As those of Exchanger.
  virtual Address address() const = 0;
  virtual void meet(const Carrier & /*neighbour*/) {}
  virtual bool try_to_connect(std::span<const Address> addresses) = 0;
  virtual Fault fault() const;
  virtual void check_stream(CUstream /*stream*/) const {}

  virtual void begin_step(const Stream & /*stream*/) {}
  // Kernels that follow find every rank's records there, or the exchange failed. `room` is given
  // for a dispatch alone, whose inbox needs its marks.
  virtual Inbox deliver(const SendJob &job, std::optional<int> room, const Stream &stream) = 0;
  // After the step's last launch_reply. Kernels that follow find this rank's replies there.
  virtual Rows collect_replies(const Stream &stream) = 0;
  virtual void sum(const SumCall &call, const Stream &stream) = 0;
  // The most blocks of a kernel that may be resident while the one before it waits for peers.
  virtual int early_blocks() const { return 0; }

  const Link &link() const { return link_; }
  int *row_of_record() const { return row_of_record_; }
  int sms() const { return device_.info().workers; }

protected:
  // A rank receives about as many as it sends.
  int likely_routes(const SendJob &job) const {
    return std::max(job.tokens.ids.rows, 1) * link_.shape.top_k;
  }

  const Device &device_;
  Link link_;

private:
  Memory state_, reported_;
  int *row_of_record_ = nullptr;
};

std::unique_ptr<Carrier> make_peer_carrier(const Device &device, Exports &exports,
                                           const ExchangeOptions &options);
std::unique_ptr<Carrier> make_message_carrier(const Device &device, const Kernels &kernels,
                                              const ExchangeOptions &options);

} // namespace moekern::cuda
