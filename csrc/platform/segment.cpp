#include "platform/segment.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

namespace shoal {
namespace {

[[noreturn]] void fail(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

int Segment::create(std::size_t size) {
  const int fd = create_shared_file();
  if (fd < 0) fail("cannot create shared memory");
  if (ftruncate(fd, static_cast<off_t>(std::max<std::size_t>(size, 1))) != 0) {
    const int cause = errno;
    close(fd);
    errno = cause;
    fail("cannot size shared memory");
  }
  return fd;
}

Segment::Segment(int fd) : fd_(fd) {
  try {
    struct stat status{};
    if (fstat(fd, &status) != 0) fail("cannot inspect shared memory");
    size_ = static_cast<std::size_t>(status.st_size);
    // A huge page can be mapped only at an address that is aligned like its offset.
    void* reservation = mmap(nullptr, size_ + kHugePage, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reservation == MAP_FAILED) fail("cannot map shared memory");
    reserved_ = static_cast<std::byte*>(reservation);
    data_ = reserved_ + (-reinterpret_cast<std::uintptr_t>(reservation) & (kHugePage - 1));
    remap(true);
  } catch (...) {
    if (reserved_) munmap(reserved_, size_ + kHugePage);
    close(fd);
    throw;
  }
}

Segment::~Segment() {
  forget_mapping(data_);
  munmap(reserved_, size_ + kHugePage);
  close(fd_);
}

void Segment::commit(std::size_t offset, std::size_t size) {
  // A signal undoes the whole call, so a large one might never finish under a profiler's timer.
  const std::size_t end = std::min(offset + size, size_);
  while (offset < end) {
    const std::size_t length = std::min(kHugePage, end - offset);
    if (allocate_shared_file(fd_, data_, offset, length)) {
      offset += length;
    } else if (errno != EINTR) {
      fail("cannot allocate shared memory");
    }
  }
}

bool Segment::commit_huge_page(std::size_t offset) {
  if (offset + kHugePage <= size_) {
    // Distributions turn huge pages off for shared memory, but collapsing is always allowed.
    // It needs one small page to start from.
    commit(offset, 1);
    static_cast<void>(*static_cast<volatile std::byte*>(data_ + offset));
    if (collapse_huge_page(data_ + offset)) return true;
  }
  commit(offset, kHugePage);
  return false;
}

void Segment::remap(bool shared) {
  if (!map_shared_file(fd_, data_, size_, shared)) {
    fail("cannot map shared memory");
  }
}

}  // namespace shoal
