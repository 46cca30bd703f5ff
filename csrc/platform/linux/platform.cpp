#include "platform/platform.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>

namespace shoal {

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value,
                std::chrono::duration<double> limit) {
  const timespec span{0, static_cast<long>(limit.count() * 1e9)};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &span, nullptr, 0);
}

bool futex_wake(std::atomic<std::uint32_t>& word) {
  return syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0) > 0;
}

bool read_process_memory(int pid, std::uintptr_t address, void* to, std::size_t size) {
  // One call copies 2 GiB at most.
  for (std::size_t done = 0; done < size;) {
    const iovec local{static_cast<std::byte*>(to) + done, size - done};
    const iovec remote{reinterpret_cast<void*>(address + done), size - done};
    const ssize_t copied = process_vm_readv(pid, &local, 1, &remote, 1, 0);
    if (copied <= 0) return false;
    done += static_cast<std::size_t>(copied);
  }
  return true;
}

int current_cpu() { return sched_getcpu(); }

void set_thread_name(const char* name) { pthread_setname_np(pthread_self(), name); }

}  // namespace shoal
