// Messages: kernels fill the mailboxes, and NCCL or the caller's all-to-all moves them.
#include "kernels/cuda/exchange/carrier.h"
#include "kernels/cuda/exchange/nccl.h"
#include "kernels/exchange/transport.h"
#include "kernels/failure.h"

#include <atomic>
#include <thread>

namespace moekern::cuda {
namespace {

bool is_captured(CUstream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "asking whether the stream is captured");
  return status != cudaStreamCaptureStatusNone;
}

ExchangeOptions through(NcclLink *nccl, ExchangeOptions options) {
  if (nccl != nullptr) {
    options.all_to_all = NcclLink::all_to_all;
    options.user = nccl;
  }
  return options;
}

class MessageCarrier final : public Carrier {
public:
  MessageCarrier(const Device &device, const Kernels &kernels, const ExchangeOptions &options)
      : Carrier(device, options), boxes_(options.shape),
        memory_(allocate_on_device(device, boxes_.bytes + round_up(padded_rows(), kExchangeLine))),
        notices_(allocate_mapped(device, 2 * sizeof(Notice) * options.shape.ranks)),
        nccl_(options.transport == TransportKind::nccl
                  ? make_nccl_link(device, kernels, options, &link_.state->failed)
                  : nullptr),
        transport_(through(nccl_.get(), options), memory_.get()) {
    const ExchangeShape &shape = link_.shape;
    const auto parts = [](size_t offset, int rows, size_t row_bytes) {
      return Parts{offset, rows * row_bytes, rows};
    };
    link_.memories[0] = memory_.get();
    link_.records = parts(boxes_.out.records, shape.pair_records(), RecordLayout(shape).bytes);
    link_.replies = parts(boxes_.out.replies, shape.pair_replies(), shape.reply_bytes());
  }

  ~MessageCarrier() override {
    release_on(device_, [this] { nccl_.reset(); });
  }

  Address address() const override { return nccl_ ? nccl_->address() : Address{}; }

  bool try_to_connect(std::span<const Address> addresses) override {
    return !nccl_ || nccl_->try_to_connect(addresses);
  }

  Fault fault() const override {
    if (const Fault fault = Carrier::fault(); fault.present()) {
      return fault;
    }
    if (const Fault fault = nccl_ ? nccl_->fault() : Fault{}; fault.present()) {
      return fault;
    }
    return error_ != 0 ? Fault{FaultKind::transport, link_.rank, 0, error_} : Fault{};
  }

  void check_stream(CUstream stream) const override {
    if (!link_.shape.exact_counts) {
      return;
    }
    if (const Device::Scope scope(device_); is_captured(stream)) {
      throw Failure(MOEKERN_STATUS_INVALID_ARGUMENT,
                    "stream is being captured, but must not be for an exchange with "
                    "MOEKERN_COUNTS_EXACT, whose steps wait for it");
    }
  }

  void begin_step(const Stream &stream) override {
    link_.capture = nccl_ && is_captured(stream.handle) ? ++captured_steps_ : 0;
  }

  Inbox deliver(const SendJob &given, std::optional<int> room, const Stream &stream) override {
    SendJob job = given;
    if (job.prelude.route.logits.present()) { // rows go by the ids of all tokens
      launch_route(job.prelude.route, stream);
      job.prelude.route = {};
    }
    launch_address(link_, job.tokens, stream);
    launch_send(link_, job, sms(), stream);
    std::byte *marks = room ? memory_.get() + boxes_.bytes : nullptr;
    if (!link_.shape.exact_counts) {
      move(stream, [&] { return transport_.move_records({}, {}, stream.handle); });
      launch_judge_notices(link_, marks, stream);
      return {inbox(padded_rows()), marks, false, likely_routes(job)};
    }
    swap_notices(marks, stream);
    move(stream, [&] { return transport_.move_records(sent(), received(), stream.handle); });
    int rows = 0;
    int replies = 0;
    for (const Notice &notice : stopped_ ? std::span<Notice>() : received()) {
      rows += notice.records;
      replies += notice.replies;
    }
    if (room && rows > *room) { // a step that blocks gives its own status
      launch_fail(link_, {FaultKind::too_many_rows, link_.rank, 0, rows, *room}, stream);
      await(stream);
    }
    return {inbox(rows), marks, true, std::max(replies, likely_routes(job) / 2)};
  }

