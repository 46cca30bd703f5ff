#include "platform/heap.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "platform/pages.h"

namespace shoal {

void use_huge_pages(std::uintptr_t begin, std::uintptr_t end) {
  // One huge page at a time, since madvise stops at the first that is not in use.
  std::vector<unsigned char> resident(kHugePage / getpagesize());
  for (auto page = begin + (-begin & (kHugePage - 1)); page + kHugePage <= end; page += kHugePage) {
    void* const start = reinterpret_cast<void*>(page);
    if (mincore(start, kHugePage, resident.data()) != 0) continue;
    // A huge page would fill the gaps that malloc has returned to the kernel.
    const auto gaps =
        std::ranges::count_if(resident, [](unsigned char flags) { return !(flags & 1); });
    if (gaps <= std::ssize(resident) / 8) collapse_huge_page(start);
  }
}

#ifdef __GLIBC__

bool keep_freed_memory(bool grow) {
  constexpr int kLargeBlock = 32 << 20, kDefaultMaps = 65536;
  return mallopt(M_TRIM_THRESHOLD, -1) && mallopt(M_MMAP_THRESHOLD, kLargeBlock) &&
         mallopt(M_MMAP_MAX, grow ? 0 : kDefaultMaps);
}

void release_freed_memory() { malloc_trim(0); }

void flush_malloc_cache() {
  // Cached fragments are allocated first and freed last, when other blocks have filled the cache.
  constexpr int kBlocks = 64;
  for (std::size_t size = 24; size < 128; size += 16) {
    void* volatile blocks[kBlocks];
    for (int i = 0; i < kBlocks; ++i) blocks[i] = malloc(size);
    for (int i = kBlocks; i-- > 0;) free(blocks[i]);
  }
}

#else

bool keep_freed_memory(bool) { return false; }

void release_freed_memory() {}

void flush_malloc_cache() {}

#endif

}  // namespace shoal
