#include "platform/platform.h"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <thread>

namespace shoal {

// It polls, since a process-shared mutex would stay locked if a rank died holding it. Each nap is
// an eighth of the wait so far, which bounds both the delay and the cost.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value,
                std::chrono::duration<double> limit) {
  using namespace std::chrono_literals;
  using Seconds = std::chrono::duration<double>;
  const auto start = std::chrono::steady_clock::now();
  for (Seconds waited{0}; word == value && waited < limit;) {
    std::this_thread::sleep_for(std::clamp<Seconds>(waited / 8, 20us, 1ms));
    waited = std::chrono::steady_clock::now() - start;
  }
}

bool futex_wake(std::atomic<std::uint32_t>&) { return true; }

bool read_process_memory(int, std::uintptr_t, void*, std::size_t) {
  errno = ENOSYS;
  return false;
}

int current_cpu() { return -1; }

void set_thread_name([[maybe_unused]] const char* name) {
#ifdef __APPLE__
  pthread_setname_np(name);
#endif
}

}  // namespace shoal
