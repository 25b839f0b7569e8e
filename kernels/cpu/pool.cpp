#include "kernels/cpu/pool.h"

#include "kernels/failure.h"
#include "kernels/float_environment.h"
#include "kernels/host/nodes.h"
#include "kernels/host/processors.h"
#include "kernels/host/threads.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <system_error>
#include <unistd.h>
#include <vector>

namespace moekern::cpu {
namespace {

// The creator's if they are enough, so that a caller can place a pool, as on one NUMA node.
cpu_set_t processors_for(int threads) {
  const cpu_set_t own = own_processors();
  return threads > 0 && threads <= CPU_COUNT(&own) ? own : process_processors();
}

// The first is left for the caller: it is one of its own, which matters if it is pinned itself.
std::vector<Seat> seats_beside_caller(const cpu_set_t &processors) {
  const cpu_set_t own = own_processors();
  int first = 0;
  while (first + 1 < CPU_SETSIZE && !CPU_ISSET(first, &own)) {
    ++first;
  }
  return seats_of(processors, first);
}

cpu_set_t processors_at(const Seat &seat) {
  cpu_set_t one{};
  CPU_SET(seat.processor, &one);
  return one;
}

// Those of the first `count` seats, each once.
std::vector<int> nodes_of(const std::vector<Seat> &seats, int count) {
  std::vector<int> nodes;
  for (const Seat &seat : std::span(seats).first(std::min<size_t>(count, seats.size()))) {
    if (seat.node != kUnknownNode && std::ranges::count(nodes, seat.node) == 0) {
      nodes.push_back(seat.node);
    }
  }
  return nodes;
}

// Locks `mutex` once `ready()` holds, or regardless after a few times as long as waking from sleep
// takes. Polling that long bridges the gaps between the stages of a layer, and keeps workers that
// arrive together from sleeping on the mutex, yet soon leaves the processor to other threads.
template <class Ready> std::unique_lock<std::mutex> lock_eagerly(std::mutex &mutex, Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  do {
    if (ready() && mutex.try_lock()) {
      return {mutex, std::adopt_lock};
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return std::unique_lock(mutex);
}

bool at_once() { return true; }

} // namespace

// Lives on its caller's stack, in a list of the jobs that still have a free slot.
struct Pool::Job {
  Function function = nullptr;
  const void *body = nullptr;
  int slots = 0;
  int slots_taken = 1;
  std::atomic<int> busy_workers = 0;
  Job *next = nullptr;
};

// The atomics change only under the mutex; polling reads them without it.
class Pool::Team {
public:
  explicit Team(int most_workers) { workers_.reserve(most_workers); }
  Team(const Team &) = delete;
  Team &operator=(const Team &) = delete;
  Team(Team &&) = delete;
  Team &operator=(Team &&) = delete;

  ~Team() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    job_opened_.notify_all();
    for (std::thread &worker : workers_) {
      worker.join();
    }
  }

  void add_worker(const cpu_set_t &processors) {
    workers_.push_back(start_thread([this] { serve(); }));
    pthread_setaffinity_np(workers_.back().native_handle(), sizeof processors, &processors);
  }

  void run(Job &job) {
    {
      const auto lock = lock_eagerly(mutex_, at_once);
      job.next = open_jobs_;
      open_jobs_ = &job;
    }
    if (job.slots > static_cast<int>(workers_.size())) {
      job_opened_.notify_all();
    } else {
      for (int slot = 1; slot < job.slots; ++slot) {
        job_opened_.notify_one();
      }
    }
    job.function(job.body, 0);

    const auto workers_left = [&] { return job.busy_workers == 0; };
    auto lock = lock_eagerly(mutex_, workers_left);
    close(job);
    worker_left_.wait(lock, workers_left);
  }

private:
  void close(const Job &job) {
    if (open_jobs_ == &job) {
      open_jobs_ = job.next;
    }
    for (Job *earlier = open_jobs_; earlier != nullptr; earlier = earlier->next) {
      if (earlier->next == &job) {
        earlier->next = job.next;
      }
    }
  }

  void serve() {
    const DefaultFloatEnvironment environment;
    const auto called = [this] { return open_jobs_ != nullptr || stopping_; };
    while (true) {
      auto lock = lock_eagerly(mutex_, called);
      job_opened_.wait(lock, called);
      if (stopping_) {
        return;
      }
      Job &job = *open_jobs_;
      const int slot = job.slots_taken++;
      if (job.slots_taken == job.slots) {
        close(job);
      }
      ++job.busy_workers;
      lock.unlock();
      job.function(job.body, slot);
      lock = lock_eagerly(mutex_, at_once);
      close(job); // its supply of work has run out
      if (--job.busy_workers == 0) {
        worker_left_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable worker_left_;
  std::atomic<Job *> open_jobs_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

Pool::Pool(int threads, bool pinned) : process_(getpid()) {
  const cpu_set_t processors = processors_for(threads);
  const int wanted =
      threads > 0 ? threads
                  : std::min({CPU_COUNT(&processors), processor_quota(), MOEKERN_MAX_THREADS});
  const std::vector<Seat> seats = pinned ? seats_beside_caller(processors) : std::vector<Seat>{};
  team_ = std::make_unique<Team>(wanted - 1);
  try {
    for (; threads_ < wanted; ++threads_) {
      team_->add_worker(pinned ? processors_at(seats[threads_ % seats.size()]) : processors);
    }
  } catch (const std::system_error &error) {
    if (threads > 0) {
      throw Failure(MOEKERN_STATUS_OUT_OF_MEMORY,
                    "options.threads asks for " + std::to_string(threads) +
                        " threads, but the system allowed only " + std::to_string(threads_) + ": " +
                        error.what());
    }
  }
  nodes_ = nodes_of(seats, threads_);
}

Pool::~Pool() {
  if (getpid() != process_) {
    // A fork copies no workers to join, and may have caught the mutex locked.
    [[maybe_unused]] const Team *abandoned = team_.release();
  }
}

void Pool::run(int slots, Function function, const void *body) const {
  const DefaultFloatEnvironment environment;
  Job job{.function = function, .body = body, .slots = std::min(slots, threads_)};
  if (job.slots > 1 && getpid() == process_) {
    team_->run(job);
  } else {
    function(body, 0);
  }
}

} // namespace moekern::cpu
