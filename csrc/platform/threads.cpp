#include "platform/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace shoal {
namespace {

// Torch's OpenMP threads spin for a while after each operator, so a second pool would fight them
// for the rank's cores. We borrow them instead, through the entry point that GNU's, LLVM's and
// Intel's runtimes all export. Linking to OpenMP could load a second runtime.
using OpenMpParallel = void (*)(void (*body)(void*), void* argument, unsigned threads,
                                unsigned flags);

struct Job {
  const std::function<void(std::size_t, std::size_t)>& work;
  std::size_t count, stride;
  std::atomic<std::size_t> next{0};
};

void work_on(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  for (std::size_t begin; (begin = job.next.fetch_add(job.stride)) < job.count;) {
    job.work(begin, std::min(begin + job.stride, job.count));
  }
}

}  // namespace

void parallel_for(std::size_t count, std::size_t grain, int threads,
                  const std::function<void(std::size_t, std::size_t)>& work) {
  if (threads <= 1 || count <= grain) return work(0, count);

  // A few long ranges per thread suit the prefetcher and still even out a slow thread.
  const std::size_t grains_per_range = std::max<std::size_t>(1, count / grain / threads / 4);
  Job job{work, count, grain * grains_per_range};
  static const auto openmp = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  // Always the full count: GNU's runtime ends the threads that a smaller team leaves out.
  if (openmp) return openmp(work_on, &job, static_cast<unsigned>(threads), 0);

  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work_on, &job);
  work_on(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace shoal
