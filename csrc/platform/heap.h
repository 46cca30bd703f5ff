// Control of the C library's heap, from which torch takes its CPU tensors.
#pragma once

#include <cstdint>

namespace shoal {

// Makes malloc keep what is freed. By default it hands large blocks back to the kernel, and a
// training step then faults every page of them in again. False if the C library is not glibc.
// Unless it may `grow` for them, blocks of 32 MiB and more that fit in no gap are still handed
// back.
bool keep_freed_memory(bool grow);

// Backs a range of the heap with huge pages, as far as the kernel can.
void use_huge_pages(std::uintptr_t begin, std::uintptr_t end);

// Hands back what is free now.
void release_freed_memory();

// Aligning a tensor cuts slivers off its block, and glibc keeps those in a cache of the thread's.
// Until they leave it, the freed block is too small for another tensor of the same size.
void merge_slivers();

}  // namespace shoal
