// A caching allocator for the results of the layers' kernels, which are most of a step's memory.
//
// Torch takes CPU tensors from posix_memalign, which needs a gap a little larger than the block.
// So a tensor cannot reuse the gap that one of the same size has left, and the heap ends up twice
// as large as what is in use. Here blocks lie side by side, in huge pages.
#pragma once

#include <cstddef>

namespace shoal {

// Aligned to a cache line. Throws std::bad_alloc.
std::byte* allocate_block(std::size_t size);
void free_block(std::byte* block, std::size_t size);

// Returns the free blocks to the kernel.
void release_free_blocks();

}  // namespace shoal
