// Random calls through the native protocol, for the sanitizers to watch: `make stress`.
//
// Ranks are threads over one mapping, since ThreadSanitizer sees a race only at one address. All
// draw the same numbers, so each knows what it must receive.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <numeric>
#include <random>

#include "comm/communicator.h"
#include "expect.h"

namespace shoal {
namespace {

using Value = std::int32_t;
constexpr double kTimeout = 60;
constexpr std::size_t kPoolBytes = 16 << 20;

Value value(std::uint64_t seed, int sender, int receiver, std::size_t index) {
  return static_cast<Value>(hash(hash(seed, sender * 64 + receiver), index) % 100'000);
}

// Where a rank's tensors come from: its part of a region, or the heap.
struct Pool {
  Value* next = nullptr;
};

// A call, its tensors, and what they must hold in the end.
class Case {
 public:
  Case(std::uint64_t seed, int rank, int size, Pool& pool)
      : seed_(seed), own_(hash(seed, rank)), pool_(pool) {
    call.rank = rank;
    call.size = size;
    call.timeout = kTimeout;
  }

  void make_collective() {
    call.kind = call.record.kind =
        static_cast<Kind>(hash(seed_, 1) % static_cast<int>(Kind::kSymmetricEmpty));
    const Traits& pattern = traits(call.kind);
    const int rank = call.rank;
    if (pattern.root_name) call.root = hash(seed_, 2) % call.size;
    if (pattern.reduces) call.op = Op::kSum, call.element = Element::kInt32;
    if (call.kind == Kind::kBarrier) return;

    // What one rank sends to another depends on the sender or the receiver only where it may.
    const auto receiver_key = [&](int receiver) { return pattern.input_per_rank ? receiver : 0; };
    const auto count = [&](int sender, int receiver) {
      return length(hash(pattern.output_per_rank ? sender : 0, receiver_key(receiver)));
    };
    const auto arriving = [&](int sender, std::size_t i) {
      if (!pattern.reduces) return value(seed_, sender, receiver_key(rank), i);
      Value sum = 0;
      for (int each = 0; each < call.size; ++each) sum += value(seed_, each, receiver_key(rank), i);
      return sum;
    };
    const bool sends = !pattern.from_root || rank == call.root,
               receives = !pattern.to_root || rank == call.root;
    const bool in_place = pattern.reduces && !pattern.input_per_rank;
    for (int receiver = 0; sends && receiver < (pattern.input_per_rank ? call.size : 1);
         ++receiver) {
      const auto sent = [&](std::size_t i) { return value(seed_, rank, receiver, i); };
      const auto after = [&](std::size_t i) {
        return in_place && receives ? arriving(0, i) : sent(i);
      };
      call.inputs.push_back(tensor(count(rank, receiver), sent, after));
    }
    if (in_place && receives) call.outputs = call.inputs;
    for (int i = 0; receives && !in_place && i < (pattern.output_per_rank ? call.size : 1); ++i) {
      const int sender = pattern.from_root ? call.root : i;
      call.outputs.push_back(tensor(
          count(sender, rank), [](std::size_t) { return -1; },
          [&](std::size_t index) { return arriving(sender, index); }));
    }
  }

  void make_message(Kind kind, int sender, int receiver, int tag, bool any_source) {
    const bool sends = kind == Kind::kSend;
    call.kind = call.record.kind = kind;
    call.root = sends ? receiver : any_source ? kAnyRank : sender;
    call.tag = tag;
    const auto sent = [&](std::size_t i) { return value(seed_, sender, receiver, i); };
    const auto before = [&](std::size_t i) { return sends ? sent(i) : -1; };
    (sends ? call.inputs : call.outputs).push_back(tensor(length(sender), before, sent));
  }

  void verify() const {
    for (const auto& [data, expected] : tensors_) {
      expect(std::equal(expected.begin(), expected.end(), data), traits(call.kind).name, seed_);
    }
  }

  Call call;

 private:
  std::size_t length(std::uint64_t key) const {
    const std::uint64_t bits = hash(seed_, key + 3);
    return bits % 4 == 0 ? (bits >> 8) % 5 : (bits >> 8) % 500;
  }

  template <class Before, class After>
  Buffer tensor(std::size_t count, Before before, After after) {
    const std::size_t step = own_() % 8 == 0 ? 2 : 1;
    Value* data = pool_.next;
    if (data) {
      pool_.next += count * step;
    } else {
      data = owned_.emplace_back(count * step).data();
    }
    std::vector<Value> expected(count * step, 7);
    std::fill_n(data, count * step, 7);
    for (std::size_t i = 0; i < count; ++i)
      data[i * step] = before(i), expected[i * step] = after(i);
    tensors_.emplace_back(data, std::move(expected));
    const Buffer::Dimension dimension{count, step * sizeof(Value)};
    return {reinterpret_cast<std::byte*>(data), sizeof(Value), {&dimension, 1}, 1};
  }

  std::uint64_t seed_;
  std::mt19937_64 own_;
  Pool& pool_;
  std::list<std::vector<Value>> owned_;
  std::vector<std::pair<Value*, std::vector<Value>>> tensors_;
};

using Cases = std::list<Case>;

// Blocking and asynchronous calls mixed, some waited for late, some only polled.
void make_collectives(Communicator& communicator, Cases& cases, std::uint64_t seed, int count,
                      Pool pool) {
  const int rank = communicator.membership().rank(), size = communicator.membership().size();
  std::mt19937_64 own(hash(seed, rank));
  for (int number = 0; number < count; ++number) {
    Case& test = cases.emplace_back(hash(seed, number), rank, size, pool);
    test.make_collective();
    own() % 2 ? communicator.run(test.call) : communicator.start(test.call);
    for (const std::size_t keep = number + 1 < count ? own() % 4 : 0; cases.size() > keep;) {
      for (const double limit = own() % 8 ? kForever : 1e-4;
           !communicator.wait(cases.front().call, limit);) {
      }
      cases.front().verify();
      cases.pop_front();
    }
  }
}

void send_messages(Communicator& communicator, Cases& cases, std::uint64_t seed, int count,
                   int thread) {
  const int rank = communicator.membership().rank(), size = communicator.membership().size();
  Pool heap;
  for (int number = 0; number < count; ++number) {
    const std::uint64_t key = hash(hash(seed, thread), number);
    const int shift = key % size, tag = 2 * number + thread;
    for (const bool sends : {(key >> rank) % 2 == 0, (key >> rank) % 2 == 1}) {
      Case& test = cases.emplace_back(key, rank, size, heap);
      sends ? test.make_message(Kind::kSend, rank, (rank + shift) % size, tag, false)
            : test.make_message(Kind::kRecv, (rank + size - shift) % size, rank, tag, key % 3 == 0);
      communicator.start(test.call);
    }
    if (key % 16 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));  // For the progress thread.
    while (!cases.empty() && (key % 5 == 0 || number + 1 == count)) {
      communicator.wait(cases.back().call, kForever);
      cases.back().verify();
      cases.pop_back();
    }
  }
}

// A signal goes round the ranks, and each writes to the next one's memory.
void pass_signals(Region& region, Value* cells, int rank, int size, std::uint64_t seed) {
  for (int lap = 0; lap < 200; ++lap) {
    if (rank > 0 || lap > 0) {
      region.wait_signal((rank + size - 1) % size, 3, kTimeout);
      expect(cells[rank] == lap * size + rank, "signal", seed);
    }
    cells[(rank + 1) % size] = lap * size + rank + 1;
    region.signal((rank + 1) % size, 3);
  }
}

enum class Outcome { kSuccess, kAbort, kMismatch };

void run_group(std::uint64_t seed, int size, Limits limits, bool symmetric, Outcome outcome) {
  Segment segment(Segment::create(Communicator::segment_size(size, limits)));
  const std::size_t start = Region::signal_bytes(size);
  Segment shared(Segment::create(start + kPoolBytes * (size + 1)));
  const auto part = [&](int index) {
    return reinterpret_cast<Value*>(shared.data() + start + kPoolBytes * index);
  };
  std::vector<int> global_ranks(size);
  std::iota(global_ranks.begin(), global_ranks.end(), 0);

  // These outlive the threads, as a process's tensors outlive its group.
  std::vector<Cases> cases(3 * size);
  std::list<Communicator> communicators;
  std::list<Region> regions;
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    Communicator& communicator =
        communicators.emplace_back(segment, rank, global_ranks, limits, [] {});
    Region& region = regions.emplace_back(shared, communicator.membership(), 1);
    ranks.emplace_back([&, rank, &communicator = communicator, &region = region] {
      std::atomic<int> failures = 0;
      const auto attempt = [&](auto job) {
        try {
          job();
        } catch (const Broken&) {
          ++failures;
        }
      };
      const int count = outcome == Outcome::kSuccess ? 400 : 40;
      if ((seed + rank) % 4 == 0) communicator.make_lazy();
      attempt([&] { communicator.connect(kTimeout); });
      {
        std::vector<std::jthread> threads;
        for (const int thread : {0, 1}) {
          threads.emplace_back([&, thread] {
            attempt([&] {
              send_messages(communicator, cases[3 * rank + thread], seed, count / 2, thread);
            });
          });
        }
        threads.emplace_back([&] {
          attempt([&] { pass_signals(region, part(size), rank, size, seed); });
          if (outcome == Outcome::kAbort && rank == size - 1)
            communicator.membership().abort("enough");
        });
        attempt([&] {
          Cases& test = cases[3 * rank + 2];
          const Pool pool = symmetric ? Pool{part(rank)} : Pool{};
          make_collectives(communicator, test, seed, count, pool);
          while (outcome != Outcome::kSuccess) {
            make_collectives(communicator, test,
                             seed + (outcome == Outcome::kMismatch && rank == 0), 9, {});
          }
        });
      }
      expect((failures > 0) == (outcome != Outcome::kSuccess), "outcome", seed);
      communicator.close();
    });
  }
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  using namespace shoal;
  const int groups = argc > 1 ? std::atoi(argv[1]) : 60;
  for (int seed = 0; seed < groups; ++seed) {
    Limits limits;
    if (seed % 5 > 0)
      limits = {.slot = 256, .two_shot = 128, .mapped = 16, .ring = 1024, .eager = 64};
    if (seed % 5 > 2) limits.direct = 64;
    const Outcome outcome = seed % 7 == 3   ? Outcome::kAbort
                            : seed % 7 == 6 ? Outcome::kMismatch
                                            : Outcome::kSuccess;
    run_group(seed, 2 + seed % 4, limits, seed % 3 == 0, outcome);
  }
  std::printf("%d groups passed\n", groups);
}
