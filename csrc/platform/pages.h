// The system calls under segments and the allocator. On failure they set errno.
#pragma once

#include <cstddef>

namespace shoal {

// Also a multiple of every page size, from 4 KiB on x86 to 16 and 64 KiB on Arm.
inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

// An empty file without a name, which takes record locks and is closed on exec. -1 on failure.
int create_shared_file();

// Allocates a range of such a file, which is mapped at `data`. Peers may be writing to the range.
bool allocate_shared_file(int fd, std::byte* data, std::size_t offset, std::size_t size);

// Maps the file over whatever is at `data`, as `Segment::remap` describes.
bool map_shared_file(int fd, std::byte* data, std::size_t size, bool shared);
// Call this before unmapping it.
void forget_mapping(const std::byte* data);

#ifdef SHOAL_POSIX
// Whether this process has written to its private mapping. On Linux, Python reads the page map.
bool is_mapping_written(const std::byte* data);
#endif

void prefer_huge_pages(void* start, std::size_t size);
// Turns the small pages of one huge page's range into that page, if the kernel can.
bool collapse_huge_page(void* start);

}  // namespace shoal
