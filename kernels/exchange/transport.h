// Moves the contents of one rank's Mailboxes through an all-to-all function: the caller's, or one
// that wraps a library. It touches no buffer itself, so it serves every back end.
#pragma once

#include "kernels/exchange/exchanger.h"

#include <vector>

namespace moekern {

// Each move gives what the function returned. `sent` and `received` are the notices of the
// dispatch, in host memory, and are read only with exact counts.
class Transport {
public:
  Transport(const ExchangeOptions &options, std::byte *memory)
      : options_(options), boxes_(options.shape), memory_(memory), send_(options.shape.ranks),
        receive_(options.shape.ranks) {}

  int move_notices(void *stream) {
    return move_equal(&Mailboxes::Side::notices, sizeof(Notice), stream);
  }

  // Each rank gets the first `count` of the outgoing counters, and they arrive `count` apart.
  int move_counters(int count, void *stream) {
    send_.spread(0, count * sizeof(int64_t));
    receive_.spread(count * sizeof(int64_t), count * sizeof(int64_t));
    return move(&Mailboxes::Side::counters, stream);
  }

  // With exact counts they arrive without gaps.
  int move_records(std::span<const Notice> sent, std::span<const Notice> received, void *stream) {
    const size_t each = RecordLayout(options_.shape).bytes;
    const size_t part = each * options_.shape.pair_records();
    if (!options_.shape.exact_counts) {
      return move_equal(&Mailboxes::Side::records, part, stream);
    }
    send_.count(part, sent, &Notice::records, each);
    receive_.count(part, received, &Notice::records, each);
    receive_.close_gaps();
    return move(&Mailboxes::Side::records, stream);
  }

  int move_replies(std::span<const Notice> sent, std::span<const Notice> received, void *stream) {
    const size_t each = options_.shape.reply_bytes();
    const size_t part = each * options_.shape.pair_replies();
    if (!options_.shape.exact_counts) {
      return move_equal(&Mailboxes::Side::replies, part, stream);
    }
    send_.count(part, received, &Notice::replies, each);
    receive_.count(part, sent, &Notice::replies, each);
    return move(&Mailboxes::Side::replies, stream);
  }

private:
  struct Parts {
    explicit Parts(int ranks) : offsets(ranks), bytes(ranks) {}

    void spread(size_t pitch, size_t length) {
      for (size_t rank = 0; rank < bytes.size(); ++rank) {
        offsets[rank] = rank * pitch;
        bytes[rank] = length;
      }
    }
    void count(size_t pitch, std::span<const Notice> notices, int Notice::*items, size_t each) {
      for (size_t rank = 0; rank < bytes.size(); ++rank) {
        offsets[rank] = rank * pitch;
        bytes[rank] = notices[rank].*items * each;
      }
    }
    void close_gaps() {
      for (size_t rank = 1; rank < bytes.size(); ++rank) {
        offsets[rank] = offsets[rank - 1] + bytes[rank - 1];
      }
    }

    std::vector<size_t> offsets, bytes;
  };

  int move_equal(size_t Mailboxes::Side::*box, size_t part, void *stream) {
    send_.spread(part, part);
    receive_.spread(part, part);
    return move(box, stream);
  }

  int move(size_t Mailboxes::Side::*box, void *stream) const {
    const moekern_transfer transfer{.struct_size = sizeof transfer,
                                    .ranks = send_.bytes.size(),
                                    .send = memory_ + boxes_.out.*box,
                                    .send_offsets = send_.offsets.data(),
                                    .send_bytes = send_.bytes.data(),
                                    .receive = memory_ + boxes_.in.*box,
                                    .receive_offsets = receive_.offsets.data(),
                                    .receive_bytes = receive_.bytes.data(),
                                    .timeout_ms = static_cast<size_t>(options_.timeout_ms),
                                    .stream = stream};
    return options_.all_to_all(options_.user, &transfer);
  }

  ExchangeOptions options_;
  Mailboxes boxes_;
  std::byte *memory_;
  Parts send_, receive_;
};

} // namespace moekern
