#pragma once

#include <cstddef>

namespace shoal {

// The sizes, in bytes, that select an algorithm. All ranks of a host use the same ones. Tests
// shrink them, so that tiny tensors take every path.
struct Limits {
  std::size_t slot = 256 << 10;     // What a rank stages per round.
  std::size_t two_shot = 16 << 10;  // From this size, each rank reduces only its own chunk.
  std::size_t mapped = 8 << 10;     // From this size, symmetric tensors are not staged.
  std::size_t direct = 4 << 20;     // From this size, an all-gather takes the direct path.
  std::size_t ring = 512 << 10;     // The ring buffer for messages from one rank to another.
  std::size_t eager = 16 << 10;     // Up to this size, a send does not wait for its receive.
};

}  // namespace shoal
