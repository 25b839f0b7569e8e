// The interface between src/ and one rank of a back end's exchange.
#pragma once

#include "kernels/backend.h"
#include "kernels/exchange/layout.h"
#include "moekern.h"

#include <span>

namespace moekern {

// The values are those of MOEKERN_TRANSPORT_*.
enum class TransportKind : int { peer_memory = 0, nccl = 1, callback = 2 };

struct ExchangeOptions {
  ExchangeShape shape;
  int rank = 0;
  TransportKind transport = TransportKind::peer_memory;
  int timeout_ms = 0;
  void *nccl_comm = nullptr;
  moekern_all_to_all all_to_all = nullptr;
  void *user = nullptr;
};

// How peers reach a rank: the part of its card that is the transport's to fill.
using Address = std::array<std::byte, 256>;

// A rank's tokens, as they set out.
struct Outgoing {
  Rows payload, scales, ids, weights;
  ExpertIds meaning;
  const float *static_scale = nullptr; // of a layer's e4m3 payload, which all ranks must share
};

constexpr const float *static_scale_of(const ExchangeShape &shape, const LayerSpec &spec) {
  return shape.payload == DType::e4m3 ? spec.banks[0].input.static_scale : nullptr;
}

struct DispatchCall {
  Outgoing tokens;
  Rows payload, scales, ids, weights, counts; // written
};

// `output` may be `input`.
struct SumCall {
  Rows input, output;
};

// One thread at a time calls it, but any may call fault(). Steps come only once it is connected,
// in a valid order, and with no fault yet seen. They come with zero tokens too. A step that meets a
// fault does not throw: it records the fault and writes zeros.
class Exchanger {
public:
  virtual ~Exchanger() = default;

  virtual Address address() const = 0;
  // Comes before try_to_connect, for each other rank of peer memory that lives in this process.
  // This may keep memory of the neighbour's back end, which then outlives it too.
  virtual void meet(const Exchanger & /*neighbour*/) {}
  // Never waits, so that one thread can connect many: it is called until it gives true.
  virtual bool try_to_connect(std::span<const Address> addresses) = 0;
  virtual Fault fault() const = 0;
  // Throws if a step cannot use the stream. It comes before anything of the step is enqueued.
  virtual void check_stream(void * /*stream*/) const {}

  virtual void dispatch(const DispatchCall &call, void *stream) = 0;
  // `call.input` has replies_per_record() rows for each row of the dispatch's output.
  virtual void combine(const CombineCall &call, void *stream) = 0;
  virtual void sum(const SumCall &call, void *stream) = 0;

  // `layer` is of the same back end, and fits the shape. This never decreases as `tokens` grows.
  virtual size_t scratch_bytes(const LayerRunner &layer, int tokens) const = 0;
  virtual void run(const LayerRunner &layer, const LayerCall &call, const Resources &resources) = 0;
};

} // namespace moekern
