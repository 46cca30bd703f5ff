// Runs a rank's collectives one at a time, in the order in which they were made. Whoever waits for
// one does the work, and a helper does it if nobody waits. A call must live until it has finished.
#pragma once

#include <deque>

#include "comm/collectives.h"
#include "comm/helper.h"

namespace shoal {

class CallQueue {
 public:
  CallQueue(Membership& membership, Collectives& collectives)
      : membership_(membership), collectives_(collectives), helper_([this] { help(); }) {}

  // Whether it returns or throws, the call has finished.
  void run(Call& call);

  void start(Call& call);
  // False if `limit` seconds pass first. The call then goes on.
  bool wait(Call& call, double limit);

  // Finishes all calls, in one way or the other.
  void close();

 private:
  void admit(Call& call);
  void complete(Call& call, std::unique_lock<std::mutex>& lock);
  void run_first(std::unique_lock<std::mutex>& lock);
  void check_signals(std::unique_lock<std::mutex>& lock);
  void help();

  Membership& membership_;
  Collectives& collectives_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Call*> calls_;
  std::thread::id runner_;  // Of the first call, if it is running.
  Helper helper_;
};

}  // namespace shoal
