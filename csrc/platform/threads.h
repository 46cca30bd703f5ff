#pragma once

#include <cstddef>
#include <functional>

namespace shoal {

// Calls `work(begin, end)` on ranges that cover [0, count), on up to `threads` threads. Every
// range begins on a multiple of `grain`. `work` must not throw.
void parallel_for(std::size_t count, std::size_t grain, int threads,
                  const std::function<void(std::size_t, std::size_t)>& work);

}  // namespace shoal
