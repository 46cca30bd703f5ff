// Runs a rank's collectives one at a time, in the order of the calls. A thread that waits for one
// runs the queue, and the progress thread does so if none waits. A call must live until it
// finishes.
//
// A *lazy* queue leaves short calls to their waiter, because switching to the progress thread costs
// a busy core more than such a call does. That thread takes them only once the rank has neither
// started nor waited for a call for 10 to 20 ms, so a peer is never held up for longer.
#pragma once

#include <deque>

#include "comm/collectives.h"
#include "comm/progress_thread.h"

namespace shoal {

class CallQueue {
 public:
  CallQueue(Membership& membership, Collectives& collectives)
      : membership_(membership),
        collectives_(collectives),
        progress_thread_([this] { run_in_background(); }) {}

  void make_lazy();

  // Whether it returns or throws, the call has finished.
  void run(Call& call);

  void start(Call& call);
  // False if `limit` seconds pass first. The call then stays in progress.
  bool wait(Call& call, double limit);

  // Waits until every call has completed or failed.
  void close();

 private:
  void enqueue(Call& call);
  void complete(Call& call, std::unique_lock<std::mutex>& lock);
  void run_first(std::unique_lock<std::mutex>& lock);
  void check_signals(std::unique_lock<std::mutex>& lock);
  void hand_over(bool at_once);
  void wake_progress_thread();
  void run_in_background();

  Membership& membership_;
  Collectives& collectives_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Call*> calls_;
  std::thread::id runner_;  // The thread that is running the first call, if any.
  bool is_lazy_ = false;
  bool is_attended_ = false;  // Whether the progress thread should skip its next poll.
  ProgressThread progress_thread_;
};

}  // namespace shoal
