#include "kernels/kernels.h"

#include <numeric>
#include <stdexcept>
#include <utility>

#include "platform/threads.h"

namespace shoal {
namespace {

std::vector<std::pair<std::string, const Loops*>> supported_loops() {
  std::vector<std::pair<std::string, const Loops*>> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", &avx512_loops);
  }
  if (__builtin_cpu_supports("avx2")) found.emplace_back("avx2", &avx2_loops);
#endif
  found.emplace_back("baseline", &baseline_loops);
  return found;
}

const Loops* chosen = supported_loops().front().second;

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& supported : supported_loops()) names.push_back(supported.first);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto& supported : supported_loops()) {
    if (supported.first == name) {
      chosen = supported.second;
      return;
    }
  }
  throw std::invalid_argument("this CPU has no instruction set called " + name);
}

const Loops& loops() { return *chosen; }

void accumulate(Dtype dtype, void* sum, const void* gradient, double scale, bool overwrite,
                std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    chosen->accumulate(dtype, static_cast<std::byte*>(sum) + begin * sum_size(dtype),
                       static_cast<const std::byte*>(gradient) + begin * gradient_size(dtype),
                       scale, overwrite, end - begin);
  });
}

void square_blocks(Dtype dtype, const void* sum, double* squares, std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    chosen->square_blocks(dtype, static_cast<const std::byte*>(sum) + begin * sum_size(dtype),
                          squares + begin / kNormBlock, end - begin);
  });
}

void adam(const Update& update, const AdamSettings& settings, std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    chosen->adam(update, settings, begin, end);
  });
}

void sgd(const Update& update, const SgdSettings& settings, std::size_t count, int threads) {
  parallel_for(count, kGrain, threads, [&](std::size_t begin, std::size_t end) {
    chosen->sgd(update, settings, begin, end);
  });
}

double sum_in_order(const double* values, std::size_t count) {
  return std::accumulate(values, values + count, 0.0);
}

}  // namespace shoal
