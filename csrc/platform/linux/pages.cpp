#include "platform/pages.h"

#include <fcntl.h>
#include <sys/mman.h>

namespace shoal {

int create_shared_file() { return memfd_create("shoal", MFD_CLOEXEC); }

bool allocate_shared_file(int fd, std::byte*, std::size_t offset, std::size_t size) {
  return fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(size)) == 0;
}

bool map_shared_file(int fd, std::byte* data, std::size_t size, bool shared) {
  const int flags = MAP_FIXED | MAP_NORESERVE | (shared ? MAP_SHARED : MAP_PRIVATE);
  return mmap(data, size, PROT_READ | PROT_WRITE, flags, fd, 0) != MAP_FAILED;
}

void forget_mapping(const std::byte*) {}

void prefer_huge_pages(void* start, std::size_t size) { madvise(start, size, MADV_HUGEPAGE); }

bool collapse_huge_page(void* start) {
  constexpr int kMadviseCollapse = 25;  // Of Linux 6.1, and missing from older headers.
  return madvise(start, kHugePage, kMadviseCollapse) == 0;
}

}  // namespace shoal