  Rows collect_replies(const Stream &stream) override {
    move(stream, [&] { return transport_.move_replies(sent(), received(), stream.handle); });
    launch_judge_replies(link_, stream);
    return link_.shape.replies_at(memory_.get() + boxes_.in.replies,
                                  link_.shape.ranks * link_.replies.rows);
  }

  void sum(const SumCall &call, const Stream &stream) override {
    CounterPiece piece{call};
    launch_announce_sum(link_, piece.cells(), stream);
    swap_notices(nullptr, stream);
    for (; piece.first < piece.cells(); piece.first += kSumPiece) {
      launch_post_counters(link_, piece, stream);
      move(stream, [&] { return transport_.move_counters(piece.count(), stream.handle); });
      launch_add_counters(link_, piece, stream);
    }
  }

private:
  int padded_rows() const { return link_.shape.ranks * link_.shape.pair_records(); }

  Records inbox(int rows) const {
    return records_at(link_.shape, memory_.get() + boxes_.in.records, rows);
  }

  std::span<Notice> sent() const {
    return {reinterpret_cast<Notice *>(notices_.get()), static_cast<size_t>(link_.shape.ranks)};
  }
  std::span<Notice> received() const { return {sent().data() + sent().size(), sent().size()}; }

  // The kernels of a step that has stopped still run, and write its zeros.
  void stop(const Fault &fault, const Stream &stream) {
    stopped_ = true;
    launch_fail(link_, fault, stream);
  }

  template <class Move> void move(const Stream &stream, const Move &all_to_all) {
    if (const int error = stopped_ ? 0 : all_to_all(); error != 0) {
      error_ = error;
      stop({FaultKind::transport, link_.rank, 0, error}, stream);
    }
  }

  // With exact counts the host then has the notices, or has stopped.
  void swap_notices(std::byte *marks, const Stream &stream) {
    move(stream, [&] { return transport_.move_notices(stream.handle); });
    launch_judge_notices(link_, marks, stream);
    if (!link_.shape.exact_counts) {
      return;
    }
    const auto fetch = [&](std::span<Notice> notices, const Mailboxes::Side &side) {
      check(cudaMemcpyAsync(notices.data(), memory_.get() + side.notices, notices.size_bytes(),
                            cudaMemcpyDeviceToHost, stream.handle),
            "fetching the counts");
    };
    fetch(sent(), boxes_.out);
    fetch(received(), boxes_.in);
    await(stream);
  }

  // A transfer on the caller's communicator may never end, so this gives up at the first fault.
  void await(const Stream &stream) {
    cudaError_t state = cudaErrorNotReady;
    while (!fault().present() && (state = cudaStreamQuery(stream.handle)) == cudaErrorNotReady) {
      std::this_thread::yield();
    }
    check(state == cudaErrorNotReady ? cudaSuccess : state, "waiting for the counts");
    if (const Fault found = fault(); found.present()) {
      stop(found, stream);
    }
  }

  Mailboxes boxes_;
  Memory memory_;  // the mailboxes, and then an inbox's marks
  Memory notices_; // those sent, and then those received
  std::unique_ptr<NcclLink> nccl_;
  Transport transport_;
  int captured_steps_ = 0;
  std::atomic<int> error_ = 0; // of the all-to-all
  // No more is moved. Faults that the GPU finds unawaited do not stop it: the ranks would see them
  // at different times, and leave each other waiting.
  bool stopped_ = false;
};

} // namespace

std::unique_ptr<Carrier> make_message_carrier(const Device &device, const Kernels &kernels,
                                              const ExchangeOptions &options) {
  return std::make_unique<MessageCarrier>(device, kernels, options);
}

} // namespace moekern::cuda
