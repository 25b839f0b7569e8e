// Threads of the library's own, which leave signals to the host's.
#pragma once

#include <csignal>
#include <future>
#include <initializer_list>
#include <pthread.h>
#include <thread>
#include <utility>

namespace moekern {

// Blocks signals on this thread, and so on every thread that it starts. Faults stay unblocked: they
// go to the thread at fault, and a blocked one would kill the process without the host's handler.
class BlockedSignals {
public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &found_);
  }
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &found_, nullptr); }
  BlockedSignals(const BlockedSignals &) = delete;
  BlockedSignals &operator=(const BlockedSignals &) = delete;

private:
  sigset_t found_{};
};

template <class Work> std::thread start_thread(Work work) {
  const BlockedSignals blocked;
  return std::thread(std::move(work));
}

// Gives what `work` returns or throws. It is for starting other libraries, which may need more
// stack than the caller has, and whose threads inherit the signal mask.
template <class Work> auto on_own_thread(const Work &work) {
  std::packaged_task<decltype(work())()> task(work);
  start_thread(std::ref(task)).join();
  return task.get_future().get();
}

} // namespace moekern
