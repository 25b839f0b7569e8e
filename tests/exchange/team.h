// One rank of a test, and its exchanges. Scenarios know nothing of how their ranks are hosted or
// joined, so the same ones serve every back end and transport. They fail by throwing.
#pragma once

#include "../support/device.h"
#include "../support/driver.h"
#include "../support/verdict.h"
#include "mesh.h"

namespace test {

struct Team {
  Backend backend;
  int transport;
  size_t ranks;
  bool threads = false; // of one process, and on CUDA each with its share of the SMs
};

// What a step gave: at once, or once its stream was done.
struct Ending {
  moekern_status status;
  std::string message;
};

// MOEKERN_TEST_SLOWDOWN, or 1. It stretches every deadline, for runs under a sanitizer.
int slowdown();

void require(bool condition, const std::string &what);
void require(const Verdict &verdict, const std::string &where);
// `words` are part of the message.
void require(const Ending &ending, moekern_status status, const std::string &words = "");

class Rank {
public:
  Rank(const Team &chosen, size_t own_index, Mesh sockets);

  // With this rank's place and transport, bf16 rows, and a timeout that a busy machine meets. NCCL
  // gets a communicator of the test's, which is made only once.
  moekern_exchange_options options(size_t experts, size_t top_k, size_t hidden, size_t capacity);
  std::vector<moekern_exchange_card> swap_cards(const moekern_exchange_card &own) const;
  // Returns once all ranks have called it.
  void meet() const { swap_cards({}); }
  // A process is killed here, and counts as passed. A thread goes on, and should return.
  void die() const;

  Team team;
  size_t index;
  Mesh mesh;
  Device device;
  void *stream = nullptr;
  size_t bytes_sent = 0; // through the callback
  bool captures = false; // each step goes into a graph, which is launched once
  bool meets = false;    // round each step; unset it for those that not all ranks make

private:
  static int all_to_all(void *user, const moekern_transfer *transfer);

  driver::Handle context_, stream_;
};

// For scenarios in which a rank waits in vain. NCCL then makes a communicator that it may abort.
moekern_exchange_options impatient(moekern_exchange_options options);

class Exchange : public Owned<moekern_exchange, moekern_exchange_destroy> {
public:
  struct Unconnected {};

  // Throws a Refusal if the ranks cannot connect.
  Exchange(const Rank &rank, const moekern_exchange_options &options);
  Exchange(const Rank &rank, const moekern_exchange_options &options, Unconnected);

  // Calls function(args..., stream, error), and waits for it.
  template <class Function, class... Args> Ending step(Function function, Args... args) const {
    return run([&] { call(function, args..., rank_.stream); });
  }
  Ending status() const;

  moekern_exchange_card card{};

private:
  Ending run(const std::function<void()> &enqueue) const;

  const Rank &rank_;
};

// OK, or the Refusal that `action` throws.
Ending ending_of(const std::function<void()> &action);

} // namespace test
