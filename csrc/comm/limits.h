#pragma once

#include <cstddef>

namespace shoal {

// The sizes, in bytes, at which one path gives way to another. All ranks of a host use the same.
// Tests shrink them, so that tiny tensors take every path.
struct Limits {
  std::size_t slot = 256 << 10;   // What a rank stages per round.
  std::size_t sliced = 16 << 10;  // From here, each rank reduces a slice and not everything.
  std::size_t mapped = 8 << 10;   // From here, symmetric tensors are used where they lie.
  std::size_t direct = 4 << 20;   // From here, the kernel copies an all-gather, if it agrees.
  std::size_t ring = 512 << 10;   // For the messages from one rank to another.
  std::size_t eager = 16 << 10;   // Up to here, a message does not wait for its receiver.
};

}  // namespace shoal
