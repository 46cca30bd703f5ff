// The ordered gradient sum, its ring of hosts and the control group's all-gather, with threads for
// ranks. Each sum must have the bits of adding the micro-steps one by one.
#include <barrier>
#include <cmath>
#include <list>
#include <random>
#include <thread>

#include "expect.h"
#include "shm/sum_ring.h"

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

void expect_ordered(const std::vector<Floats>& sums, int step, int micro_steps, unsigned seed) {
  for (const Floats& actual : sums) {
    Floats expected(actual.size());
    for (int micro_step = 0; micro_step < micro_steps; ++micro_step) {
      const Floats values = gradient(step, micro_step, actual.size());
      for (std::size_t i = 0; i < values.size(); ++i) expected[i] += values[i];
    }
    expect(actual == expected, "ordered sum", seed);
  }
}

struct Host {
  int index, count;
  Host* next = nullptr;
  std::vector<Floats> sums{std::begin(kCounts), std::end(kCounts)};
  std::vector<Target> targets{};
  std::optional<Segment> control{}, state{};
  std::optional<SumRing> ring{};
};

// Does what the network would, for one step.
void relay(Host& host) {
  while (!host.ring->has_sent_all()) {
    const auto runs = host.ring->take(3, 1000, 0.01);
    for (const auto& run : runs) {
      const Floats& values = host.sums[run[5]];
      std::copy(values.begin() + run[6], values.begin() + run[7],
                host.next->sums[run[5]].begin() + run[6]);
    }
    host.next->ring->give(runs);
  }
}

void run_rank(ControlGroup& group, Host& host, std::barrier<>& all_hosts, unsigned seed) {
  auto& [index, hosts, next, sums, targets, control, state, ring] = host;
  const int rank = index * group.size() + group.rank(), ranks = hosts * group.size();
  const bool relays = hosts > 1 && group.rank() == 0;
  const auto barrier = [&] {
    const auto messages = group.all_gather("barrier", std::to_string(group.rank()), kTimeout, {});
    for (int peer = 0; peer < group.size(); ++peer) {
      expect(messages[peer].payload == std::to_string(peer), "all-gather", seed);
    }
  };
  GradientSum sum(group, *state, targets, kChunk, /*ordered=*/true);
  if (index > 0) sum.keep_strict_order();
  if (relays) ring.emplace(sum, index, hosts);
  std::minstd_rand own(seed * 10 + rank + 1);
  for (int step = 0; step < kSteps; ++step) {
    if (relays) ring->reset();
    all_hosts.arrive_and_wait();
    std::jthread sender = relays ? std::jthread(relay, std::ref(host)) : std::jthread();
    const int micro_steps = 1 + (seed + step) % (3 * ranks);
    std::list<Floats> kept;
    for (int micro_step = rank; micro_step < micro_steps; micro_step += ranks) {
      sum.advance(micro_step / ranks * group.size() + group.rank());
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
    if (relays) sender.join();
    all_hosts.arrive_and_wait();
    expect(!relays || ring->has_received_all(), "all tokens", seed);
    expect(sum.filled().size() == targets.size(), "filled", seed);
    expect_ordered(sums, step, micro_steps, seed);
    barrier();
    sum.reset();
  }
}

void run_job(unsigned seed, int count, int size) {
  std::list<Host> hosts;
  std::list<ControlGroup> groups;
  std::barrier all_hosts(count * size);
  for (int index = 0; index < count; ++index) {
    Host* const before = index ? &hosts.back() : nullptr;
    Host& host = hosts.emplace_back(index, count);
    host.next = &hosts.front();
    if (before) before->next = &host;
    for (Floats& sum : host.sums) host.targets.push_back({sum.data(), sum.size(), Dtype::kFloat32});
    host.control.emplace(Segment::create(ControlGroup::segment_size(size)));
    host.state.emplace(Segment::create(GradientSum::segment_size(host.targets, kChunk, size)));
  }
  std::vector<std::jthread> ranks;
  for (Host& host : hosts) {
    for (int rank = 0; rank < size; ++rank) {
      ControlGroup* const group = &groups.emplace_back(*host.control, rank, size, [] {});
      ranks.emplace_back([&, group] { run_rank(*group, host, all_hosts, seed); });
    }
  }
}

// Micro-steps go to whichever rank is free. Ranks are lost in turn, and the others resume the sums.
void run_with_losses(unsigned seed, int size) {
  constexpr int kMicroSteps = 12;
  std::vector<Floats> sums{std::begin(kCounts), std::end(kCounts)};
  std::vector<Target> targets;
  for (Floats& sum : sums) targets.push_back({sum.data(), sum.size(), Dtype::kFloat32});
  std::uint64_t first = 0;
  std::vector<GradientSum::MicroStep> counts;
  for (; size > 0; --size) {
    Segment control(Segment::create(ControlGroup::segment_size(size)));
    Segment state(Segment::create(GradientSum::segment_size(targets, kChunk, size)));
    std::deque<ControlGroup> groups;
    std::deque<GradientSum> parts;
    for (int rank = 0; rank < size; ++rank) {
      ControlGroup& group = groups.emplace_back(control, rank, size, [] {});
      GradientSum& sum = parts.emplace_back(group, state, targets, kChunk, /*ordered=*/true);
      sum.keep_progress(1 << 20);
      sum.set_dealt(true);
      if (first) sum.resume(counts);
    }
    const auto run = [&](int rank) {
      std::minstd_rand own(seed * 100 + size * 10 + rank + 1);
      std::list<Floats> kept;
      const std::uint64_t offset = first + size;
      for (auto number = first + rank; number < kMicroSteps;) {
        parts[rank].advance(number);
        for (std::size_t target = 0; target < targets.size(); ++target) {
          if (own() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
          if (rank == 0 && size > 1 && own() % 12 == 0) return groups[rank].abort("lost");
          const Floats& values = kept.emplace_back(gradient(0, number, kCounts[target]));
          parts[rank].submit(target, {values.data(), nullptr, nullptr, 0, 0, 1}, 1);
        }
        parts[rank].advance(offset + groups[rank].add_to_counter(0));
        number = offset + groups[rank].add_to_counter(1);
      }
      parts[rank].finish();
      parts[rank].flush(kTimeout, 1);
    };
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back([&, rank] {
        try {
          run(rank);
        } catch (const Broken&) {
        }
      });
    }
    ranks.clear();
    if (!groups[0].broken()) break;
    const auto progress = parts.back().read_progress();
    expect(progress.has_value(), "progress", seed);
    first = std::max(first, progress->first);
    counts = progress->second;
  }
  expect_ordered(sums, 0, kMicroSteps, seed);
}

}  // namespace
}  // namespace shoal

int main() {
  for (unsigned seed = 0; seed < 20; ++seed) shoal::run_job(seed, 1, 1 + seed % 5);
  for (unsigned seed = 0; seed < 9; ++seed) shoal::run_job(seed, 2 + seed / 3, 1 + seed % 3);
  for (unsigned seed = 0; seed < 200; ++seed) shoal::run_with_losses(seed, 2 + seed % 3);
}
