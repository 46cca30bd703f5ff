// Streams, and the order between them.
//
// Each launch takes the next tick of its stream. A vector clock says how many ticks of each stream
// are known to be complete: to a stream, to an event, or to the host.
#pragma once

#include <c10/util/Exception.h>

#include <functional>
#include <list>
#include <mutex>
#include <random>
#include <string>

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace sim {

constexpr int kMaxDevices = 8;  // Stream d is the default stream of device d.
constexpr int kStreams = 40;    // The others are handed out in rotation, as torch's pool does.

struct Clock {
  int64_t ticks[kStreams] = {};

  void join(const Clock& other) {
    for (int s = 0; s < kStreams; ++s)
      if (other.ticks[s] > ticks[s]) ticks[s] = other.ticks[s];
  }
  bool covers(const Clock& other) const {
    for (int s = 0; s < kStreams; ++s)
      if (other.ticks[s] > ticks[s]) return false;
    return true;
  }
};

struct Launch {
  int stream;
  int64_t tick;
  const char* name;

  bool is_before(const Clock& clock) const { return tick <= clock.ticks[stream]; }
  std::string describe() const { return c10::str(name, " on stream ", stream); }
};

struct Task {
  Launch launch;
  std::function<void()> run;
  bool needs_peers;
};

struct Timeline {
  std::recursive_mutex mutex;
  Clock host, streams[kStreams];
  std::list<Task> tasks;  // Launched and not yet run, in the order of launch.
  std::mt19937 random;
  std::string fault;  // The first one. As on a GPU, all later work fails too.

  Launch launch(int stream, const char* name) {
    check();
    if (!tasks.empty() && random() % 8 == 0) run_ahead();
    streams[stream].join(host);
    return {stream, ++streams[stream].ticks[stream], name};
  }

  void run_until(Clock clock) {
    for (auto task = tasks.begin(); task != tasks.end();) {
      if (!task->launch.is_before(clock)) {
        ++task;
        continue;
      }
      auto run = std::move(task->run);
      tasks.erase(task);
      run();
      task = tasks.begin();
    }
  }

  // Lets one stream overtake the others.
  void run_ahead() {
    const Clock& clock = streams[std::next(tasks.begin(), random() % tasks.size())->launch.stream];
    for (const Task& task : tasks)
      if (task.needs_peers && task.launch.is_before(clock)) return;
    run_until(clock);
  }

  void report(const std::string& message) {
    if (fault.empty()) fault = message;
  }
  void check() const { TORCH_CHECK(fault.empty(), "Simulated accelerator: ", fault); }
};

inline Timeline& timeline = *new Timeline;  // Never destroyed, as tensors may outlive it.
inline thread_local int current_device = 0;
inline thread_local int current_streams[kMaxDevices] = {0, 1, 2, 3, 4, 5, 6, 7};

// Its holder may call Python, so nobody waits for it with the GIL.
struct Lock {
  Lock() {
    if (timeline.mutex.try_lock()) return;
    void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    timeline.mutex.lock();
    if (thread) PyEval_RestoreThread(thread);
  }
  ~Lock() { timeline.mutex.unlock(); }
};

}  // namespace sim
