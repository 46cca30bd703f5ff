#include "platform/platform.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <system_error>

namespace shoal {

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value,
                std::chrono::duration<double> limit) {
  const timespec span{0, static_cast<long>(limit.count() * 1e9)};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &span, nullptr, 0);
}

bool futex_wake(std::atomic<std::uint32_t>& word) {
  return syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0) > 0;
}

static struct flock liveness_lock(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

void take_liveness_lock(int fd, int rank) {
  struct flock lock = liveness_lock(rank);
  if (fcntl(fd, F_SETLK, &lock) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot take the rank's liveness lock");
  }
}

bool holds_liveness_lock(int fd, int rank) {
  // The first query also sees this process's own locks, so ranks may be threads, as in a test.
  struct flock lock = liveness_lock(rank);
  const bool answered = fcntl(fd, F_OFD_GETLK, &lock) == 0 || fcntl(fd, F_GETLK, &lock) == 0;
  return !answered || lock.l_type != F_UNLCK;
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
