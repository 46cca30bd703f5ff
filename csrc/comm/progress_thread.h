// A thread that advances asynchronous calls while its rank computes. It never takes the GIL.
//
// Most such calls are waited for at once, and the waiter does the work itself. Waking a thread for
// them would cost more than the call. So while calls keep coming, this thread polls for work, by
// default every millisecond. When they stop, it sleeps until woken.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace shoal {

class ProgressThread {
 public:
  // `work` does all that is pending, and must not throw.
  explicit ProgressThread(std::function<void()> work) : work_(std::move(work)) {}
  ~ProgressThread() { stop(); }

  // After `schedule`, `work` runs at the next poll. After `wake`, it runs at once.
  void schedule() { request(false); }
  void wake() { request(true); }
  void poll_every(std::chrono::milliseconds interval);

  // Waits for a running `work` to return.
  void stop();

 private:
  void request(bool urgent);
  void run();

  std::function<void()> work_;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::chrono::milliseconds interval_{1};
  bool requested_ = false, urgent_ = false, asleep_ = false, stopped_ = false;
  std::thread thread_;  // Started by the first request.
};

}  // namespace shoal
