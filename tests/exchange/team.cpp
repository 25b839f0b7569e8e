#include "team.h"

#include "nccl.h"
#include "process_pool.h"

#include <cstring>

namespace test {
namespace {

constexpr size_t kPatientMs = 120000;
constexpr size_t kPatientOnGpuMs = 5000; // its ranks meet first, and its time is dear
constexpr size_t kImpatientMs = 500;

moekern_context_options options_of_rank(const Team &team) {
  moekern_context_options options = options_for(team.backend);
  options.threads = 2;
  if (team.threads && is_cuda(team.backend)) {
    options.max_sms = shared_device(team.backend).info().workers / static_cast<int>(team.ranks);
  }
  return options;
}

} // namespace

int slowdown() { return static_cast<int>(setting("MOEKERN_TEST_SLOWDOWN", 1)); }

void require(bool condition, const std::string &what) {
  if (!condition) {
    throw std::runtime_error("not so: " + what);
  }
}

void require(const Verdict &verdict, const std::string &where) {
  if (!verdict) {
    throw std::runtime_error(where + ": " + verdict.problem);
  }
}

void require(const Ending &ending, moekern_status status, const std::string &words) {
  if (ending.status != status || ending.message.find(words) == std::string::npos) {
    throw std::runtime_error(text("got ", moekern_status_name(ending.status), " \"", ending.message,
                                  "\", want ", moekern_status_name(status), " \"", words, "\""));
  }
}

Rank::Rank(const Team &chosen, size_t own_index, Mesh sockets)
    : team(chosen), index(own_index), mesh(std::move(sockets)), device(options_of_rank(team)) {
  if (device.is_cuda()) {
    context_ = driver::primary_context();
    stream_ = driver::new_stream();
    stream = stream_.get();
    // Allocating and freeing wait for the GPU, where a peer's kernel must not yet wait for us.
    meets = team.transport != MOEKERN_TRANSPORT_CALLBACK;
  }
}

moekern_exchange_options Rank::options(size_t experts, size_t top_k, size_t hidden,
                                       size_t capacity) {
  auto options = sized<moekern_exchange_options>();
  options.rank = index;
  options.ranks = team.ranks;
  options.experts = experts;
  options.top_k = top_k;
  options.hidden = hidden;
  options.capacity = capacity;
  options.dtype = kBf16;
  options.transport = team.transport;
  options.timeout_ms = slowdown() * (meets ? kPatientOnGpuMs : kPatientMs);
  if (team.transport == MOEKERN_TRANSPORT_CALLBACK) {
    options.all_to_all = all_to_all;
    options.user = this;
  } else if (team.transport == MOEKERN_TRANSPORT_NCCL) {
    options.nccl_comm = nccl::communicator(*this);
  }
  return options;
}

// The callback needs no deadline to see a socket close.
moekern_exchange_options impatient(moekern_exchange_options options) {
  if (options.transport != MOEKERN_TRANSPORT_CALLBACK) {
    options.timeout_ms = slowdown() * kImpatientMs;
    options.nccl_comm = nullptr;
  }
  return options;
}

// Through host memory, whatever the back end.
int Rank::all_to_all(void *user, const moekern_transfer *transfer) {
  Rank &rank = *static_cast<Rank *>(user);
  const auto copy = [&](void *to, const void *from, size_t bytes) {
    return measured(moekern_context_copy, rank.device.handle, to, from, bytes, transfer->stream,
                    nullptr);
  };
  std::vector<Bytes> sent;
  std::vector<Bytes> received;
  int error = 0;
  for (size_t peer = 0; peer < transfer->ranks; ++peer) {
    Bytes &message = sent.emplace_back(transfer->send_bytes[peer]);
    error |= copy(message.data(),
                  static_cast<const char *>(transfer->send) + transfer->send_offsets[peer],
                  message.size());
    received.emplace_back(transfer->receive_bytes[peer]);
    rank.bytes_sent += message.size();
  }
  error = error != 0 ? EIO : rank.mesh.all_to_all(sent, received, transfer->timeout_ms);
  for (size_t peer = 0; peer < transfer->ranks && error == 0; ++peer) {
    error = copy(static_cast<char *>(transfer->receive) + transfer->receive_offsets[peer],
                 received[peer].data(), received[peer].size());
  }
  return error;
}

std::vector<moekern_exchange_card> Rank::swap_cards(const moekern_exchange_card &own) const {
  Bytes bytes(sizeof own);
  std::memcpy(bytes.data(), &own, sizeof own);
  const std::vector sent(team.ranks, bytes);
  std::vector<Bytes> received = sent;
  require(mesh.all_to_all(sent, received, kPatientMs) == 0, "all ranks came to a meeting");
  std::vector<moekern_exchange_card> cards(team.ranks);
  for (size_t rank = 0; rank < team.ranks; ++rank) {
    std::memcpy(&cards[rank], received[rank].data(), sizeof own);
  }
  return cards;
}

void Rank::die() const {
  if (!team.threads) {
    die_on_purpose();
  }
}

Ending ending_of(const std::function<void()> &action) {
  try {
    action();
    return {MOEKERN_STATUS_OK, ""};
  } catch (const Refusal &refusal) {
    return {refusal.status, refusal.what()};
  }
}

Exchange::Exchange(const Rank &rank, const moekern_exchange_options &options, Unconnected /*tag*/)
    : rank_(rank) {
  call(moekern_exchange_create, rank.device.handle, &options, &handle, &card);
}

// NCCL may take longer to start than an impatient exchange waits, and goes on between the calls.
Exchange::Exchange(const Rank &rank, const moekern_exchange_options &options)
    : Exchange(rank, options, Unconnected{}) {
  const std::vector<moekern_exchange_card> cards = rank.swap_cards(card);
  for (size_t waited = 0;; waited += options.timeout_ms) {
    try {
      call(moekern_exchange_connect, &handle, 1, cards.data(), cards.size());
      return;
    } catch (const Refusal &refusal) {
      if (refusal.status != MOEKERN_STATUS_PEER_FAILED || waited > slowdown() * kPatientOnGpuMs) {
        throw;
      }
    }
  }
}

Ending Exchange::run(const std::function<void()> &enqueue) const {
  if (rank_.meets) {
    rank_.meet();
  }
  driver::Handle graph;
  const Ending ending = ending_of([&] {
    if (rank_.captures) {
      graph = driver::capture(rank_.stream, enqueue);
      driver::call("cuGraphLaunch", graph.get(), rank_.stream);
    } else {
      enqueue();
    }
  });
  rank_.device.synchronize(rank_.stream);
  if (rank_.meets) { // a step that fails may end before a peer has begun it
    rank_.meet();
  }
  return ending.status != MOEKERN_STATUS_OK ? ending : status();
}

Ending Exchange::status() const {
  moekern_error error{};
  moekern_exchange_status(handle, &error);
  return {error.status, error.message};
}

} // namespace test
