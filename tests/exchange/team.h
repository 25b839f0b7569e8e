// Runs one scenario on every rank of a team. Scenarios know nothing of how their ranks are hosted
// or joined, so the same ones serve every back end and transport. They fail by throwing.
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
  bool threads = false; // of this process, in place of processes
};

// What a step gave: at once, or once its stream was done.
struct Ending {
  moekern_status status;
  std::string message;
};

void require(bool condition, const std::string &what);
void require(const Verdict &verdict, const std::string &where);
// `words` are part of the message.
void require(const Ending &ending, moekern_status status, const std::string &words = "");

class Rank {
public:
  Rank(const Team &chosen, size_t own_index, Mesh sockets);

  void *stream() const { return stream_.get(); }
  // With this rank's place and transport, bf16 rows, and a timeout that a busy machine meets.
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
  size_t bytes_sent = 0; // through the callback

private:
  static int all_to_all(void *user, const moekern_transfer *transfer);

  driver::Handle context_, stream_;
};

class Exchange : public Owned<moekern_exchange, moekern_exchange_destroy> {
public:
  // Throws a Refusal if the ranks cannot connect.
  Exchange(const Rank &rank, const moekern_exchange_options &options);

  // Calls function(args..., stream, error), and waits for it.
  template <class Function, class... Args> Ending step(Function function, Args... args) const {
    moekern_error error{};
    if (function(args..., rank_.stream(), &error) != MOEKERN_STATUS_OK) {
      return {error.status, error.message};
    }
    rank_.device.synchronize(rank_.stream());
    return status();
  }
  Ending status() const;

private:
  const Rank &rank_;
};

// Each is a static object, so that the process of a rank finds it by its name.
class Scenario {
public:
  Scenario(const char *name, void (*body)(Rank &));

  // Names the ranks that failed.
  Verdict run(const Team &team) const;
  // What the program does when run() starts it as one rank.
  static void run_as_told();

private:
  Verdict run_rank(const Team &team, size_t index, Mesh mesh) const;
  std::vector<Verdict> run_threads(const Team &team) const;
  std::vector<Verdict> run_processes(const Team &team) const;

  const char *name_;
  void (*body_)(Rank &);
};

// The name of the hidden test case that calls run_as_told.
constexpr const char *kRankCase = "one rank of an exchange";

} // namespace test
