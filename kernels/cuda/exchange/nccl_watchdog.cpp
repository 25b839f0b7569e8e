#include "kernels/cuda/exchange/nccl_watchdog.h"

#include "kernels/host/threads.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>

namespace moekern::cuda::nccl {

using namespace std::chrono_literals;

int error_of(Watch &watch) { return std::atomic_ref(watch.error).load(); }

void raise_error(Watch &watch, int error) {
  int none = 0;
  std::atomic_ref(watch.error).compare_exchange_strong(none, error);
}

// All that the thread touches.
class Watchdog::Duty {
public:
  Duty(std::shared_ptr<Communicator> communicator, Watch &watch, std::chrono::milliseconds timeout)
      : communicator_(std::move(communicator)), watch_(watch), timeout_(timeout) {}

  void run(const UniqueId &id) {
    bool healthy = false;
    try {
      communicator_->connect(id, [this] {
        std::unique_lock lock(mutex_);
        return rest(lock, 1ms);
      });
      connected.set_value();
      healthy = keep_watch();
    } catch (...) {
      connected.set_exception(std::current_exception());
    }
    communicator_->end(!healthy);
    ended.set_value();
  }

  // From here on, the watch is not touched.
  void dismiss() {
    const std::scoped_lock lock(mutex_);
    dismissed_ = true;
    failed_ = error_of(watch_) != 0;
    wake_.notify_one();
  }

  std::promise<void> connected, ended;

private:
  using Clock = std::chrono::steady_clock;

  bool rest(std::unique_lock<std::mutex> &lock, std::chrono::milliseconds time) {
    return wake_.wait_for(lock, time, [this] { return dismissed_; });
  }

  // Until it is dismissed, or gives false at the first error.
  bool keep_watch() {
    const std::chrono::milliseconds period = std::clamp(timeout_ / 32, 1ms, 50ms);
    Clock::time_point seen;
    for (std::unique_lock lock(mutex_); !rest(lock, period);) {
      if (std::atomic_ref(watch_.seen).load() == 0) {
        std::atomic_ref(watch_.seen).store(1);
        seen = Clock::now();
      } else if (std::atomic_ref(watch_.inside).load() != 0) {
        const bool overdue = Clock::now() - seen >= timeout_;
        raise_error(watch_, overdue ? ETIMEDOUT : communicator_->late_error());
      }
      if (error_of(watch_) != 0) {
        return false;
      }
    }
    return !failed_;
  }

  std::shared_ptr<Communicator> communicator_;
  Watch &watch_;
  std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool dismissed_ = false, failed_ = false;
};

Watchdog::Watchdog(std::shared_ptr<Communicator> communicator, const UniqueId &id, Watch &watch,
                   std::chrono::milliseconds timeout)
    : duty_(std::make_shared<Duty>(std::move(communicator), watch, timeout)),
      connected_(duty_->connected.get_future()), ended_(duty_->ended.get_future()) {
  start_thread([duty = duty_, id] { duty->run(id); }).detach();
}

Watchdog::~Watchdog() {
  duty_->dismiss();
  ended_.wait_for(2s);
}

bool Watchdog::has_connected() const {
  if (connected_.wait_for(0s) != std::future_status::ready) {
    return false;
  }
  connected_.get();
  return true;
}

} // namespace moekern::cuda::nccl
