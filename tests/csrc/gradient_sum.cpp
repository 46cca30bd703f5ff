// The ordered gradient sum and the control group's all-gather, with threads for ranks. Each sum
// must have the bits of adding the micro-steps one by one.
#include "shm/gradient_sum.h"

#include <cmath>
#include <list>
#include <random>
#include <thread>

#include "expect.h"

namespace shoal {
namespace {

using Floats = std::vector<float>;
constexpr double kTimeout = 60;
constexpr std::size_t kChunk = 64, kCounts[] = {1, 64, 200, 1000};
constexpr int kSteps = 20;

// Of many magnitudes, so that the order of a sum shows in its bits.
Floats gradient(int step, int micro_step, std::size_t count) {
  std::minstd_rand random((step * 100 + micro_step) * 10'000 + count);
  Floats values(count);
  for (float& value : values) {
    value = static_cast<float>(random() % 1'000'000) - 500'000;
    value = std::ldexp(value, static_cast<int>(random() % 20));
  }
  return values;
}

void run_rank(ControlGroup& group, Segment& state, std::vector<Floats>& sums,
              const std::vector<Target>& targets, unsigned seed) {
  const auto barrier = [&] {
    const auto messages = group.all_gather("barrier", std::to_string(group.rank()), kTimeout, {});
    for (int peer = 0; peer < group.size(); ++peer) {
      expect(messages[peer].payload == std::to_string(peer), "all-gather", seed);
    }
  };
  GradientSum sum(group, state, targets, kChunk, /*ordered=*/true);
  std::minstd_rand own(seed * 10 + group.rank() + 1);
  for (int step = 0; step < kSteps; ++step) {
    barrier();
    const int micro_steps = 1 + (seed + step) % (3 * group.size());
    std::list<Floats> kept;
    for (int micro_step = group.rank(); micro_step < micro_steps; micro_step += group.size()) {
      sum.advance(micro_step);
      for (std::size_t target = 0; target < targets.size(); ++target) {
        if (own() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(500));
        const Floats& values = kept.emplace_back(gradient(step, micro_step, kCounts[target]));
        if (const auto overwrite = own() % 2 ? sum.acquire(target, 1) : std::nullopt) {
          accumulate(Dtype::kFloat32, sums[target].data(), values.data(), 1, *overwrite,
                     values.size(), 1);
          sum.commit(target);
        } else {
          sum.submit(target, {values.data(), nullptr, nullptr, 0, 0, 1}, 1);
        }
      }
    }
    sum.finish();
    sum.flush(kTimeout, 1);
    barrier();
    expect(sum.filled().size() == targets.size(), "filled", seed);
    for (const Floats& actual : sums) {
      Floats expected(actual.size());
      for (int micro_step = 0; micro_step < micro_steps; ++micro_step) {
        const Floats values = gradient(step, micro_step, actual.size());
        for (std::size_t i = 0; i < values.size(); ++i) expected[i] += values[i];
      }
      expect(actual == expected, "ordered sum", seed);
    }
    barrier();
    sum.reset();
  }
}

void run_group(unsigned seed, int size) {
  std::vector<Floats> sums(std::begin(kCounts), std::end(kCounts));
  std::vector<Target> targets;
  for (Floats& sum : sums) targets.push_back({sum.data(), sum.size(), Dtype::kFloat32});
  Segment control(Segment::create(ControlGroup::segment_size(size)));
  Segment state(Segment::create(GradientSum::segment_size(targets, kChunk, size)));
  std::list<ControlGroup> groups;
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ControlGroup* const group = &groups.emplace_back(control, rank, size, [] {});
    ranks.emplace_back([&, group] { run_rank(*group, state, sums, targets, seed); });
  }
}

}  // namespace
}  // namespace shoal

int main() {
  for (unsigned seed = 0; seed < 20; ++seed) shoal::run_group(seed, 1 + seed % 5);
}
