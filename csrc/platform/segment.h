// A segment is memory that several processes map. It has no name in any file system,
// and the kernel frees it when its last user ends, however that happens.
#pragma once

#include <cstddef>

#include "platform/pages.h"

namespace shoal {

class Segment {
 public:
  // Maps all of `fd`, and owns it from here on.
  explicit Segment(int fd);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  // A new descriptor for `size` zero bytes. They take no memory until committed or touched.
  static int create(std::size_t size);

  // Allocates a range now, so that a lack of memory is an exception here and not a bus error later.
  void commit(std::size_t offset, std::size_t size);

  // Commits the huge page at `offset` as one page. False if the kernel gave small pages instead.
  bool commit_huge_page(std::size_t offset);

  // Maps again at the same address. Writes to a private mapping are visible only to this process,
  // and the next call drops them. Until its first write, it shows every change to the segment.
  void remap(bool shared);

  int fd() const { return fd_; }
  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  int fd_;
  std::size_t size_ = 0;
  std::byte* reserved_ = nullptr;
  std::byte* data_ = nullptr;
};

}  // namespace shoal
