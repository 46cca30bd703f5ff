#include "platform/heap.h"

#ifdef __APPLE__
#include <malloc/malloc.h>
#endif

namespace shoal {

bool keep_freed_memory(bool) { return false; }

void use_huge_pages(std::uintptr_t, std::uintptr_t) {}

void release_freed_memory() {
#ifdef __APPLE__
  malloc_zone_pressure_relief(nullptr, 0);
#endif
}

void flush_malloc_cache() {}

}  // namespace shoal
