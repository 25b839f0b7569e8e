#include "process_pool.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <fcntl.h>
#include <iostream>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>
#include <utility>

namespace test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kLine = 200; // in a process of the pool: the descriptor of its socket to the suite
constexpr int kPlannedDeath = SIGUSR1; // not the SIGKILL of a machine that is out of memory
constexpr size_t kLongestText = 16384;
constexpr size_t kMostSockets = 64;

void check_system(bool succeeded, const char *action) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), action);
  }
}

// One packet of text, and copies of some sockets.
struct Letter {
  std::string words;
  std::vector<int> sockets{};
};

struct Envelope {
  explicit Envelope(std::string &words) : text{words.data(), words.size()} {
    header.msg_iov = &text;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec text;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostSockets * sizeof(int))> control{};
  msghdr header{};
};

// A reader that has died shows when its answer is read.
void post(int line, Letter letter) {
  Envelope envelope(letter.words);
  const size_t bytes = letter.sockets.size() * sizeof(int);
  cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(bytes);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::ranges::copy(letter.sockets, reinterpret_cast<int *>(CMSG_DATA(rights)));
  envelope.header.msg_controllen = bytes > 0 ? CMSG_SPACE(bytes) : 0;
  sendmsg(line, &envelope.header, MSG_NOSIGNAL);
}

// It has no words if the other end is closed.
Letter collect(int line) {
  Letter letter{std::string(kLongestText, ' ')};
  Envelope envelope(letter.words);
  letter.words.resize(std::max<ssize_t>(recvmsg(line, &envelope.header, 0), 0));
  if (const cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header);
      !letter.words.empty() && rights != nullptr) {
    const auto *first = reinterpret_cast<const int *>(CMSG_DATA(rights));
    letter.sockets.resize((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::copy_n(first, letter.sockets.size(), letter.sockets.begin());
  }
  return letter;
}

// The meshes come first, with -1 for each socket that is not there.
Letter letter_of(const Job &job) {
  Letter letter{text(job.meshes.size(), " ", job.meshes.front().sockets().size())};
  for (const Mesh &mesh : job.meshes) {
    for (const int socket : mesh.sockets()) {
      letter.words += text(" ", socket);
      if (socket >= 0) {
        letter.sockets.push_back(socket);
      }
    }
  }
  letter.words += " " + job.orders;
  return letter;
}

Job job_of(const Letter &letter) {
  std::istringstream words(letter.words);
  size_t meshes = 0;
  size_t ranks = 0;
  words >> meshes >> ranks;
  Job job;
  for (size_t next = 0; job.meshes.size() < meshes;) {
    std::vector<int> sockets(ranks);
    for (int &socket : sockets) {
      words >> socket;
      socket = socket < 0 ? -1 : letter.sockets.at(next++);
    }
    job.meshes.emplace_back(sockets);
  }
  std::getline(words, job.orders);
  return job;
}

class Process {
public:
  Process() {
    std::array<int, 2> ends{};
    check_system(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0,
                 "socketpair");
    line_ = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, ends[1], kLine);
    std::string program = "/proc/self/exe";
    std::string test_case = kPoolCase;
    const std::array<char *, 3> arguments{program.data(), test_case.data(), nullptr};
    const int error =
        posix_spawn(&id_, program.c_str(), &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    errno = error;
    check_system(error == 0, "posix_spawn");
  }
  Process(const Process &) = delete;
  Process &operator=(const Process &) = delete;
  // One that is alive is idle, and leaves when its line is closed.
  ~Process() {
    close(line_);
    if (alive()) {
      reap();
    }
  }

  bool alive() const { return id_ != 0; }
  void start(const Job &job) const { post(line_, letter_of(job)); }

  Report finish(Clock::time_point deadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (pollfd wait{line_, POLLIN, 0};
        poll(&wait, 1, static_cast<int>(std::max<int64_t>(left, 0))) < 1) {
      kill(id_, SIGKILL);
      reap();
      return {Report::failed, "it was not done in time, and was killed"};
    }
    if (const std::string words = collect(line_).words; !words.empty()) {
      return {static_cast<Report::Kind>(words[0]), words.substr(1)};
    }
    const int status = reap();
    return WIFSIGNALED(status) && WTERMSIG(status) == kPlannedDeath
               ? Report{}
               : Report{Report::failed, text("its process ended, with wait status ", status)};
  }

private:
  int reap() {
    int status = 0;
    waitpid(std::exchange(id_, 0), &status, 0);
    return status;
  }

  int line_ = -1;
  pid_t id_ = 0;
};

} // namespace

std::vector<Report> run_in_processes(std::vector<Job> jobs, std::chrono::seconds limit) {
  static std::deque<Process> pool;
  const size_t count = jobs.size();
  pool.resize(std::max(pool.size(), count));
  for (size_t index = 0; index < count; ++index) {
    pool[index].start(jobs[index]);
  }
  jobs.clear(); // or a rank would not see the sockets of another close
  const Clock::time_point deadline = Clock::now() + limit;
  std::vector<Report> reports;
  bool sound = true;
  for (size_t index = 0; index < count; ++index) {
    const Report &report = reports.emplace_back(pool[index].finish(deadline));
    sound = sound && report.kind != Report::failed && pool[index].alive();
  }
  if (!sound) { // they share a communicator, and a fault on the GPU is for good
    pool.clear();
  }
  return reports;
}

void serve_jobs(const std::function<Report(Job)> &work) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::cout.flush();
  dup2(STDERR_FILENO, STDOUT_FILENO); // NCCL explains its errors there
  for (Letter letter = collect(kLine); !letter.words.empty(); letter = collect(kLine)) {
    const Report report = work(job_of(letter));
    post(kLine, {static_cast<char>(report.kind) + report.reason.substr(0, kLongestText - 1)});
  }
  std::_Exit(0);
}

void die_on_purpose() {
  std::signal(kPlannedDeath, SIG_DFL);
  std::raise(kPlannedDeath);
}

} // namespace test
