// Tuning of the C library's heap, from which torch allocates its CPU tensors. It needs glibc.
#pragma once

#include <cstdint>

namespace shoal {

// Makes malloc keep freed memory. By default it returns large blocks to the kernel, and each
// training step page-faults them in again. Unless `grow` is set, blocks of 32 MiB and more that fit
// in no gap of the heap are still returned. False if the C library is not glibc.
bool keep_freed_memory(bool grow);

// Backs a range of the heap with huge pages, as far as the kernel can.
void use_huge_pages(std::uintptr_t begin, std::uintptr_t end);

// Returns the heap's free memory to the kernel.
void release_freed_memory();

// Flushes small blocks from glibc's per-thread cache. Aligning a tensor splits such fragments off
// its block, and while they are cached, the freed block is too small for a tensor of the same size.
void flush_malloc_cache();

}  // namespace shoal
