#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace shoal {

// Ends the test from any thread, unless `condition` holds.
inline void expect(bool condition, const char* what, std::uint64_t seed = 0) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s (seed %llu)\n", what, static_cast<unsigned long long>(seed));
  std::_Exit(1);
}

}  // namespace shoal
