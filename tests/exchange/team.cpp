#include "team.h"

#include <array>
#include <csignal>
#include <cstring>
#include <fcntl.h>
#include <iostream>
#include <map>
#include <spawn.h>
#include <sys/wait.h>
#include <system_error>
#include <thread>
#include <unistd.h>

namespace test {
namespace {

constexpr int kPatientMs = 120000;
constexpr const char *kOrders = "MOEKERN_TEST_RANK"; // in the environment of a rank's process
constexpr int kFirstSocket = 200;                    // there: the descriptor of the one to rank 0
constexpr int kPassed = 77;                          // its exit status, which no accident gives

std::map<std::string, const Scenario *> &scenarios() {
  static std::map<std::string, const Scenario *> known;
  return known;
}

moekern_context_options options_of_rank(const Team &team) {
  moekern_context_options options = options_for(team.backend);
  options.threads = 2;
  return options;
}

pid_t start_rank(const Mesh &mesh, const std::string &orders) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  for (int peer = 0; const int socket : mesh.sockets()) {
    if (socket >= 0) {
      posix_spawn_file_actions_adddup2(&actions, socket, kFirstSocket + peer);
    }
    ++peer;
  }
  std::string variable = text(kOrders, "=", orders);
  std::vector<char *> environment{variable.data()};
  for (char **entry = environ; *entry != nullptr; ++entry) {
    environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  std::string program = "/proc/self/exe";
  std::string test_case = kRankCase;
  const std::array<char *, 3> arguments{program.data(), test_case.data(), nullptr};
  pid_t process = 0;
  const int error = posix_spawn(&process, program.c_str(), &actions, nullptr, arguments.data(),
                                environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "posix_spawn");
  }
  return process;
}

} // namespace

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
  options.timeout_ms = kPatientMs;
  if (team.transport == MOEKERN_TRANSPORT_CALLBACK) {
    options.all_to_all = all_to_all;
    options.user = this;
  }
  return options;
}

// Through host memory, whatever the back end.
int Rank::all_to_all(void *user, const moekern_transfer *transfer) {
  Rank &rank = *static_cast<Rank *>(user);
  const auto copy = [&](void *to, const void *from, size_t bytes) {
    return moekern_context_copy(rank.device.handle, to, from, bytes, transfer->stream, nullptr);
  };
  std::vector<Bytes> sent;
  std::vector<Bytes> received;
  int error = 0;
  for (size_t peer = 0; peer < rank.team.ranks; ++peer) {
    Bytes &message = sent.emplace_back(transfer->send_bytes[peer]);
    error |= copy(message.data(),
                  static_cast<const char *>(transfer->send) + transfer->send_offsets[peer],
                  message.size());
    received.emplace_back(transfer->receive_bytes[peer]);
    rank.bytes_sent += message.size();
  }
  error = error != 0 ? EIO : rank.mesh.all_to_all(sent, received, transfer->timeout_ms);
  for (size_t peer = 0; peer < rank.team.ranks && error == 0; ++peer) {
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

// The parent tells this signal from the SIGKILL of a machine that is out of memory.
void Rank::die() const {
  if (!team.threads) {
    std::signal(SIGUSR1, SIG_DFL);
    std::raise(SIGUSR1);
  }
}

Exchange::Exchange(const Rank &rank, const moekern_exchange_options &options) : rank_(rank) {
  moekern_exchange_card card;
  call(moekern_exchange_create, rank.device.handle, &options, &handle, &card);
  const std::vector<moekern_exchange_card> cards = rank.swap_cards(card);
  call(moekern_exchange_connect, &handle, 1, cards.data(), cards.size());
}

Ending Exchange::status() const {
  moekern_error error{};
  moekern_exchange_status(handle, &error);
  return {error.status, error.message};
}

Scenario::Scenario(const char *name, void (*body)(Rank &)) : name_(name), body_(body) {
  scenarios()[name] = this;
}

Verdict Scenario::run_rank(const Team &team, size_t index, Mesh mesh) const {
  try {
    Rank rank(team, index, std::move(mesh));
    body_(rank);
    return {};
  } catch (const std::exception &failure) {
    return {failure.what()};
  }
}

std::vector<Verdict> Scenario::run_threads(const Team &team) const {
  std::vector<Mesh> meshes = Mesh::make(team.ranks);
  std::vector<Verdict> verdicts(team.ranks);
  std::vector<std::jthread> threads;
  for (size_t index = 0; index < team.ranks; ++index) {
    threads.emplace_back(
        [&, index] { verdicts[index] = run_rank(team, index, std::move(meshes[index])); });
  }
  threads.clear();
  return verdicts;
}

std::vector<Verdict> Scenario::run_processes(const Team &team) const {
  std::vector<pid_t> processes;
  for (const Mesh &mesh : Mesh::make(team.ranks)) {
    processes.push_back(
        start_rank(mesh, text(name_, " ", static_cast<int>(team.backend), " ", team.transport, " ",
                              team.ranks, " ", processes.size())));
  }
  std::vector<Verdict> verdicts;
  for (const pid_t process : processes) {
    int status = 0;
    waitpid(process, &status, 0);
    const bool passed =
        WIFEXITED(status) ? WEXITSTATUS(status) == kPassed : WTERMSIG(status) == SIGUSR1;
    verdicts.push_back(
        {passed ? "" : text("wait status ", status, "; its error is printed above")});
  }
  return verdicts;
}

Verdict Scenario::run(const Team &team) const {
  const std::vector<Verdict> verdicts = team.threads ? run_threads(team) : run_processes(team);
  Verdict all;
  for (size_t index = 0; index < verdicts.size(); ++index) {
    all.problem += verdicts[index] ? "" : text("rank ", index, ": ", verdicts[index], "\n");
  }
  return all;
}

void Scenario::run_as_told() {
  const char *given = std::getenv(kOrders);
  require(given != nullptr, "the suite started this process as a rank");
  std::istringstream orders(given);
  std::string name;
  int backend = 0;
  Team team{};
  size_t index = 0;
  orders >> name >> backend >> team.transport >> team.ranks >> index;
  team.backend = static_cast<Backend>(backend);
  std::vector<int> sockets;
  for (size_t peer = 0; peer < team.ranks; ++peer) {
    sockets.push_back(peer == index ? -1 : kFirstSocket + static_cast<int>(peer));
  }
  const Verdict verdict = scenarios().at(name)->run_rank(team, index, Mesh(sockets));
  if (!verdict) {
    std::cerr << text(name, ", rank ", index, " of ", team.ranks, ": ", verdict, "\n");
  }
  std::_Exit(verdict ? kPassed : 1);
}

} // namespace test
