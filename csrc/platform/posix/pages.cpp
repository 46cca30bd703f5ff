#include "platform/pages.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>

namespace shoal {

// An unlinked temporary file. On macOS, what shm_open makes can be neither locked nor mapped
// privately.
int create_shared_file() {
  const char* const folder = std::getenv("TMPDIR");
  std::string path = std::string(folder && *folder ? folder : "/tmp") + "/shoal-XXXXXX";
  const int fd = mkostemp(path.data(), O_CLOEXEC);
  if (fd >= 0) unlink(path.c_str());
  return fd;
}

// macOS can preallocate only at a file's end, so this checks for room and then dirties the pages.
bool allocate_shared_file(int fd, std::byte* data, std::size_t offset, std::size_t size) {
  struct statvfs disk{};
  if (fstatvfs(fd, &disk) != 0) return false;
  const std::size_t page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (std::size_t{disk.f_bavail} * disk.f_frsize < size + 2 * page) {
    errno = ENOSPC;
    return false;
  }
  for (std::size_t at = offset; at < offset + size; at = (at / page + 1) * page) {
    // A write that undoes no peer's. A compiler may turn an atomic "or 0" into a load.
    auto* const byte = reinterpret_cast<unsigned char*>(data + at);
    unsigned char seen = 0;
    __atomic_compare_exchange_n(byte, &seen, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
  return true;
}

void prefer_huge_pages(void*, std::size_t) {}

bool collapse_huge_page(void*) { return false; }

}  // namespace shoal
