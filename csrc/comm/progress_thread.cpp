#include "comm/progress_thread.h"

#include <utility>

#include "platform/platform.h"
#include "shm/membership.h"

namespace shoal {

void ProgressThread::request(bool urgent) {
  std::unique_lock lock(mutex_);
  if (stopped_) return;
  requested_ = true;
  urgent_ |= urgent;
  if (!thread_.joinable()) thread_ = std::thread(&ProgressThread::run, this);
  const bool notify = urgent || asleep_;
  asleep_ = false;
  lock.unlock();
  if (notify) woken_.notify_one();
}

void ProgressThread::poll_every(std::chrono::milliseconds interval) {
  const std::lock_guard lock(mutex_);
  interval_ = interval;
}

void ProgressThread::stop() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, true)) return;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void ProgressThread::run() {
  constexpr int kIdlePolls = 4;

  Membership::mark_progress_thread();
  set_thread_name("shoal-progress");
  std::unique_lock lock(mutex_);
  for (int idle = 0; !stopped_;) {
    if (std::exchange(requested_, false)) {
      idle = 0;
      lock.unlock();
      work_();
      lock.lock();
      // A `schedule` during the work waits for the next poll, but a `wake` must not be lost.
      if (std::exchange(urgent_, false)) continue;
    }
    if (stopped_) return;
    asleep_ = !requested_ && ++idle > kIdlePolls;
    asleep_ ? woken_.wait(lock) : static_cast<void>(woken_.wait_for(lock, interval_));
    urgent_ = false;
  }
}

}  // namespace shoal
