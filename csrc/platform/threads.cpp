#include "platform/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace shoal {
namespace {

// Torch's OpenMP threads spin for a while after each operator, so a second pool would compete with
// them for the rank's cores. We use those threads instead, through the entry point that GNU's,
// LLVM's and Intel's runtimes all export. Linking to OpenMP could load a second runtime.
using OpenMpParallel = void (*)(void (*body)(void*), void* argument, unsigned threads,
                                unsigned flags);

struct Loop {
  const std::function<void(std::size_t, std::size_t)>& work;
  std::size_t count, stride;
  std::atomic<std::size_t> next{0};
};

void run_ranges(void* argument) {
  Loop& loop = *static_cast<Loop*>(argument);
  for (std::size_t begin; (begin = loop.next.fetch_add(loop.stride)) < loop.count;) {
    loop.work(begin, std::min(begin + loop.stride, loop.count));
  }
}

}  // namespace

void parallel_for(std::size_t count, std::size_t grain, int threads,
                  const std::function<void(std::size_t, std::size_t)>& work) {
  if (threads <= 1 || count <= grain) return work(0, count);

  // A few long ranges per thread suit the prefetcher and still even out a slow thread.
  const std::size_t grains_per_range = std::max<std::size_t>(1, count / grain / threads / 4);
  Loop loop{work, count, grain * grains_per_range};
  static const auto openmp = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  // Always the full count: GNU's runtime ends the threads that a smaller request leaves unused.
  if (openmp) return openmp(run_ranges, &loop, static_cast<unsigned>(threads), 0);

  std::vector<std::thread> workers;
  for (int i = 1; i < threads; ++i) workers.emplace_back(run_ranges, &loop);
  run_ranges(&loop);
  for (std::thread& worker : workers) worker.join();
}

}  // namespace shoal
