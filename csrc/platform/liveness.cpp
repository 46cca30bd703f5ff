#include <fcntl.h>

#include <cerrno>
#include <system_error>

#include "platform/platform.h"

namespace shoal {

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

}  // namespace shoal
